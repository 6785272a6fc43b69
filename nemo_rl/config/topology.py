"""This module checks that tensor- and context-parallel process groups stay within a node.

Those process groups communicate the most. Only CP may cross nodes, with a warning, and only if CP x
TP is larger than a node.

Consecutive ranks fill the policy's devices on one node before the next. With TP 2 and CP 2, ranks 0
and 1 form a TP group, ranks 0 and 2 form a CP group, and so ranks 0 to 3 must share a node if it
has at least four devices.
"""

import math
from collections.abc import Collection

from nemo_rl.parallel.layout import Layout


def check_groups(layout: Layout, ranks_by_node: Collection[int], per_node: int) -> None:
    """Refuse a layout whose TP or CP process groups would straddle nodes.

    If CP x TP is larger than a node, only TP is checked. Nothing is checked if the policy is on one
    node, or if CP x TP does not divide its workers, which `check_layout` refuses. `ranks_by_node`
    gives the number of policy workers on each node, and a node has `per_node` devices in all.
    """
    tp, cp_tp = layout.tensor_parallel_size, layout.cp_tp_size
    if len(ranks_by_node) == 1 or sum(ranks_by_node) % cp_tp:
        return  # `check_layout` refuses a layout that does not divide the ranks.
    if tp > per_node:
        raise ValueError(
            f"policy.dtensor_cfg.tensor_parallel_size={tp} is wider than a node "
            f"(cluster.gpus_per_node={per_node}); use {_sizes_that_fit(ranks_by_node)}, and split "
            "further with context_parallel_size"
        )
    size = cp_tp if cp_tp <= per_node else tp  # A group of this size must fit in a node.
    if any(ranks % size for ranks in ranks_by_node):
        counts = " and ".join(map(str, sorted(set(ranks_by_node), reverse=True)))
        name = _group_settings(layout) if size > tp else f"tensor_parallel_size={tp}"
        raise ValueError(
            f"policy.dtensor_cfg: groups of {name} would straddle nodes, on which the policy has "
            f"{counts} devices; make the group's size {_sizes_that_fit(ranks_by_node)}, or give "
            f"the policy a multiple of {size} on each node with "
            f"{_keys_that_set(ranks_by_node, per_node)}"
        )


def crossing_notice(layout: Layout, ranks: int, per_node: int) -> str | None:
    """Return a warning if context parallelism crosses nodes, which `check_groups` allows."""
    if layout.cp_tp_size <= per_node or ranks % layout.cp_tp_size:
        return None
    return (
        f"Groups of {_group_settings(layout)} are wider than a node of {per_node} devices, so "
        "context parallelism crosses nodes and needs a fast network. Tensor parallelism stays "
        "within them."
    )


def _group_settings(layout: Layout) -> str:
    tp, cp = layout.tensor_parallel_size, layout.context_parallel_size
    if tp == 1:
        return f"context_parallel_size={cp}"
    return f"tensor_parallel_size={tp} x context_parallel_size={cp}"


def _sizes_that_fit(ranks_by_node: Collection[int]) -> str:
    common = math.gcd(*ranks_by_node)
    return " or ".join(str(size) for size in range(common, 0, -1) if common % size == 0)


def _keys_that_set(ranks_by_node: Collection[int], per_node: int) -> str:
    if min(ranks_by_node) < per_node:
        return "cluster.gpus_per_node and policy.generation.colocated.resources"
    return "cluster.gpus_per_node"
