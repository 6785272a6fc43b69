"""This module decides how many engines each GPU gets, and whether they sleep during training."""

import math
from dataclasses import replace

from nemo_rl.config.base_run import Config
from nemo_rl.config.policy import PolicyConfig
from nemo_rl.errors import UserError
from nemo_rl.generation.engine import EngineAllocation
from nemo_rl.generation.settings import uses_vllm_on_gpus
from nemo_rl.generation.speculation import speculation_of
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.models.costs import Costs
from nemo_rl.plan.gpus import GIB, Gpu
from nemo_rl.plan.reward_models import reward_model_bytes
from nemo_rl.plan.side_models import count_side_models, on_same_gpus, rank_states
from nemo_rl.policy.memory import overhead, trains_at_full_speed_in
from nemo_rl.policy.memory_estimate import RankParameterCounts

# Each engine gets this much for its CUDA context, its graphs and the activations of a usual batch.
_ENGINE_OVERHEAD = 4 * GIB
# On a large GPU, vLLM by default runs this many tokens in a batch, and this many samples at once.
_DEFAULT_BATCH_TOKENS = 16_384
_DEFAULT_MAX_SAMPLES = 1024
# This maps a model's largest size in parameters to the most engines that each GPU gets. vLLM's
# scheduler has work to do for each sample in each decode step, and one core to do it on. Another
# engine pays off while that takes longer than the GPU's part of the step, in which every engine
# reads all the weights.
_ENGINES_UP_TO_PARAMETERS = {500_000_000: 4, 2_000_000_000: 2}
_SAMPLES_PER_ENGINE = 128
_CORES_PER_ENGINE = 3
# An engine is worth its start only if it may have this many tokens to generate.
_TOKENS_PER_ENGINE = 1_000_000


def allocation_on_cpus(config: Config, backend: str) -> EngineAllocation:
    """Return the allocation for CPUs, where no engine sleeps.

    Each device gets one engine, unless the backend is vLLM and `engines_per_gpu` is a number.
    """
    vllm = config.policy.generation.vllm_cfg
    configured = vllm.engines_per_gpu
    engines = 1 if configured == "auto" or backend != "vllm" else configured
    return EngineAllocation(engines, vllm.gpu_memory_utilization)


def choose_allocation(
    config: Config,
    model: ModelConfig,
    counts: list[RankParameterCounts] | None,
    gpu: Gpu,
    tokens: int | None = None,
) -> EngineAllocation:
    """Choose the number of engines on each GPU, their memory, and whether they sleep.

    A number of engines fits if `gpu_memory_utilization` has room for them and their KV caches.
    Unless `kv_cache_memory_bytes` sets its size, a cache holds all its engine's samples at full
    length.

    With `engines_per_gpu=auto`, this takes the largest number that fits, up to
    `_most_useful_engines`. If `engines_per_gpu` is a number, only that number is tried, and a
    number above 1 that does not fit is refused. Colocated engines sleep if `always_sleep` is set,
    or if the memory that they leave is too little for the trainer, as `trains_at_full_speed_in`
    judges for any stage in `counts`. If that is None there is no trainer, and no engine sleeps.
    `tokens` is the most that the whole job can generate, if that is known.

    The fallback is one engine that gets all of `gpu_memory_utilization`, sizes its own cache, and
    sleeps if colocated. It applies if not even one engine with a full-length cache fits, and always
    to the transformers engine, a tensor-parallel engine, or a model with no KV cache.
    """
    policy = config.policy
    generation = policy.generation
    allowed_fraction = generation.vllm_cfg.gpu_memory_utilization
    configured = generation.vllm_cfg.engines_per_gpu
    trainer = counts if generation.colocated.enabled else None
    fallback = EngineAllocation(1, allowed_fraction, sleeps=trainer is not None)
    is_vllm = uses_vllm_on_gpus(config)
    spans_gpus = generation.vllm_cfg.tensor_parallel_size > 1
    if is_vllm:
        fallback = replace(fallback, samples=_samples_with_room(config, model, gpu))
    if is_vllm and config.cluster.emulate_gpus:
        fallback = replace(fallback, cache_bytes=_cache_on_an_emulated_gpu(policy, model, gpu))
    if not is_vllm or spans_gpus or not model.costs.cached_per_token:
        return fallback

    if configured == "auto":
        candidates = list(range(_most_useful_engines(config, model.costs, gpu, tokens), 0, -1))
    else:
        candidates = [configured]
    for engines in candidates:
        samples = _samples_at_once(config, engines)
        cache = generation.vllm_kwargs.get("kv_cache_memory_bytes")
        cache = cache or samples * _cache_per_sample(policy, model)
        needed = engines * (cache + _bytes_besides_cache(policy, model, samples))
        if needed <= allowed_fraction * gpu.bytes:
            left = gpu.bytes - needed - reward_model_bytes(config)
            sleeps = trainer is not None and not _can_stay_awake(config, trainer, left)
            fraction = needed / gpu.bytes
            return EngineAllocation(engines, fraction, sleeps, samples, cache, is_fitted=True)
    if configured not in ("auto", 1):
        raise UserError(
            f"policy.generation.vllm_cfg.engines_per_gpu={configured} needs {needed / GIB:.0f} "
            f"GiB, and gpu_memory_utilization={allowed_fraction} gives "
            f"{allowed_fraction * gpu.bytes / GIB:.0f}; use auto"
        )
    return fallback


def safety_margin(allocation: EngineAllocation, policy: PolicyConfig, costs: Costs) -> int:
    """Return the bytes of the engines' memory that are set aside but not expected to be used.

    This is the part of each engine's fixed `_ENGINE_OVERHEAD` that the model is too small to need.
    The result is 0 if vLLM sizes the KV cache itself, since the cache then takes all that is left.
    """
    if not allocation.is_fitted:
        return 0
    used = GIB + _engine_itemsize(policy) * _DEFAULT_BATCH_TOKENS * _activations_per_token(costs)
    return allocation.engines * max(_ENGINE_OVERHEAD - used, 0)


def engine_weights(policy: PolicyConfig, model: ModelConfig) -> int:
    """Estimate the bytes of the text model's weights that one engine holds on each of its GPUs.

    They include any MTP head that drafts. Weights in FP8 are counted as if they were in bfloat16.
    """
    tp = policy.generation.vllm_cfg.tensor_parallel_size
    return _engine_itemsize(policy) * _engine_costs(policy, model).parameters // tp


def mtp_weights(policy: PolicyConfig, model: ModelConfig) -> int:
    """Estimate how many of the bytes of `engine_weights` are those of an MTP head."""
    parameters = _engine_costs(policy, model).parameters - model.costs.parameters
    return _engine_itemsize(policy) * parameters // policy.generation.vllm_cfg.tensor_parallel_size


def engine_minimum(policy: PolicyConfig, model: ModelConfig) -> int:
    """Estimate the bytes that one engine needs on each of its GPUs to generate a single sample."""
    cache_shards = min(policy.generation.vllm_cfg.tensor_parallel_size, model.dimensions.kv_heads)
    if any(attention.latent for attention in model.costs.attentions):
        cache_shards = 1  # All heads read the same latent, so every rank caches it.
    cache = _cache_per_sample(policy, model) // cache_shards
    return engine_weights(policy, model) + cache + _ENGINE_OVERHEAD


def _cache_on_an_emulated_gpu(policy: PolicyConfig, model: ModelConfig, gpu: Gpu) -> int:
    """Estimate the bytes of KV cache that fit into an engine's memory, beside its weights.

    The result holds between 1 and `_DEFAULT_MAX_SAMPLES` samples of full length. vLLM cannot size
    the cache itself on a card whose free memory other processes change.
    """
    allowed = int(policy.generation.vllm_cfg.gpu_memory_utilization * gpu.bytes)
    room = allowed - engine_weights(policy, model) - _ENGINE_OVERHEAD
    sample = _cache_per_sample(policy, model)
    return min(max(room, sample), _DEFAULT_MAX_SAMPLES * sample)


def _can_stay_awake(config: Config, counts: list[RankParameterCounts], bytes_left: int) -> bool:
    """Say whether every model can run at full speed in the `bytes_left` beside the engines.

    With `colocated.always_sleep`, the answer is always no.
    """
    if config.policy.generation.colocated.always_sleep:
        return False
    ranks, sides = len(config.policy_devices), count_side_models(config)
    states = rank_states(config, counts, sides)
    rooms = [bytes_left - sum(state.on_gpu) - overhead(ranks) for state in states]
    models = [(config.policy, counts), *((side.config, side.stages) for side in sides)]
    return all(
        trains_at_full_speed_in(min(on_same_gpus(rooms, stage, len(stages))), it, settings, ranks)
        for settings, stages in models
        for stage, it in enumerate(stages)
    )


def _most_useful_engines(config: Config, costs: Costs, gpu: Gpu, tokens: int | None) -> int:
    """Estimate the most engines on a GPU that still speed generation up, or 1 if not colocated."""
    if not config.policy.generation.colocated.enabled:
        return 1  # These GPUs get their weights by NCCL, which refuses two ranks on one GPU.
    sizes = config.rollout_sizes
    gpus = len(config.generation_devices)
    by_model_size = [
        engines for size, engines in _ENGINES_UP_TO_PARAMETERS.items() if costs.parameters <= size
    ]
    limits = [
        max(by_model_size, default=1),
        sizes.prompts_per_step // gpus,  # A prompt's whole group goes to one engine.
        sizes.prompts_per_step * sizes.samples_per_prompt // gpus // _SAMPLES_PER_ENGINE,
        gpu.cores // _CORES_PER_ENGINE,
    ]
    if tokens is not None:
        limits.append(tokens // gpus // _TOKENS_PER_ENGINE)
    return max(1, min(limits))


def _samples_at_once(config: Config, engines_per_gpu: int) -> int:
    """Return the most samples that one engine will generate at the same time."""
    sizes = config.rollout_sizes
    tp = config.policy.generation.vllm_cfg.tensor_parallel_size
    engines = engines_per_gpu * len(config.generation_devices) // tp
    groups = math.ceil(sizes.prompts_per_draw / engines) * sizes.draws_in_flight
    in_training = groups * sizes.samples_per_prompt
    in_validation = (
        math.ceil(sizes.validation_batch_size / engines) * sizes.samples_per_validation_prompt
    )
    vllm_kwargs = config.policy.generation.vllm_kwargs
    limit: int = vllm_kwargs.get("max_num_seqs") or _DEFAULT_MAX_SAMPLES
    limit = min(limit, vllm_kwargs.get("max_num_batched_tokens") or limit)
    return min(limit, max(in_training, in_validation))


def _samples_with_room(config: Config, model: ModelConfig, gpu: Gpu) -> int:
    """Return the most samples at once for an engine that takes all the memory that it is allowed.

    However short a sample is, it needs its logits and its recurrent state, and vLLM refuses to
    start if its cache cannot hold a state for each sample. These get at most half of the memory
    that the weights leave, so that the rest is there for the samples' tokens.

    If not even one sample fits, the plan refuses the run. A user who overrules the plan knows that
    its estimate is too high, so memory then sets no limit.
    """
    vllm = config.policy.generation.vllm_cfg
    room = vllm.gpu_memory_utilization * gpu.bytes - engine_minimum(config.policy, model)
    if vllm.precision == "fp8":
        room += engine_weights(config.policy, model) // 2
    wanted = _samples_at_once(config, 1)
    if room < 0:
        return wanted
    state = _recurrent_state(config.policy, model.costs) // vllm.tensor_parallel_size
    fitting = int(room / 2 / (_logits(config.policy, model.costs) + state))
    return max(1, min(fitting, wanted))


def _draft_tokens(policy: PolicyConfig) -> int:
    """Return the most tokens that speculative decoding adds to a sample's step."""
    speculation = speculation_of(policy.generation)
    return speculation.num_speculative_tokens if speculation else 0


def _engine_costs(policy: PolicyConfig, model: ModelConfig) -> Costs:
    """Return the model's costs, with the weights and the KV cache of any MTP head that drafts."""
    speculation, costs = speculation_of(policy.generation), model.costs
    if not (speculation and speculation.uses_mtp and (head := model.mtp_costs)):
        return costs
    return replace(
        costs,
        parameters=costs.parameters + head.parameters,
        cached_per_token=costs.cached_per_token + head.cached_per_token,
    )


def _logits(policy: PolicyConfig, costs: Costs) -> int:
    """Return the bytes of one sample's logits, of which the sampler holds four float32 copies.

    Each draft token has logits of its own.
    """
    return 4 * 4 * costs.vocab_size * (1 + _draft_tokens(policy))


def _recurrent_state(policy: PolicyConfig, costs: Costs) -> int:
    """Return the bytes of one sample's recurrent state.

    It is in float32, and counts twice since vLLM's prefix cache keeps an earlier state too. vLLM
    also keeps the state after each draft token, to go back to the last one that is accepted.
    """
    return (2 + _draft_tokens(policy)) * 4 * costs.state_size


def _bytes_besides_cache(policy: PolicyConfig, model: ModelConfig, samples: int) -> int:
    """Estimate an engine's memory apart from its KV cache.

    vLLM does not measure this itself when it is told the size of the cache.
    """
    costs = _engine_costs(policy, model)
    batch_tokens: int = policy.generation.vllm_kwargs.get("max_num_batched_tokens") or 0
    elements = costs.parameters + batch_tokens * _activations_per_token(costs)
    if not model.family.is_dense:
        elements += 2 * costs.head_size  # A sync copies a tensor, and builds its layer anew.
    return _engine_itemsize(policy) * elements + samples * _logits(policy, costs) + _ENGINE_OVERHEAD


def _activations_per_token(costs: Costs) -> int:
    """Return the elements that one token's activations take in the widest block."""
    return max(block.between + block.inside for block in costs.saved_activations)


def _cache_per_sample(policy: PolicyConfig, model: ModelConfig) -> int:
    """Estimate the bytes of KV cache and recurrent state for one sample of full length.

    A cache in FP8 is counted as if it were not quantized.
    """
    costs = _engine_costs(policy, model)
    # The sample's last page is partly empty, and vLLM keeps one more page back.
    tokens = policy.engine_length + _draft_tokens(policy) + 32
    cache = _engine_itemsize(policy) * costs.cached_per_token * tokens
    return cache + _recurrent_state(policy, costs)


def _engine_itemsize(policy: PolicyConfig) -> int:
    return 4 if policy.engine_precision == "float32" else 2
