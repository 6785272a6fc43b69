"""This module turns an engine's spec into vLLM's arguments."""

from dataclasses import fields
from typing import Any

from vllm import EngineArgs
from vllm.platforms import current_platform

from nemo_rl.emulation import is_emulated
from nemo_rl.errors import UserError, did_you_mean
from nemo_rl.generation.engine import EngineSpec
from nemo_rl.generation.settings import attention_backend
from nemo_rl.generation.speculation import speculation_of
from nemo_rl.generation.vllm import worker
from nemo_rl.generation.vllm.config_folder import config_folder
from nemo_rl.generation.vllm.emulated_args import EmulatedEngineArgs
from nemo_rl.generation.vllm.lora import lora_args
from nemo_rl.generation.vllm.mtp import KEPT_IN_SLEEP
from nemo_rl.models.families import tower_of

# vLLM captures a CUDA graph for each of these numbers of tokens, for steps that read prompts. Its
# own list has 51 sizes up to the same limit, and each adds to the time of every start.
_PREFILL_GRAPHS = [8, 16, 32, *range(64, 513, 64)]
_GRAPH_SIZE_KEYS = {"cudagraph_capture_sizes", "max_cudagraph_capture_size"}


def engine_args(spec: EngineSpec) -> EngineArgs:
    """Return vLLM's arguments.

    The user's `vllm_kwargs` override the family's arguments, which override our defaults. Some
    arguments, such as `dtype` and `max_model_len`, are fixed by us or by the rest of the config. A
    key of `vllm_kwargs` is refused if it names a fixed argument, or if vLLM does not know it.
    """
    extra, fixed = spec.policy.generation.vllm_kwargs, _fixed_args(spec)
    known = {field.name for field in fields(EngineArgs)}
    for key in extra:
        if key not in known:
            raise UserError(f"vllm_kwargs has the unknown key {key}; {did_you_mean(key, known)}")
        if key in fixed:
            raise UserError(f"vllm_kwargs cannot set {key}, which the rest of the config decides")
    if spec.routed_layers and extra.get("enable_prefix_caching") is False:
        raise UserError(
            "vllm_kwargs.enable_prefix_caching=false rules out policy.router_replay, since vLLM "
            "keeps the chosen experts in that cache; remove one of them"
        )
    if spec.routed_layers and not spec.can_report_experts:
        raise UserError(
            "on a CPU, vLLM cannot report the experts of a model with latent attention; turn off "
            "policy.router_replay, or set policy.generation.backend=transformers"
        )
    of_family = dict(spec.base_model.config.family.vllm_args)
    args_class = EmulatedEngineArgs if is_emulated() else EngineArgs
    arguments = _default_args(spec) | of_family | extra | fixed
    return args_class(**(arguments | _speculation_args(spec, arguments)))


def _speculation_args(spec: EngineSpec, others: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments for speculative decoding, which replace those among `others`."""
    speculation = speculation_of(spec.policy.generation)
    if speculation is None:
        return {}
    arguments: dict[str, Any] = {
        "speculative_config": speculation.model_dump(exclude_none=True),
        "per_request_spec_decode_metrics": "summary",
    }
    if speculation.uses_mtp:
        kept = others.get("sleep_preserve_parameter_names") or []
        arguments["sleep_preserve_parameter_names"] = [*kept, KEPT_IN_SLEEP]
    return arguments


def _fixed_args(spec: EngineSpec) -> dict[str, Any]:
    policy = spec.policy
    config = policy.generation.vllm_cfg
    fixed: dict[str, Any] = {
        "hf_overrides": {**spec.base_model.config.family.assumed, **spec.base_model.config.changes},
        "tokenizer": str(spec.tokenizer_folder),
        "load_format": worker.LOAD_FORMAT,
        "dtype": policy.engine_precision,
        "kv_cache_dtype": config.kv_cache_dtype,
        "tensor_parallel_size": config.tensor_parallel_size,
        "enable_expert_parallel": config.expert_parallel_size > 1,
        "gpu_memory_utilization": spec.allocation.memory_fraction / spec.allocation.engines,
        "max_model_len": policy.engine_length,
        "enforce_eager": config.enforce_eager,
        "enable_sleep_mode": spec.allocation.sleeps,
        # By default, vLLM's log-probabilities would ignore the temperature.
        "logprobs_mode": "processed_logprobs",
        # By default, vLLM would also apply the model's own sampling settings.
        "generation_config": "vllm",
        "enable_return_routed_experts": bool(spec.routed_layers),
        "weight_transfer_config": {"backend": worker.TRANSFER_BACKEND},
        "worker_extension_cls": f"{worker.__name__}.WorkerExtension",
        "distributed_executor_backend": "mp" if config.tensor_parallel_size > 1 else "uni",
    }
    if config.precision == "fp8":
        fixed |= {"dtype": "bfloat16", "quantization": "fp8_per_tensor"}
    fixed["model"] = str(config_folder(spec, fixed["dtype"]))
    if tower_of(spec.base_model.config.parsed):
        # No sync sends a tower that the trainer leaves out.
        fixed["language_model_only"] = not spec.takes_images
        # Our pixels are normalized already, and vLLM 0.36 would by default do that again.
        fixed["mm_device_do_normalize"] = False
    return fixed


def _default_args(spec: EngineSpec) -> dict[str, Any]:
    generation, allocation = spec.policy.generation, spec.allocation
    defaults: dict[str, Any] = {
        "skip_tokenizer_init": not spec.takes_images,
        "disable_log_stats": True,
        "use_tqdm_on_load": False,
        "scheduling_policy": "priority" if spec.interleaves else "fcfs",
        "kv_cache_memory_bytes": allocation.cache_bytes,
        "max_num_seqs": allocation.samples,
        # This would size the cache from what is free, and cap torch's memory at what is left.
        "enable_extensible_kv_cache": False,
        **lora_args(spec),
    }
    if spec.takes_images:
        defaults |= {"limit_mm_per_prompt": {"video": 0}, "mm_processor_cache_gb": 0}
    if allocation.is_fitted:
        # vLLM's hybrid KV cache manager is off unless the model has recurrent state. It frees the
        # cache pages that have left a sliding window, which multiplies the scheduler's work.
        defaults["disable_hybrid_kv_cache_manager"] = not spec.base_model.config.costs.state_size
    if spec.device_type != "cuda":
        return defaults
    major, _ = current_platform.get_device_capability()
    # On Blackwell, vLLM also captures much longer steps.
    if major < 10 and _GRAPH_SIZE_KEYS.isdisjoint(generation.vllm_kwargs):
        defaults["compilation_config"] = {"prefill_cudagraph_capture_token_sizes": _PREFILL_GRAPHS}
    if "attention_config" not in generation.vllm_kwargs:
        usual = attention_backend(spec.policy, spec.takes_images, major)
        special = spec.base_model.config.family.vllm_attention
        defaults["attention_backend"] = usual and (special or usual)
    return defaults
