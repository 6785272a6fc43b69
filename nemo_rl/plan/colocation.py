"""Choosing how many engines a GPU gets, and whether they must make way for the trainer."""

import math

from nemo_rl.config.policy import PolicyConfig
from nemo_rl.config.schema import Config
from nemo_rl.errors import UserError
from nemo_rl.generation.engine import EngineAllocation
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.models.costs import Costs
from nemo_rl.plan.gpus import GIB, Gpu
from nemo_rl.policy.memory import overhead, trains_at_full_speed_in
from nemo_rl.policy.memory_estimate import RankParameterCounts, persistent_bytes

# Set aside for its CUDA context and graphs, and the activations of a usual batch.
_ENGINE_OVERHEAD = 4 * GIB
_USUAL_BATCH = 16_384  # Tokens. This and the next are vLLM's defaults on a large card.
_MOST_SAMPLES = 1024  # At once.
# vLLM's scheduler has work for each sample in each step, and one core to do it on. Another engine
# pays while that outlasts the GPU's part of the step, where each engine reads all weights again.
_ENGINES_UP_TO_PARAMETERS = {500_000_000: 4, 2_000_000_000: 2}
_SAMPLES_PER_ENGINE = 128
_CORES_PER_ENGINE = 3


def allocation_on_cpus(config: Config, backend: str) -> EngineAllocation:
    vllm = config.policy.generation.vllm_cfg
    stated = vllm.engines_per_gpu
    engines = 1 if stated == "auto" or backend != "vllm" else stated
    return EngineAllocation(engines, vllm.gpu_memory_utilization)


def choose_allocation(
    config: Config, model: ModelConfig, share: RankParameterCounts, gpu: Gpu
) -> EngineAllocation:
    policy, generation, costs = config.policy, config.policy.generation, model.costs
    allowed, stated = (
        generation.vllm_cfg.gpu_memory_utilization,
        generation.vllm_cfg.engines_per_gpu,
    )
    alone = EngineAllocation(1, allowed, sleeps=generation.colocated.enabled)
    wide = generation.vllm_cfg.tensor_parallel_size > 1
    is_vllm = generation.backend != "transformers" and not config.cluster.in_process
    if not is_vllm or wide or not costs.cached_per_token:
        return alone

    for engines in range(_worthwhile(config, costs, gpu), 0, -1) if stated == "auto" else [stated]:
        samples = _samples_at_once(config, engines)
        cache = generation.vllm_kwargs.get("kv_cache_memory_bytes")
        cache = cache or samples * _cache(policy, costs)
        needed = engines * (cache + _besides_cache(policy, model, samples))
        if needed <= allowed * gpu.bytes:
            sleeps = alone.sleeps and not _can_stay_awake(config, share, gpu.bytes - needed)
            return EngineAllocation(engines, needed / gpu.bytes, sleeps, samples, cache)
    if stated not in ("auto", 1):
        raise UserError(
            f"policy.generation.vllm_cfg.engines_per_gpu={stated} needs {needed / GIB:.0f} GiB, "
            f"and gpu_memory_utilization={allowed} gives {allowed * gpu.bytes / GIB:.0f}; "
            "use auto"
        )
    return alone


def unused(allocation: EngineAllocation, policy: PolicyConfig, costs: Costs) -> int:
    """Bytes of the engines' share that are only a margin. A cache that vLLM sizes leaves none."""
    used = GIB + _itemsize(policy) * _USUAL_BATCH * _widest_block(costs)
    return allocation.engines * max(_ENGINE_OVERHEAD - used, 0) if allocation.samples else 0


def engine_weights(policy: PolicyConfig, model: ModelConfig) -> int:
    """Bytes on each of its GPUs."""
    width = policy.generation.vllm_cfg.tensor_parallel_size
    return _itemsize(policy) * model.costs.parameters // width


def least_for_an_engine(policy: PolicyConfig, model: ModelConfig) -> int:
    """Bytes on each of its GPUs, with a cache for one sample."""
    parts = min(policy.generation.vllm_cfg.tensor_parallel_size, model.dimensions.kv_heads)
    return engine_weights(policy, model) + _cache(policy, model.costs) // parts + _ENGINE_OVERHEAD


def _can_stay_awake(config: Config, share: RankParameterCounts, left: int) -> bool:
    policy, ranks = config.policy, len(config.policy_devices)
    lasting = persistent_bytes(share, policy, "reference" in config.frozen_models).on_gpu(policy)
    room = left - sum(lasting) - overhead(ranks)
    allowed = not policy.generation.colocated.always_sleep
    return allowed and trains_at_full_speed_in(room, share, policy, ranks)


def _worthwhile(config: Config, costs: Costs, gpu: Gpu) -> int:
    """NCCL, which carries weights to GPUs that do not train, refuses two ranks on one."""
    if not config.policy.generation.colocated.enabled:
        return 1
    sizes, gpus = config.rollout_sizes, len(config.generation_devices)
    by_size = (it for size, it in _ENGINES_UP_TO_PARAMETERS.items() if costs.parameters <= size)
    limits = (
        max(by_size, default=1),
        sizes.prompts_per_step // gpus,
        sizes.prompts_per_step * sizes.samples_per_prompt // gpus // _SAMPLES_PER_ENGINE,
        gpu.cores // _CORES_PER_ENGINE,
    )
    return max(1, min(limits))


def _samples_at_once(config: Config, engines: int) -> int:
    sizes = config.rollout_sizes
    replicas = engines * len(config.generation_devices)
    groups = math.ceil(sizes.prompts_per_draw / replicas) * sizes.draws_in_flight
    training = groups * sizes.samples_per_prompt
    validation = sizes.validation_batch_size
    stated = config.policy.generation.vllm_kwargs
    most: int = stated.get("max_num_seqs") or _MOST_SAMPLES
    most = min(most, stated.get("max_num_batched_tokens") or most)
    return min(most, max(training, math.ceil(validation / replicas)))


def _besides_cache(policy: PolicyConfig, model: ModelConfig, samples: int) -> int:
    """Given the size of its cache, vLLM does not measure this."""
    costs = model.costs
    stated_tokens: int = policy.generation.vllm_kwargs.get("max_num_batched_tokens") or 0
    numbers = costs.parameters + stated_tokens * _widest_block(costs)
    if not model.family.is_dense:
        numbers += 2 * costs.head_size  # A sync copies a tensor, and builds its layer anew.
    logits = 4 * 4 * samples * costs.vocab_size  # The sampler's copies, in float32.
    return _itemsize(policy) * numbers + logits + _ENGINE_OVERHEAD


def _widest_block(costs: Costs) -> int:
    return max(it.between + it.inside for it in costs.kept)


def _cache(policy: PolicyConfig, costs: Costs) -> int:
    """For one sample. vLLM pads a recurrent state, in float32, to the size of its pages."""
    in_pages = policy.engine_length + 32  # The last one is part empty, and vLLM keeps one back.
    return _itemsize(policy) * costs.cached_per_token * in_pages + 2 * 4 * costs.state_size


def _itemsize(policy: PolicyConfig) -> int:
    return 4 if policy.engine_precision == "float32" else 2
