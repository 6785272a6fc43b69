"""Compare each FP8 recipe's loss with bfloat16's, as a small mixture of experts learns a text.

uv run python -m benchmarks.fp8_curves TEXT_FILE

The model starts from the same random weights each time, and reads the same bytes. The command fails
if the mean loss of any 20 steps is more than 2% from bfloat16's.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

from fixtures import real_shapes
from nemo_rl.batch.batch import Batch
from nemo_rl.config.policy import PolicyConfig
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.hf.pretrained import HfCheckpoint
from nemo_rl.losses.cross_entropy import cross_entropy_loss
from nemo_rl.policy.trainer import Trainer
from nemo_rl.sampling import Sampling

WINDOW, TOLERANCE = 20, 0.02
RECIPES = {
    "bfloat16": {},
    "tensorwise": {"enabled": True, "recipe": "tensorwise"},
    "blockwise": {"enabled": True, "recipe": "blockwise"},
    "mxfp8": {"enabled": True, "recipe": "mxfp8"},
    "emulated": {"enabled": True, "recipe": "mxfp8", "emulate": True},
}


def curve(model: Path, recipe: str, options: argparse.Namespace) -> torch.Tensor:
    """Train with `recipe`, and return the mean loss of each window of steps."""
    config = PolicyConfig(
        model_name=str(model),
        precision="bfloat16",
        fp8_cfg=RECIPES[recipe],
        router_aux_loss_coef=0.01,
        optimizer={"kwargs": {"lr": 3e-4, "betas": [0.9, 0.95]}},
        scheduler={
            "name": "torch.optim.lr_scheduler.LinearLR",
            "kwargs": {"start_factor": 0.05, "total_iters": WINDOW},
        },
    )
    base_model = HfCheckpoint.open(model, ModelConfig.read(model, {}))
    trainer = Trainer(config, base_model, torch.device(options.device))
    text = torch.tensor(list(options.text.read_bytes())).unfold(0, options.length + 1, 1)
    random, losses = torch.Generator().manual_seed(0), []
    for _ in range(options.steps):
        rows = text[torch.randint(len(text), (options.samples,), generator=random)]
        batch = Batch.of([*rows[:, :1]], [*rows[:, 1:]])
        losses.append(trainer.update([batch], Sampling(), cross_entropy_loss).loss)
        trainer.finish_step()
    means = torch.stack([window.mean() for window in torch.tensor(losses).split(WINDOW)])
    print(f"{recipe}: {' '.join(f'{mean:.3f}' for mean in means)}", flush=True)
    return means


def main(options: argparse.Namespace) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        backend = "gloo" if options.device == "cpu" else "cpu:gloo,cuda:nccl"
        dist.init_process_group(backend, Path(scratch, "store").as_uri(), None, 1, 0)
        model = real_shapes.save_random_model(Path(scratch, "model"), real_shapes.SMALL_MOE, "cpu")
        plain = curve(model, "bfloat16", options)
        gaps = {
            recipe: (curve(model, recipe, options) / plain - 1).abs().max()
            for recipe in options.recipes
        }
        dist.destroy_process_group()
    for recipe, gap in gaps.items():
        print(f"{recipe} is at most {gap:.2%} from bfloat16")
    return all(gap <= TOLERANCE for gap in gaps.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument(
        "--recipes", nargs="+", choices=RECIPES, default=["tensorwise", "blockwise"]
    )
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--samples", type=int, default=32)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--device", default="cuda:0")
    sys.exit(0 if main(parser.parse_args()) else 1)
