"""A route says where the tokens of all EP ranks lie among one rank's expert rows.

Every rank pads its tokens to the same number, so that all shapes here are known to the host. The
EP ranks form a grid of [nodes, ranks of a node]. The ranks that have the same place in each node
pool their tokens, and each offers that pool to the ranks of its own node.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Route(NamedTuple):
    """This is one rank's route for one layer and one micro-batch."""

    slots: Tensor
    """[ranks of the node, tokens of a pool, top_k] This is the index of each choice's row, or -1
    if another rank has that expert.
    """
    ends: Tensor
    """[local experts] Each expert's rows end before this index."""
    fillers: Tensor
    """[local experts] Each expert's first row is all zeros, since a grouped matmul may leave the
    result of an empty group unwritten.
    """
    is_served: Tensor
    """[tokens of this rank's pool, ranks of the node] This says which have an expert of a token."""

    @classmethod
    def of(cls, chosen: Tensor, local_experts: int, ep_rank: int) -> "Route":
        """Find the route from the experts `chosen` [ranks of a node, tokens of a pool, top_k].

        Padding has -1 for its experts.
        """
        node_size = len(chosen)
        owners = chosen // local_experts
        is_local = (owners == ep_rank).flatten(0, 1).T
        ids = (chosen % local_experts).flatten(0, 1).T.long()
        # A running count over [experts, filler and tokens] numbers the rows in order of expert.
        takes = chosen.new_zeros(local_experts, 1 + ids.shape[1], dtype=torch.int32)
        takes[:, 0] = 1
        takes[:, 1:].scatter_add_(0, ids, is_local.int())
        ends = takes.clamp(max=1).flatten().cumsum(0, dtype=torch.int32).view(local_experts, -1)
        slots = torch.where(is_local, ends[:, 1:].gather(0, ids) - 1, -1)

        place = ep_rank % node_size
        neighbors = torch.arange(node_size, device=chosen.device) + ep_rank - place
        return cls(
            slots.T.contiguous().view(chosen.shape),
            ends[:, -1].contiguous(),
            (ends[:, 0] - 1).long(),
            (owners[place, :, :, None] == neighbors).any(1),
        )

    @property
    def most_rows(self) -> int:
        """The rank gets this many rows if every token chooses as many of its experts as it can."""
        ranks, tokens, top_k = self.slots.shape
        return ranks * tokens * min(top_k, len(self.ends)) + len(self.ends)

    def for_each_row(self, values: Tensor) -> Tensor:
        """Return [most_rows], from `values` in the shape of `slots`. Any other row gets 0."""
        with_spare = values.new_zeros(self.most_rows + 1)  # Slot -1 is the spare.
        return with_spare.index_put((self.slots.flatten().long(),), values.flatten())[:-1]
