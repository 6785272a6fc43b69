"""Choosing how many engines a GPU gets, and whether they must make way for the trainer."""

import math

from nemo_rl.cluster.placement import Node
from nemo_rl.config.grpo_run import GRPORun
from nemo_rl.errors import UserError
from nemo_rl.generation.engine import EngineSpec, Tenancy
from nemo_rl.models.costs import Costs
from nemo_rl.policy.memory import trains_at_full_speed_in

_GIB = 2**30
_ENGINE_OVERHEAD = 4 * _GIB  # Its CUDA context and graphs, and the activations of a usual batch.
_MOST_SAMPLES = 1024  # At once. It is vLLM's default on a large card.
# vLLM's scheduler has work for each sample in each step, and one core to do it on. Another engine
# pays while that outlasts the GPU's part of the step, where each engine reads all weights again.
_ENGINES_UP_TO_PARAMETERS = {500_000_000: 4, 1_200_000_000: 3, 2_000_000_000: 2}
_SAMPLES_PER_ENGINE = 128
_CORES_PER_ENGINE = 3


def choose_tenancy(config: GRPORun, spec: EngineSpec, node: Node) -> Tenancy:
    generation, costs = config.policy.generation, spec.source.config.costs
    allowed, stated = (
        generation.vllm_cfg.gpu_memory_utilization,
        generation.vllm_cfg.engines_per_gpu,
    )
    if spec.device_type == "cpu":
        return Tenancy(1 if stated == "auto" or spec.backend != "vllm" else stated, allowed)
    alone = Tenancy(1, allowed, sleeps=spec.shares_gpus)
    if spec.backend != "vllm" or spec.devices_per_replica > 1 or not costs.cached_per_token:
        return alone

    for engines in range(_worthwhile(config, costs, node), 0, -1) if stated == "auto" else [stated]:
        samples = _samples_at_once(config, engines)
        cache = generation.vllm_kwargs.get("kv_cache_memory_bytes") or samples * _cache(spec, costs)
        needed = engines * (cache + _besides_cache(spec, costs, samples))
        if needed <= allowed * node.gpu_bytes:
            stays = not generation.colocated.always_sleep and trains_at_full_speed_in(
                node.gpu_bytes - needed, costs, config.policy, len(config.policy_devices)
            )
            sleeps = spec.shares_gpus and not stays
            return Tenancy(engines, needed / node.gpu_bytes, sleeps, samples, cache)
    if stated not in ("auto", 1):
        raise UserError(
            f"policy.generation.vllm_cfg.engines_per_gpu={stated} needs {needed / _GIB:.0f} GiB, "
            f"and gpu_memory_utilization={allowed} gives {allowed * node.gpu_bytes / _GIB:.0f}; "
            "use auto"
        )
    return alone


def _worthwhile(config: GRPORun, costs: Costs, node: Node) -> int:
    """NCCL, which carries weights to GPUs that do not train, refuses two ranks on one."""
    if not config.policy.generation.colocated.enabled:
        return 1
    grpo, gpus = config.grpo, len(config.generation_devices)
    by_size = (it for size, it in _ENGINES_UP_TO_PARAMETERS.items() if costs.parameters <= size)
    limits = (
        max(by_size, default=1),
        grpo.num_prompts_per_step // gpus,
        grpo.samples_per_step // gpus // _SAMPLES_PER_ENGINE,
        node.cores // config.cluster.gpus_per_node // _CORES_PER_ENGINE,
    )
    return max(1, min(limits))


def _samples_at_once(config: GRPORun, engines: int) -> int:
    grpo, replicas = config.grpo, engines * len(config.generation_devices)
    training = math.ceil(grpo.num_prompts_per_step / replicas) * grpo.num_generations_per_prompt
    validation = grpo.val_batch_size if grpo.validates else 0
    stated = config.policy.generation.vllm_kwargs
    most: int = stated.get("max_num_seqs") or _MOST_SAMPLES
    most = min(most, stated.get("max_num_batched_tokens") or most)
    return min(most, max(training, math.ceil(validation / replicas)))


def _besides_cache(spec: EngineSpec, costs: Costs, samples: int) -> int:
    """Given the size of its cache, vLLM does not measure this."""
    stated_tokens: int = spec.policy.generation.vllm_kwargs.get("max_num_batched_tokens") or 0
    numbers = costs.parameters + stated_tokens * max(costs.kept_per_token)
    if not spec.source.config.family.is_dense:
        numbers += 2 * costs.head_size  # A sync copies a tensor, and builds its layer anew.
    logits = 4 * 4 * samples * costs.vocab_size  # The sampler's copies, in float32.
    return _itemsize(spec) * numbers + logits + _ENGINE_OVERHEAD


def _cache(spec: EngineSpec, costs: Costs) -> int:
    """For one sample. vLLM pads a recurrent state, in float32, to the size of its pages."""
    policy = spec.policy
    length = policy.generation.vllm_cfg.max_model_len or policy.max_total_sequence_length
    in_pages = length + 32  # The last one is part empty, and vLLM keeps one back.
    return _itemsize(spec) * costs.cached_per_token * in_pages + 2 * 4 * costs.state_size


def _itemsize(spec: EngineSpec) -> int:
    precision = spec.policy.generation.vllm_cfg.precision or spec.policy.precision
    return 4 if precision == "float32" else 2
