"""This module finds overrides that would make a run fit."""

from collections.abc import Iterator
from itertools import product

from nemo_rl.config.common_sections import ClusterConfig
from nemo_rl.plan.choose import Change, Chooser
from nemo_rl.plan.estimate import Plan

_VLLM = "policy.generation.vllm_cfg"
_GPUS_PER_NODE = 8
_FACTORS = (2, 4, 8)


def suggestions(plan: Plan) -> list[Change]:
    """Return up to two changes that each make `plan` fit.

    The first keeps the GPUs. It changes the fewest settings that are enough, or else also takes the
    fastest layout that fits. The second keeps the layout, and takes the fewest further GPUs.
    """
    chooser = Chooser(plan.config, plan.model, plan.gpu)
    settings = sorted(_settings(plan), key=len)
    problems = [
        (len(variant.problems), change) for change in settings if (variant := chooser.plan(change))
    ]
    if not problems:  # A user's config class may not validate what it dumps.
        return []
    remaining, mildest = min(problems, key=lambda entry: entry[0])
    if not remaining:
        return [mildest]
    here = [choice.change for choice in chooser.fastest(1, mildest | _auto_budget(plan))]
    larger = (
        more | change for more in _larger_clusters(plan.config.cluster) for change in settings
    )
    elsewhere = next(filter(chooser.choice, larger), None)
    return [*here, elsewhere] if elsewhere else here


def _settings(plan: Plan) -> Iterator[Change]:
    """Yield each combination of the changes that are no part of a layout, the mildest first."""
    vllm = plan.config.policy.generation.vllm_cfg
    kinds: list[list[Change]] = []
    if plan.overfills_host and plan.config.checkpointing.async_save is True:
        kinds.append([{"checkpointing.async_save": False}])
    if budget := _auto_budget(plan):
        kinds.append([budget])
    if plan.allocation:
        kinds.append(_multiples(f"{_VLLM}.tensor_parallel_size", vllm.tensor_parallel_size))
        current = vllm.gpu_memory_utilization
        fractions = sorted((0.6, 0.7, 0.8, 0.9), key=lambda fraction: abs(fraction - current))
        kinds.append([{f"{_VLLM}.gpu_memory_utilization": fraction} for fraction in fractions])
    for side, _ in plan.side_models:
        if not side.config.dtensor_cfg.cpu_offload:
            kinds.append([{f"{side.name}.dtensor_cfg.cpu_offload": True}])
    for parts in product(*([{}, *kind] for kind in kinds)):
        yield {key: value for part in parts for key, value in part.items()}


def _auto_budget(plan: Plan) -> Change:
    """Return the change that sizes micro-batches from free memory, unless they already are."""
    policy = plan.config.policy
    if policy.token_budgets and policy.token_budgets.train_mb_tokens == "auto":
        return {}
    section = "dynamic_batching" if policy.dynamic_batching.enabled else "sequence_packing"
    enabled: Change = {} if policy.token_budgets else {f"policy.{section}.enabled": True}
    return enabled | {f"policy.{section}.train_mb_tokens": "auto"}


def _multiples(key: str, value: int) -> list[Change]:
    return [{key: factor * value} for factor in _FACTORS]


def _larger_clusters(cluster: ClusterConfig) -> list[Change]:
    """Return changes that first raise each node to `_GPUS_PER_NODE` GPUs, and then add nodes."""
    if cluster.emulate_gpus:  # More emulated GPUs would only be smaller.
        return []
    fuller = [{"cluster.gpus_per_node": gpus} for gpus in (2, 4, 8) if gpus > cluster.gpus_per_node]
    is_full = cluster.gpus_per_node >= _GPUS_PER_NODE
    full_nodes = {} if is_full else {"cluster.gpus_per_node": _GPUS_PER_NODE}
    more_nodes = _multiples("cluster.num_nodes", cluster.num_nodes)
    return [*fuller, *(full_nodes | change for change in more_nodes)]
