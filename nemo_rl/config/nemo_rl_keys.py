"""Keys of NeMo RL recipes that only choose between that system's implementations."""

import logging
import re
from collections.abc import Iterator
from typing import Any

from nemo_rl.config.interpolation import ExpansionBudget
from nemo_rl.config.merge import Tree
from nemo_rl.errors import UserError
from nemo_rl.redaction import Key

log = logging.getLogger(__name__)

# A switch that must be off, and the feature that it would turn on.
_REFUSED = {
    "policy.megatron_cfg.enabled": "the Megatron backend",
    "logger.mlflow.enabled": "MLflow",
    "logger.mlflow_enabled": "MLflow",
    "logger.swanlab.enabled": "SwanLab",
    "logger.swanlab_enabled": "SwanLab",
}
_DROPPED = (
    "checkpointing.model_save_format",
    "cluster.segment_size",
    "data.default.processor",
    "data.num_workers",
    "data.processor",
    "data.train.processor",
    "data.validation.processor",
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
    "policy.sequence_packing.sequence_length_round",
)
# Keys of the schema that change nothing, with their defaults.
_INERT = {"policy.generation.vllm_cfg.async_engine": False}
_MAX_CHAIN = 32
_REFERENCE = re.compile(r"(?<!\\)\$\{ *(\.*)([\w.]+) *\}")


def drop_foreign_keys(tree: Tree) -> None:
    """Remove those keys from `tree`, with a notice, and refuse a feature that we lack.

    Their values are never resolved unless another key names them, as they may name keys that we
    do not have.
    """
    for key, feature in _REFUSED.items():
        if any(node[name] for node, name in _holders(tree, key)):
            raise UserError(f"{key}=true: {feature} is not supported")
    tree.update(_inlined(tree, (), tree, ExpansionBudget()))
    ignored = []
    for key in _DROPPED:
        for node, name in _holders(tree, key):
            del node[name]
            ignored.append(key)
    for key, default in _INERT.items():
        ignored += [key for node, name in _holders(tree, key) if node[name] != default]
    if ignored:
        log.warning("Ignoring keys that only NeMo RL needs: %s", ", ".join(dict.fromkeys(ignored)))


def _inlined(
    value: Any, key: Key, tree: Tree, budget: ExpansionBudget, followed: tuple[Key, ...] = ()
) -> Any:
    """`value`, found at `key`, with each `${...}` of a dropped key replaced by that key's value.

    `followed` holds the dropped keys on the way here.
    """
    if _is_dropped(key) and not followed:
        return value
    if isinstance(value, dict):
        return {
            name: _inlined(entry, (*key, str(name)), tree, budget, followed)
            for name, entry in value.items()
        }
    if isinstance(value, list):
        return [
            _inlined(entry, (*key, str(index)), tree, budget, followed)
            for index, entry in enumerate(value)
        ]
    if not isinstance(value, str):
        return value

    def replacement(reference: re.Match[str]) -> Any:
        dots, path = reference.groups()
        target = (*(key[: -len(dots)] if dots else ()), *path.split("."))
        dotted = ".".join(target)
        if not _is_dropped(target):
            return f"${{{dotted}}}" if followed else reference[0]
        if target in followed:
            raise UserError(f"{dotted} refers to itself")
        if len(followed) == _MAX_CHAIN:
            raise UserError(
                f"{dotted} is reached through more than {_MAX_CHAIN} ${{...}}; name it directly"
            )
        for node, name in _holders(tree, dotted):
            budget.spend(node[name])
            budget.check(key)
            return _inlined(node[name], target, tree, budget, (*followed, target))
        raise UserError(
            f"{'.'.join(key)} refers to {dotted}, which has a default only in NeMo RL; set that "
            "key, or write the value in its place"
        )

    if whole := _REFERENCE.fullmatch(value):
        return replacement(whole)
    return _REFERENCE.sub(lambda reference: str(replacement(reference)), value)


def _is_dropped(key: Key) -> bool:
    names = [part for part in key if not part.isdecimal()]
    return any(".".join(names[:length]) in _DROPPED for length in range(len(names) + 1))


def _holders(node: Any, key: str) -> Iterator[tuple[Tree, str]]:
    """Each map that holds the dotted `key`, looking through lists, with the key's last part."""
    name, _, rest = key.partition(".")
    if isinstance(node, list):
        for entry in node:
            yield from _holders(entry, key)
    elif isinstance(node, dict) and name in node:
        yield from _holders(node[name], rest) if rest else [(node, name)]
