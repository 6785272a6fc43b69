"""This module lists the keys of NeMo RL recipes that we drop, refuse or translate.

A dropped key is accepted and ignored, because it sets up something that only NeMo RL has.
`interpolation.resolve` leaves it out of the config.
"""

import logging
from collections.abc import Iterator
from typing import Any

from nemo_rl.errors import UserError
from nemo_rl.redaction import Key

log = logging.getLogger(__name__)

# These switches must be off. Each maps to the feature that it would turn on.
_REFUSED = {
    "policy.megatron_cfg.enabled": "the Megatron backend",
    "teacher.megatron_cfg.enabled": "the Megatron backend",
    "value.megatron_cfg.enabled": "the Megatron backend",
    "logger.mlflow.enabled": "MLflow",
    "logger.mlflow_enabled": "MLflow",
    "logger.swanlab.enabled": "SwanLab",
    "logger.swanlab_enabled": "SwanLab",
}
_DROPPED: tuple[str, ...] = (
    "checkpointing.model_save_format",
    "cluster.segment_size",
    "data.default.processor",
    "data.num_workers",
    "data.processor",
    "data.train.processor",
    "data.validation.processor",
    "generation.num_prompts_per_step",
    "logger.gpu_monitoring",
    "logger.mlflow",
    "logger.mlflow_enabled",
    "logger.swanlab",
    "logger.swanlab_enabled",
    "policy.dtensor_cfg._v2",
    "policy.dtensor_cfg.automodel_kwargs",
    "policy.dtensor_cfg.clear_cache_every_n_steps",
    "policy.dtensor_cfg.enabled",
    "policy.dtensor_cfg.lora_cfg.use_triton",
    "policy.dtensor_cfg.moe_parallelizer",
    "policy.dynamic_batching.sequence_length_round",
    "policy.generation_batch_size",
    "policy.make_sequence_length_divisible_by",
    "policy.megatron_cfg",
    "policy.offload_optimizer_for_logprob",
    "policy.reward_model_cfg",
    "policy.sequence_packing.sequence_length_round",
)
# NeMo RL's `teacher` and `value` repeat the whole of `policy`, with keys that they do not read.
_DROPPED += tuple(
    key.replace("policy", section, 1)
    for key in _DROPPED
    for section in ("teacher", "value")
    if key.startswith("policy")
)
_DROPPED += ("value.max_total_sequence_length", "value.tokenizer.chat_template_kwargs")
_DROPPED += tuple(
    f"teacher.{key}"
    for key in (
        "generation",
        "max_grad_norm",
        "max_total_sequence_length",
        "optimizer",
        "scheduler",
        "tokenizer.chat_template",
        "tokenizer.chat_template_kwargs",
        "train_global_batch_size",
        "train_micro_batch_size",
    )
)
# These keys are in our schema but change nothing. Each maps to its default.
_WITHOUT_EFFECT = {"policy.generation.vllm_cfg.async_engine": False}
_AUTOMODEL_BACKEND = "policy.dtensor_cfg.automodel_kwargs.backend"
_FUSED_DISPATCHERS = ("deepep", "hybridep")


def translate_dispatcher(tree: dict[str, Any]) -> None:
    """Give a recipe that asks for DeepEP or HybridEP the fused dispatcher, and say so.

    Automodel's keys do not override a `policy.backend` that names one of our dispatchers.
    """
    backend = next(_values_at(tree, "policy.backend"), None) or {}
    theirs = next(_values_at(tree, _AUTOMODEL_BACKEND), None) or {}
    if not (isinstance(backend, dict) and isinstance(theirs, dict)):
        return
    asked = backend.get("dispatcher", "auto")
    if asked == "auto":
        asked = "deepep" if theirs.get("enable_deepep") is True else theirs.get("dispatcher")
    if asked in _FUSED_DISPATCHERS:
        sms = {key: value for key, value in theirs.items() if key == "dispatcher_num_sms"}
        tree["policy"]["backend"] = sms | backend | {"dispatcher": "fused"}
        log.warning("Using policy.backend.dispatcher=fused in place of %s.", asked)


def check_nemo_rl_keys(tree: dict[str, Any]) -> None:
    """Refuse a feature that we lack, and log one warning that lists all the ignored keys."""
    for key, feature in _REFUSED.items():
        if any(_values_at(tree, key)):
            raise UserError(f"{key}=true: {feature} is not supported")
    ignored = [key for key in _DROPPED if list(_values_at(tree, key))]
    for key, default in _WITHOUT_EFFECT.items():
        if any(value != default for value in _values_at(tree, key)):
            ignored.append(key)
    if ignored:
        log.warning("Ignoring keys that only NeMo RL needs: %s", ", ".join(ignored))


def is_dropped(key: Key) -> bool:
    """Say whether `key`, without its list indices, is one of the keys that we drop."""
    return ".".join(part for part in key if not part.isdecimal()) in _DROPPED


def is_within_dropped(key: Key) -> bool:
    """Say whether `key` is dropped, or lies under a key that is."""
    return any(is_dropped(key[:length]) for length in range(1, len(key) + 1))


def _values_at(node: Any, key: str) -> Iterator[Any]:
    """Yield each value of the dotted `key`, looking into every entry of a list on the way."""
    name, _, rest = key.partition(".")
    if isinstance(node, list):
        for entry in node:
            yield from _values_at(entry, key)
    elif isinstance(node, dict) and name in node:
        if rest:
            yield from _values_at(node[name], rest)
        else:
            yield node[name]
