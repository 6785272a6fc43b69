"""Whether the groups of ranks that talk the most stay within a node.

Ranks count through TP first and then CP, and fill the policy's share of one node before the next.
"""

import math
from collections.abc import Collection

from nemo_rl.parallel.layout import Layout


def check_groups(layout: Layout, shares: Collection[int], per_node: int) -> None:
    """`shares` is the number of the policy's devices on each of its nodes, out of `per_node`."""
    tp, row = layout.tensor_parallel_size, layout.cp_tp_size
    if len(shares) == 1 or sum(shares) % row:
        return  # The second is for `check_layout` to refuse.
    if tp > per_node:
        raise ValueError(
            f"policy.dtensor_cfg.tensor_parallel_size={tp} is wider than a node "
            f"(cluster.gpus_per_node={per_node}); use {_dividing(shares)}, and split further with "
            "context_parallel_size"
        )
    size = row if row <= per_node else tp
    if any(share % size for share in shares):
        counts = " and ".join(map(str, sorted(set(shares), reverse=True)))
        name = _stated(layout) if size > tp else f"tensor_parallel_size={tp}"
        raise ValueError(
            f"policy.dtensor_cfg: groups of {name} would straddle nodes, on which the policy has "
            f"{counts} devices; make the group's size {_dividing(shares)}, or give the policy a "
            f"multiple of {size} on each node with {_what_sets(shares, per_node)}"
        )


def crossing_notice(layout: Layout, ranks: int, per_node: int) -> str | None:
    """For a layout that `check_groups` accepts."""
    if layout.cp_tp_size <= per_node or ranks % layout.cp_tp_size:
        return None
    return (
        f"Groups of {_stated(layout)} are wider than a node of {per_node} devices, so context "
        "parallelism crosses nodes and needs a fast network. Tensor parallelism stays within them."
    )


def _stated(layout: Layout) -> str:
    tp, cp = layout.tensor_parallel_size, layout.context_parallel_size
    return f"tensor_parallel_size={tp} x " * (tp > 1) + f"context_parallel_size={cp}"


def _dividing(shares: Collection[int]) -> str:
    common = math.gcd(*shares)
    return " or ".join(str(size) for size in range(common, 0, -1) if common % size == 0)


def _what_sets(shares: Collection[int], per_node: int) -> str:
    if min(shares) < per_node:
        return "cluster.gpus_per_node and policy.generation.colocated.resources"
    return "cluster.gpus_per_node"
