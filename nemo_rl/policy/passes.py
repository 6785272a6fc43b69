"""This module gives the pipeline a runner's micro-batches."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.profiler import record_function

from nemo_rl.batch.packing import PackedRow
from nemo_rl.models.causal_lm import CausalLM
from nemo_rl.parallel.stages import Part

RunPart = Callable[[int, PackedRow, Part, Tensor | None], tuple[Tensor | None, Tensor | None]]
"""This is `Passes.forward`, with the packed row after the micro-batch's number."""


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

    def forward(
        self, micro_batch: int, part: Part, hidden: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None]:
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
