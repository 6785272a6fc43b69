"""Compare the training memory that `nemo-rl plan` estimates with one rank's peak on a GPU.

uv run python -m benchmarks.planned_memory --config RECIPE.yaml [overrides]

The real trainer runs as the first rank of the recipe's fullest stage, on random weights. The other
ranks do not exist: each collective returns what it would if they all held this one's tensors, and
other stages send noise.
"""

import argparse
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist

from nemo_rl.batch.batch import Batch
from nemo_rl.config.load import load_config
from nemo_rl.kernels.compiling import keep_caches
from nemo_rl.losses.cross_entropy import cross_entropy_loss
from nemo_rl.models.causal_lm import CausalLM
from nemo_rl.parallel.collectives import Axis
from nemo_rl.parallel.shards import local
from nemo_rl.plan.estimate import Plan
from nemo_rl.plan.gpus import GIB
from nemo_rl.plan.planning import make_plan
from nemo_rl.plan.shapes import as_first_of
from nemo_rl.policy.trainer import Trainer
from nemo_rl.sampling import Sampling

TOLERANCE = 0.15


def echo(output: torch.Tensor, input: torch.Tensor, *_: Any, **__: Any) -> None:
    """torch's fake process group leaves the outputs of some collectives unwritten."""
    output.view(-1).copy_(input.view(-1)[: output.numel()])


def send_noise(_: Axis, __: Any, received: Sequence[tuple[torch.Tensor, int]]) -> list[dist.Work]:
    for tensor, _peer in received:
        tensor.normal_(0, 0.02)
    return []


def randomize(model: CausalLM) -> None:
    for name, weight in model.named_parameters():
        is_scale = weight.ndim == 1 and "norm" in name
        local(weight).normal_(0.5 if is_scale else 0, 0.02)


def full_micro_batch(plan: Plan) -> Batch:
    length = plan.config.policy.max_total_sequence_length
    token_ids = plan.parameter_counts[-1].head_rows // 2
    samples = torch.randint(token_ids, (plan.tokens // length, length))
    return Batch.of([*samples[:, :1]], [*samples[:, 1:]])


@contextmanager
def lone_trainer(plan: Plan, device: torch.device) -> Iterator[Trainer]:
    base_model: Any = SimpleNamespace(
        config=plan.model, float32_weights=frozenset(), load_into=randomize
    )
    ranks = len(plan.config.policy_devices)
    with (
        as_first_of(ranks, plan.fullest_stage * ranks // len(plan.stage_peaks)),
        patch.object(Axis, "start_transfers", send_noise),
        patch.multiple(dist, reduce_scatter_single=echo, all_to_all_single=echo),
    ):
        yield Trainer(plan.config.policy, base_model, device, plan.config.frozen_models)


def train(plan: Plan, device: torch.device) -> None:
    """Run two updates, so that a pass meets both gradients and moments.

    Three micro-batches for each stage bring a pipeline to its peak after a first backward pass.
    """
    stages = len(plan.stage_peaks)
    with lone_trainer(plan, device) as trainer:
        for _ in range(2):
            batches = [full_micro_batch(plan) for _ in range(2 if stages == 1 else 3 * stages)]
            for name in plan.config.frozen_models:
                trainer.logprobs(batches, Sampling(), name)
            # `update` would need the loss, which only the last stage has.
            trainer.policy.accumulate_gradients(batches, Sampling(), cross_entropy_loss)
            if not math.isfinite(trainer.policy.apply_gradients(plan.tokens)):
                raise RuntimeError("the gradient was not finite, so the optimizer did not step")
            trainer.policy.model.zero_grad()


def measure(plan: Plan) -> bool:
    """Return whether the estimate of what torch allocates is within the tolerance."""
    torch.cuda.set_device(0)
    keep_caches()
    train(plan, torch.device("cuda", 0))
    phase, peak = plan.phases["training"], torch.cuda.max_memory_allocated()
    planned = phase.total - phase.engines - phase.overhead
    print(
        f"Stage {plan.fullest_stage}, {plan.tokens:,} tokens: planned {planned / GIB:.1f} GiB, "
        f"allocated {peak / GIB:.1f} ({planned / peak - 1:+.1%}), "
        f"reserved {torch.cuda.max_memory_reserved() / GIB:.1f}, {torch.cuda.get_device_name()}"
    )
    return abs(planned / peak - 1) <= TOLERANCE


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", required=True)
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    raise SystemExit(not measure(make_plan(load_config(arguments.config, arguments.overrides))))
