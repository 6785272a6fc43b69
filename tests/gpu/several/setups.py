"""These helpers set up runs and ranks on several GPUs.

With `GPU_TESTS_DRY_RUN=1` they use CPUs instead, which finds a mistake in a test at no cost in GPU
time. A dry run has no NCCL, CUDA IPC, sleep or fast kernel.
"""

import os

import pytest

from fixtures import gpu_shapes, tiny
from tests.cards import on_gpus
from tests.distributed.ranks import run_on_gpus, run_on_ranks

DRY_RUN = os.environ.get("GPU_TESTS_DRY_RUN") == "1"
DEVICE = "cpu" if DRY_RUN else "cuda"
no_dry_run = pytest.mark.skipif(DRY_RUN, reason="has no stand-in on a CPU")
on_ranks = run_on_ranks if DRY_RUN else run_on_gpus

TWO_WIDE = "policy.generation.vllm_cfg.tensor_parallel_size=2"
EAGER = "policy.generation.vllm_cfg.enforce_eager=true"
# In a test that is about something else, compiling the trainer would take most of the time.
EAGER_TRAINER = "policy.dtensor_cfg.env_vars.TORCHDYNAMO_DISABLE='1'"
# vLLM checks that its share of the card is free, and other tests may be running there.
SMALL_ENGINES = (
    "policy.generation.vllm_cfg.gpu_memory_utilization=0.1",
    "policy.generation.vllm_kwargs={kv_cache_memory_bytes: 200000000, max_num_seqs: 32}",
    "cluster.check_memory=false",  # The plan sets aside several GiB for even the smallest engine.
)


def cluster_of(gpus):
    """Return the overrides for a run on `gpus` GPUs, whose first failure ends it."""
    devices = ("cluster.device=cpu", f"cluster.gpus_per_node={gpus}") if DRY_RUN else on_gpus(gpus)
    return (*devices, "cluster.max_restarts=0", "logger.monitor_gpus=false")


def grpo_on(gpus):
    """Return the overrides that move the run of `tiny.write_config` to vLLM on `gpus` GPUs."""
    return (
        *cluster_of(gpus),
        *SMALL_ENGINES,
        "policy={precision: auto, generation: {backend: vllm}}",
        "policy.sequence_packing={enabled: true, train_mb_tokens: 512, logprob_mb_tokens: 512}",
    )


def save_model(folder, family):
    """Save a model whose tokens go to all experts, or rounding would change some choices."""
    changes = {"num_experts_per_tok": 8} if family in tiny.WITH_EXPERTS else {}
    return gpu_shapes.save_model(folder / "model", family, **changes)
