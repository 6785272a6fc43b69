"""This module checks the generation config, and derives the backend and sampling from it."""

import importlib.metadata
import importlib.util
import logging

from nemo_rl.config.base_run import Config
from nemo_rl.config.generation import GenerationConfig, VllmConfig
from nemo_rl.config.policy import PolicyConfig
from nemo_rl.errors import UserError
from nemo_rl.generation.speculation import check_speculation
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.sampling import Sampling

log = logging.getLogger(__name__)


def training_sampling(config: GenerationConfig) -> Sampling:
    return Sampling(config.temperature, config.top_p, top_k_limit(config.top_k))


def validation_sampling(config: GenerationConfig) -> Sampling:
    """Return the sampling for validation. A `val_` key that is unset takes training's value."""
    return Sampling(
        config.temperature if config.val_temperature is None else config.val_temperature,
        config.top_p if config.val_top_p is None else config.val_top_p,
        top_k_limit(config.top_k if config.val_top_k is None else config.val_top_k),
    )


def top_k_limit(setting: int | None) -> int | None:
    """Return a `top_k` key as `Sampling` takes it. The key turns the limit off with 0 or -1."""
    return setting if setting and setting > 0 else None


def choose_backend(config: Config, device_type: str) -> str:
    """Return "vllm" or "transformers", and refuse a choice that cannot run here.

    "auto" means vLLM on GPUs, and transformers on CPUs or with `cluster.in_process`. The
    transformers engine ignores `vllm_kwargs` and a few keys of `vllm_cfg`. If it is chosen, this
    warns of any of those that are set, and refuses a `tensor_parallel_size` above 1.
    """
    generation = config.policy.generation
    backend: str = generation.backend
    in_process = config.cluster.in_process
    if backend == "auto":
        backend = "vllm" if device_type == "cuda" and not in_process else "transformers"
    if backend == "transformers":
        _check_nothing_needs_vllm(generation)
        return backend
    if in_process:
        raise UserError(
            "vLLM cannot share a process with the controller, as cluster.in_process=true asks; set "
            "policy.generation.backend=transformers, or cluster.in_process=false"
        )
    way_out = "set policy.generation.backend=transformers policy.precision=auto"
    if importlib.util.find_spec("vllm") is None:
        raise UserError(f"vLLM is not installed, as it is only for Linux; {way_out}")
    plugins = importlib.metadata.entry_points(group="vllm.platform_plugins")
    if device_type == "cpu" and not (config.cluster.device == "cpu" and plugins):
        raise UserError(f"policy.generation.backend=vllm needs a GPU, and the run has 0; {way_out}")
    return backend


def uses_vllm_on_gpus(config: Config) -> bool:
    """Return whether the run would generate with vLLM if it ran on GPUs.

    This is for planning a run on GPUs, which may be done on a machine that has none.
    """
    return config.policy.generation.backend != "transformers" and not config.cluster.in_process


def attention_backend(policy: PolicyConfig, takes_images: bool, major: int) -> str | None:
    """Name vLLM's attention kernel for a GPU whose compute capability begins with `major`.

    On Hopper this returns None, which leaves the choice to vLLM. Elsewhere vLLM 0.36 may choose
    FlashInfer, which compiles its kernels with nvcc or downloads them.
    """
    if major == 9:
        return None
    is_plain = policy.generation.vllm_cfg.kv_cache_dtype == "auto" and not takes_images
    return "FLASH_ATTN" if is_plain and policy.engine_precision != "float32" else "TRITON_ATTN"


def check_generation(config: GenerationConfig, model: ModelConfig) -> None:
    """Refuse generation settings that do not fit the model or each other."""
    tp_size = config.vllm_cfg.tensor_parallel_size
    heads, kv_heads = model.dimensions.query_heads, model.dimensions.kv_heads
    if heads % tp_size or (kv_heads % tp_size and tp_size % kv_heads):
        raise UserError(
            f"policy.generation.vllm_cfg.tensor_parallel_size={tp_size} does not fit the model's "
            f"{heads} attention heads and {kv_heads} key-value heads"
        )
    _check_expert_parallelism(config.vllm_cfg, model.dimensions.experts)
    engines = config.vllm_cfg.engines_per_gpu
    if engines not in ("auto", 1) and (tp_size > 1 or not config.colocated.enabled):
        raise UserError(
            f"policy.generation.vllm_cfg.engines_per_gpu={engines} needs colocated engines with "
            "tensor_parallel_size=1; use auto"
        )
    for key in ("kv_cache_memory_bytes", "max_num_seqs", "max_num_batched_tokens"):
        value = config.vllm_kwargs.get(key)
        if value is not None and not (type(value) is int and value > 0):
            raise UserError(f"vllm_kwargs.{key}={value} must be a positive whole number")
    check_speculation(config, model)
    vocab_size = model.text.vocab_size
    if beyond := [token for token in config.stop_token_ids or [] if token >= vocab_size]:
        raise UserError(
            f"policy.generation.stop_token_ids holds {beyond[0]}, but the model has only "
            f"{vocab_size} tokens"
        )


def _check_expert_parallelism(config: VllmConfig, experts: int) -> None:
    size, tp_size = config.expert_parallel_size, config.tensor_parallel_size
    if size == 1:
        return
    setting = f"policy.generation.vllm_cfg.expert_parallel_size={size}"
    if size != tp_size:
        raise UserError(
            f"{setting} must be 1 or equal tensor_parallel_size={tp_size}, since an engine divides "
            "its experts among all of its own GPUs"
        )
    if not experts or experts % size:
        raise UserError(f"{setting} does not divide the model's {experts} experts; set it to 1")


def _check_nothing_needs_vllm(generation: GenerationConfig) -> None:
    """Warn of vLLM's settings that will be ignored, and refuse tensor parallelism."""
    config, default = generation.vllm_cfg, VllmConfig()
    for_vllm = ("enforce_eager", "precision", "kv_cache_dtype", "engines_per_gpu")
    changed = [key for key in for_vllm if getattr(config, key) != getattr(default, key)]
    unused = [f"vllm_cfg.{key}" for key in changed]
    unused += [f"vllm_kwargs.{key}" for key in generation.vllm_kwargs]
    if unused:
        log.warning("The transformers engine ignores %s", ", ".join(unused))
    if config.tensor_parallel_size > 1:
        raise UserError(
            f"policy.generation.vllm_cfg.tensor_parallel_size={config.tensor_parallel_size} needs "
            "vLLM; the transformers engine runs on one device"
        )
