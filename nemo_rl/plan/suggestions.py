"""The smallest changes to a config that make it fit."""

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from itertools import combinations, product
from typing import Any

from pydantic import ValidationError

from nemo_rl.config.schema import Config
from nemo_rl.errors import UserError
from nemo_rl.plan.checks import check_model
from nemo_rl.plan.estimate import Plan, estimate

Change = dict[str, Any]
"""Values for dotted keys."""

_AXES, _VLLM = "policy.dtensor_cfg", "policy.generation.vllm_cfg"
_MOST_CHANGES = 3
_GPUS_PER_NODE = 8


def suggestions(plan: Plan) -> list[Change]:
    """Each makes `plan` fit by itself, and no fewer changes would."""
    ladders = [*filter(None, _ladders(plan))]
    for count in range(1, _MOST_CHANGES + 1):
        found = []
        for chosen in combinations(ladders, count):
            joined = (reduce(lambda one, other: one | other, rungs) for rungs in product(*chosen))
            found.append(next((change for change in joined if _fits(plan, change)), {}))
        if any(found):
            return [*filter(None, found)]
    return []


def _ladders(plan: Plan) -> Iterator[list[Change]]:
    """Each kind of change, mildest first. Those that cost the least speed or money lead."""
    policy, cluster = plan.config.policy, plan.config.cluster
    axes, vllm = policy.dtensor_cfg, policy.generation.vllm_cfg
    if policy.token_budgets is None or policy.token_budgets.train_mb_tokens != "auto":
        section = "dynamic_batching" if policy.dynamic_batching.enabled else "sequence_packing"
        enabled = {} if policy.token_budgets else {f"policy.{section}.enabled": True}
        yield [enabled | {f"policy.{section}.train_mb_tokens": "auto"}]
    if plan.allocation:
        shares = sorted((0.6, 0.7, 0.8, 0.9), key=lambda it: abs(it - vllm.gpu_memory_utilization))
        yield [{f"{_VLLM}.gpu_memory_utilization": it} for it in shares]
        yield [
            {f"{_VLLM}.tensor_parallel_size": it * vllm.tensor_parallel_size} for it in (2, 4, 8)
        ]
    yield [{f"{_AXES}.activation_checkpointing": True}] * (not axes.activation_checkpointing)
    yield [{f"{_AXES}.sequence_parallel": True}] * (axes.tensor_parallel_size > 1)
    yield [{f"{_AXES}.dp_replicate_size": 1}] * (axes.dp_replicate_size > 1)
    yield [{f"{_AXES}.context_parallel_size": it * axes.context_parallel_size} for it in (2, 4, 8)]
    per_node = max(cluster.gpus_per_node, _GPUS_PER_NODE)
    full = {"cluster.gpus_per_node": per_node} if per_node > cluster.gpus_per_node else {}
    yield [
        *({"cluster.gpus_per_node": it} for it in (2, 4, 8) if it > cluster.gpus_per_node),
        *(full | {"cluster.num_nodes": it * cluster.num_nodes} for it in (2, 4, 8)),
    ]
    yield [{f"{_AXES}.cpu_offload": True}] * (not axes.cpu_offload)


def _fits(plan: Plan, change: Change) -> bool:
    """None of these changes alters a piece, only the number of ranks that FSDP shards it over."""
    try:
        config = _changed(plan.config, change)
        check_model(plan.model, config)
        before, after, share = _shards(plan.config), _shards(config), plan.share
        share = replace(
            share, held=share.held * before // after, frozen=share.frozen * before // after
        )
        return not estimate(config, plan.model, share, plan.gpu).problems
    except (ValidationError, UserError):
        return False


def _shards(config: Config) -> int:
    return len(config.policy_devices) // config.policy.dtensor_cfg.dp_replicate_size


def _changed(config: Config, change: Change) -> Config:
    tree = config.model_dump(exclude_unset=True)
    for key, value in change.items():
        *path, name = key.split(".")
        reduce(lambda node, part: node.setdefault(part, {}), path, tree)[name] = value
    return config.model_validate(tree)
