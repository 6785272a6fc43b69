"""This module gives the pipeline a runner's micro-batches, and says what a part does with one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import chain

import torch
import torch.distributed as dist
from torch import Tensor
from torch.profiler import record_function

from nemo_rl.batch.batch import Batch
from nemo_rl.batch.packing import PackedRow
from nemo_rl.losses.base import LossFunction
from nemo_rl.models.causal_lm import CausalLM, Output
from nemo_rl.models.heads import Predictions
from nemo_rl.models.moe.expert_load import ExpertLoad
from nemo_rl.parallel.pipeline import PartOutput
from nemo_rl.parallel.stages import Part
from nemo_rl.sampling import Sampling

RunPart = Callable[[int, PackedRow, Part, Tensor | None], PartOutput]
"""This is `Passes.forward`, with the packed row after the micro-batch's number."""
Forward = Callable[[PackedRow, Sampling, Part, Tensor | None], Output]
"""This is `ModelRunner.forward`."""


@dataclass
class PackedPasses:
    """These `Passes` pack a micro-batch when it is first needed, and keep it for its last part."""

    model: CausalLM
    count: int
    pack: Callable[[int], PackedRow]
    run_part: RunPart
    _rows: dict[int, PackedRow] = field(default_factory=dict)
    _lengths: dict[int, int] = field(default_factory=dict)

    def __len__(self) -> int:
        return self.count

    def empty_hidden(self, micro_batch: int) -> Tensor:
        shape, dtype = self._form(micro_batch)
        return torch.empty(shape, dtype=dtype, device=self.model.mesh.device_type)

    def forward(self, micro_batch: int, part: Part, hidden: Tensor | None) -> PartOutput:
        row = self._row(micro_batch)
        if part == self.model.parts[-1]:
            del self._rows[micro_batch]
        hidden, loss = self.run_part(micro_batch, row, part, hidden)
        # NCCL would not notice that a message differs from the tensor that receives it.
        assert hidden is None or (hidden.shape, hidden.dtype) == self._form(micro_batch)
        return hidden, loss

    def _form(self, micro_batch: int) -> tuple[tuple[int, int], torch.dtype]:
        """Return the shape and dtype of this rank's hidden states between two blocks."""
        if micro_batch not in self._lengths:
            self._row(micro_batch)
        mesh = self.model.mesh
        slices = mesh.cp_tp.size if mesh.layout.sequence_parallel else mesh.cp.size
        shape = self._lengths[micro_batch] // slices, self.model.config.hidden_size
        return shape, getattr(torch, mesh.layout.precision)

    def _row(self, micro_batch: int) -> PackedRow:
        if micro_batch not in self._rows:
            with record_function("pack"):
                row = self._rows[micro_batch] = self.pack(micro_batch)
            self._lengths[micro_batch] = len(row.tokens)
        return self._rows[micro_batch]


@dataclass
class Predicting:
    """This keeps each pass's predictions, and frees what the pass saved for a backward pass."""

    forward: Forward
    sampling: Sampling
    predictions: list[Predictions] = field(default_factory=list)

    def run_part(self, index: int, row: PackedRow, part: Part, hidden: Tensor | None) -> PartOutput:
        predictions, _, hidden, _ = self.forward(row, self.sampling, part, hidden)
        if part.is_last:
            self.predictions.append(predictions._make(tensor.detach() for tensor in predictions))
        return hidden, None


@dataclass
class LossSums:
    """This computes the loss of each pass of an update, and adds up what the losses report."""

    model: CausalLM
    forward: Forward
    aux_loss_coef: float
    expert_load: ExpertLoad
    device: torch.device
    _sums: dict[str, Tensor] = field(default_factory=dict)
    _per_target: list[Tensor] = field(default_factory=list)

    def run_part(
        self,
        sampling: Sampling,
        loss_fn: LossFunction,
        batches: Sequence[Batch],
        index: int,
        row: PackedRow,
        part: Part,
        hidden: Tensor | None,
    ) -> PartOutput:
        """Run one part on `batches[index]`, and add to the sums."""
        batch = batches[index]
        with self.expert_load.counting(row, batch.lengths):
            predictions, aux_loss, hidden, mtp_loss = self.forward(row, sampling, part, hidden)
        terms: dict[str, Tensor] = {}
        objectives = []
        if part.is_last:
            with record_function("loss"):
                loss = loss_fn(predictions, batch.to(self.device))
            terms = loss.sums | {"total": loss.total, "weight": loss.weight}
            objectives.append(loss.total)
            if loss.per_target is not None:  # A copy to the host now would wait for the GPU.
                self._per_target.append(loss.per_target)
            self._add("flops", self.model.costs.training_flops(row, torch.is_grad_enabled()))
        if aux_loss is not None:
            terms["router_aux_loss"] = aux_loss
            objectives.append(self.aux_loss_coef * aux_loss)
        if mtp_loss is not None:
            terms["mtp_loss"] = mtp_loss.total
            objectives.append(mtp_loss.total)
            self._add("mtp_targets", mtp_loss.targets)
        for name, value in terms.items():
            self._add(name, value.detach())
        return hidden, reduce(torch.add, objectives) if objectives else None

    def take_per_target(self) -> Tensor | None:
        """Return the `Loss.per_target` of the passes since the last call, joined on the CPU."""
        kept, self._per_target = self._per_target, []
        return torch.cat(kept).cpu() if kept else None

    def over_all_ranks(self) -> dict[str, float]:
        """Add up the sums of all ranks. Pipeline stages differ in which they have."""
        mesh = self.model.mesh
        of_stage = {}
        if self._sums:
            totals = torch.stack(list(self._sums.values()))
            if mesh.cp_tp.rank > 0:
                totals.zero_()  # All ranks that work on a row have the same sums, so one counts.
            dist.all_reduce(totals, group=mesh.stage.group)
            of_stage = dict(zip(self._sums, totals.tolist(), strict=True))
        by_stage = mesh.pp.gather_objects(of_stage)
        return {name: sum(it.get(name, 0.0) for it in by_stage) for name in chain(*by_stage)}

    def _add(self, name: str, value: Tensor | float) -> None:
        if name not in self._sums:
            self._sums[name] = torch.zeros((), dtype=torch.float64, device=self.device)
        self._sums[name] += value


def warm_up_part(
    forward: Forward, index: int, row: PackedRow, part: Part, hidden: Tensor | None
) -> PartOutput:
    """Run one part, with a made-up loss whose backward pass reaches every kernel."""
    predictions, _, hidden, mtp_loss = forward(row, Sampling(), part, hidden)
    if not part.is_last:
        return hidden, None
    return hidden, predictions[0].sum() + (mtp_loss.total if mtp_loss else 0)
