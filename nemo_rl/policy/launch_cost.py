"""The host takes a fixed time to launch a block's kernels, so a small micro-batch is slow."""

from nemo_rl.batch.microbatches import Pipeline
from nemo_rl.config.policy import PolicyConfig
from nemo_rl.models.costs import Costs
from nemo_rl.parallel.layout import Layout

FP8_SPEEDUP = 1.6
"""Matmuls in native FP8 count as this many times as fast as in bfloat16."""
# Transformer Engine makes the host take this many times as long to launch a block.
_TE_SLOWDOWN = 3.9
_GRAPHED_TE_SLOWDOWN = 2.6
# A forward pass of this many products on one rank keeps even a Blackwell GPU busy for as long as
# the host takes to launch a block. The value is the one that suits the plan's predicted times.
_FAST_PRODUCTS = 8e11


def launch_slowdown(config: PolicyConfig) -> float:
    """Return the time to launch a block under `config`, divided by that with torch's kernels."""
    if config.backend.linear == "te" or config.fp8_cfg.is_native:
        return _GRAPHED_TE_SLOWDOWN if config.cuda_graph_scope else _TE_SLOWDOWN
    return 1.0


def pipeline_of(config: PolicyConfig, layout: Layout, costs: Costs, blocks: int) -> Pipeline:
    """Return the stages of `layout`, with the fewest tokens for which no GPU waits for its host.

    `costs` are those of the whole model, which has this many `blocks`.
    """
    per_token = costs.products_per_token / blocks / layout.cp_tp_size
    if config.fp8_cfg.is_native:
        per_token /= FP8_SPEEDUP
    tokens = launch_slowdown(config) * _FAST_PRODUCTS / per_token
    return Pipeline(layout.pipeline_parallel_size, round(tokens))
