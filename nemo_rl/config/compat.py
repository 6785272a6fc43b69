"""Keys of NeMo RL recipes that only choose between that system's implementations."""

import logging
from collections.abc import Iterator
from typing import Any

from nemo_rl.config.layers import Tree
from nemo_rl.errors import UserError

log = logging.getLogger(__name__)

# A switch that must be off, and the feature that it would turn on.
_REFUSED = {
    "policy.megatron_cfg.enabled": "the Megatron backend",
    "logger.mlflow_enabled": "MLflow",
    "logger.swanlab_enabled": "SwanLab",
}
_DROPPED = (
    "checkpointing.model_save_format",
    "cluster.segment_size",
    "data.default.processor",
    "data.num_workers",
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


def drop_foreign_keys(tree: Tree) -> None:
    """Remove those keys from `tree`, with a notice, and refuse a feature that we lack."""
    for key, feature in _REFUSED.items():
        if any(node[name] for node, name in _holders(tree, key)):
            raise UserError(f"{key}=true: {feature} is not supported")
    dropped = []
    for key in _DROPPED:
        for node, name in _holders(tree, key):
            del node[name]
            dropped.append(key)
    if dropped:
        log.warning("Ignoring keys that only NeMo RL needs: %s", ", ".join(dict.fromkeys(dropped)))


def _holders(node: Any, key: str) -> Iterator[tuple[Tree, str]]:
    """Each map that holds the dotted `key`, looking through lists, with the key's last part."""
    name, _, rest = key.partition(".")
    if isinstance(node, list):
        for entry in node:
            yield from _holders(entry, key)
    elif isinstance(node, dict) and name in node:
        yield from _holders(node[name], rest) if rest else [(node, name)]
