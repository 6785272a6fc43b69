"""Time the two parts of an update on one GPU: its passes, and the optimizer's step.

uv run python -m benchmarks.update NEMOTRON_SLICE 4096 --micro-batches 4

The step includes the gradient's norm, clipping, AdamW and zeroing, and costs the same for any
batch. With no GPU a tiny model of the same family runs, as a rehearsal.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from benchmarks.planned_memory import randomize
from benchmarks.training_pass import DEVICE, ON_GPU, WARM_UP, group_of_one, timed_config
from nemo_rl.batch.batch import Batch
from nemo_rl.config.policy import PolicyConfig
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.losses.cross_entropy import cross_entropy_loss
from nemo_rl.policy.runner import ModelRunner
from nemo_rl.sampling import Sampling


def random_runner(shape: str) -> ModelRunner:
    with tempfile.TemporaryDirectory() as scratch:
        timed_config(shape).save_pretrained(scratch)
        config = ModelConfig.read(Path(scratch), {})
    base_model: Any = SimpleNamespace(
        config=config, float32_weights=frozenset(), load_into=randomize
    )
    return ModelRunner(PolicyConfig(model_name=shape), base_model, DEVICE)


def milliseconds_now() -> float:
    torch.get_device_module(DEVICE).synchronize()
    return 1000 * time.perf_counter()


def summary(times: list[float]) -> str:
    return f"{statistics.median(times):.1f} ms ({min(times):.1f} to {max(times):.1f})"


def main(arguments: argparse.Namespace) -> None:
    torch.manual_seed(0)
    runner = random_runner(arguments.shape)
    shape = arguments.micro_batches, arguments.length + 1
    passes, steps = [], []
    for _ in range(WARM_UP + arguments.updates):
        samples = torch.randint(3, runner.model.config.vocab_size, shape)
        batches = [Batch.of([sample[:1]], [sample[1:]]) for sample in samples]
        start = milliseconds_now()
        runner.add_to_update(batches, Sampling(), cross_entropy_loss)
        middle = milliseconds_now()
        update = runner.finish_update()
        steps.append(milliseconds_now() - middle)
        passes.append((middle - start) / len(batches))
        if not update.applied:
            raise RuntimeError("the gradient was not finite, so the optimizer did not step")
    print(f"Each micro-batch: {summary(passes[WARM_UP:])}")
    print(f"The optimizer's step: {summary(steps[WARM_UP:])}")
    print(f"The last update: loss {update.loss:.6f}, gradient norm {update.grad_norm:.6f}")
    if ON_GPU:
        peak = torch.cuda.max_memory_allocated() / 2**30
        print(f"Peak {peak:.1f} GiB, {torch.cuda.get_device_name()}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", help="a name in fixtures/real_shapes.py")
    parser.add_argument("length", type=int, help="the tokens in each micro-batch")
    parser.add_argument("--micro-batches", type=int, default=4)
    parser.add_argument("--updates", type=int, default=10)
    with group_of_one():
        main(parser.parse_args())
