"""This module counts the tokens that each expert gets over an update, and evens them out."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn

from nemo_rl.batch.packing import PackedRow
from nemo_rl.models.moe.routers import RouterInfo, RoutingRecorder, selection_bias
from nemo_rl.parallel.mesh import Mesh


class ExpertLoad:
    """This counts the choices of `routers`, and turns them into the `expert_load/` metrics.

    `shape` is the whole model's numbers of routers and of experts. With none, it does nothing.
    Create it before the first pass, since compiled code does not notice a new hook. `bias_rate` is
    the step of `update_biases`.
    """

    def __init__(
        self,
        routers: Mapping[nn.Module, RouterInfo],
        mesh: Mesh,
        shape: tuple[int, int] = (0, 0),
        bias_rate: float = 0.0,
    ) -> None:
        self._recorder = RoutingRecorder(routers)
        self._mesh = mesh
        self._counts = torch.zeros(shape, dtype=torch.long, device=mesh.device_type)
        """[layers, experts] These are this rank's counts so far. They stay on its device."""
        self._routers = routers if bias_rate else {}
        self._bias_rate = bias_rate
        self._shortfalls = torch.zeros_like(self._counts)
        """[layers, experts] At the last `take`, this was 1 below the mean load, and -1 above it."""

    @contextmanager
    def counting(self, row: PackedRow, lengths: Tensor) -> Iterator[None]:
        """Count the experts that the forward pass of `row` chooses inside the `with`.

        `lengths` [samples] holds the lengths of the row's samples, on the host.
        """
        with self._recorder.recording() as routings:
            yield
        if not routings:
            return
        # A token counts once for each sample that has it. So a shared prefix counts several times,
        # and the padding, which comes last, does not count.
        inputs = row.segments.key_index[: int((lengths - 1).sum())]
        uses = torch.zeros_like(row.tokens).index_add_(0, inputs, torch.ones_like(inputs))
        uses = self._mesh.cp_tp.local_chunk(uses)[:, None].expand_as(routings[0].chosen).flatten()
        for routing in routings:
            self._counts[routing.routed_layer].index_add_(0, routing.chosen.flatten(), uses.long())

    def take(self) -> dict[str, float]:
        """Return the metrics of all ranks' passes since the last call, and start counting anew.

        Every rank must call this.
        """
        if not self._counts.numel():
            return {}
        dist.all_reduce(self._counts, group=self._mesh.all_stages.group)
        totals = self._counts.sum(1, keepdim=True)
        self._shortfalls = (totals - self._counts.shape[1] * self._counts).sign()
        loads = self._counts.cpu().double()
        self._counts.zero_()
        loads /= loads.mean(1, keepdim=True)
        return {
            "expert_load/max_over_mean": loads.max().item(),
            "expert_load/std_over_mean": loads.std(1, correction=0).mean().item(),
            "expert_load/idle_share": (loads == 0).double().mean().item(),
        }

    def update_biases(self) -> None:
        """Move each router's bias by `bias_rate` toward the experts that were short of tokens.

        This is the rule of DeepSeek-V3. It follows the counts of the last `take`, which are whole
        numbers and the same on all ranks, so the ranks' copies of a bias stay equal.
        """
        for router, info in self._routers.items():
            if (bias := selection_bias(router)) is not None:
                bias.add_(self._shortfalls[info.routed_layer], alpha=self._bias_rate)
