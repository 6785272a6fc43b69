"""This module tries a fixed set of changes to a config, to find some that make the run fit."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations, product
from typing import Any

from pydantic import ValidationError

from nemo_rl.config.base_run import Config
from nemo_rl.config.common_sections import ClusterConfig
from nemo_rl.errors import UserError
from nemo_rl.plan.checks import check_model
from nemo_rl.plan.estimate import Plan, estimate

Change = dict[str, Any]
"""A change maps dotted config keys to their new values."""

_AXES = "policy.dtensor_cfg"
_VLLM = "policy.generation.vllm_cfg"
_MAX_KINDS_COMBINED = 3
_GPUS_PER_NODE = 8
_FACTORS = (2, 4, 8)


def suggestions(plan: Plan) -> list[Change]:
    """Return alternative changes that each make `plan` fit, combining as few as possible.

    A kind of change is one remedy, such as more GPUs or activation checkpointing. Single kinds are
    tried first. Only if none of them fits are pairs tried, and so on up to `_MAX_KINDS_COMBINED`
    kinds. Each kind or combination that fits gives one entry, its mildest change that fits. If
    nothing fits, the list is empty.
    """
    kinds = list(_candidate_changes(plan))
    for count in range(1, _MAX_KINDS_COMBINED + 1):
        mildest = [_mildest_that_fits(plan, chosen) for chosen in combinations(kinds, count)]
        if found := [change for change in mildest if change]:
            return found
    return []


def _mildest_that_fits(plan: Plan, kinds: Sequence[list[Change]]) -> Change | None:
    """Return the first combination of one change from each kind that fits, if there is one."""
    for parts in product(*kinds):
        change: Change = {}
        for part in parts:
            change |= part
        if _fits(plan, change):
            return change
    return None


def _candidate_changes(plan: Plan) -> Iterator[list[Change]]:
    """Yield a list of changes for each kind of change, with the mildest change first.

    The kinds that cost the least speed or money come first.
    """
    policy = plan.config.policy
    axes = policy.dtensor_cfg
    vllm = policy.generation.vllm_cfg
    if plan.overfills_host and plan.config.checkpointing.async_save is True:
        yield [{"checkpointing.async_save": False}]
    if policy.token_budgets is None or policy.token_budgets.train_mb_tokens != "auto":
        section = "dynamic_batching" if policy.dynamic_batching.enabled else "sequence_packing"
        enabled = {} if policy.token_budgets else {f"policy.{section}.enabled": True}
        yield [enabled | {f"policy.{section}.train_mb_tokens": "auto"}]
    if plan.allocation:
        current = vllm.gpu_memory_utilization
        fractions = sorted((0.6, 0.7, 0.8, 0.9), key=lambda fraction: abs(fraction - current))
        yield [{f"{_VLLM}.gpu_memory_utilization": fraction} for fraction in fractions]
        yield _multiples(f"{_VLLM}.tensor_parallel_size", vllm.tensor_parallel_size)
    if not axes.activation_checkpointing:
        yield [{f"{_AXES}.activation_checkpointing": True}]
    if axes.tensor_parallel_size > 1:
        yield [{f"{_AXES}.sequence_parallel": True}]
    if axes.dp_replicate_size > 1:
        yield [{f"{_AXES}.dp_replicate_size": 1}]
    yield _multiples(f"{_AXES}.context_parallel_size", axes.context_parallel_size)
    if not plan.config.cluster.emulate_gpus:  # More emulated GPUs would only be smaller.
        yield _larger_clusters(plan.config.cluster)
    if not axes.cpu_offload:
        yield [{f"{_AXES}.cpu_offload": True}]


def _multiples(key: str, value: int) -> list[Change]:
    return [{key: factor * value} for factor in _FACTORS]


def _larger_clusters(cluster: ClusterConfig) -> list[Change]:
    """Return changes that first raise each node to `_GPUS_PER_NODE` GPUs, and then add nodes."""
    fuller = [{"cluster.gpus_per_node": gpus} for gpus in (2, 4, 8) if gpus > cluster.gpus_per_node]
    is_full = cluster.gpus_per_node >= _GPUS_PER_NODE
    full_nodes = {} if is_full else {"cluster.gpus_per_node": _GPUS_PER_NODE}
    more_nodes = _multiples("cluster.num_nodes", cluster.num_nodes)
    return [*fuller, *(full_nodes | change for change in more_nodes)]


def _fits(plan: Plan, change: Change) -> bool:
    """Say whether the changed config is valid and fits.

    The model is not parallelized again. No candidate changes how TP or EP split a weight, only how
    many ranks FSDP shards it over, so a rank's parameter counts can simply be scaled.
    """
    try:
        config = _changed(plan.config, change)
        check_model(plan.model, config)
        before, after = _ranks_per_replica(plan.config), _ranks_per_replica(config)
        counts = replace(
            plan.parameter_counts,
            held=plan.parameter_counts.held * before // after,
            frozen=plan.parameter_counts.frozen * before // after,
        )
        return not estimate(config, plan.model, counts, plan.gpu).problems
    except (ValidationError, UserError):
        return False


def _ranks_per_replica(config: Config) -> int:
    return len(config.policy_devices) // config.policy.dtensor_cfg.dp_replicate_size


def _changed(config: Config, change: Change) -> Config:
    tree = config.model_dump(exclude_unset=True)
    for key, value in change.items():
        *parents, name = key.split(".")
        section = tree
        for parent in parents:
            section = section.setdefault(parent, {})
        section[name] = value
    return config.model_validate(tree)
