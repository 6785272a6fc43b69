"""This module reads the base model's tensors from disk, as a weight sync would send them."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from nemo_rl.hf.pretrained import HfCheckpoint
from nemo_rl.models.causal_lm import CausalLM


@dataclass(frozen=True)
class DiskWeights:
    """This lets an engine load the base model's weights from its files, without a trainer."""

    base_model: HfCheckpoint
    dtype: torch.dtype
    float32_weights: frozenset[str]
    """These weights are float32, and the trainer's other weights are cast to `dtype`."""
    factor: float = 1.0
    """This multiplies each weight.

    `nemo-rl doctor` sets 0.5 to corrupt the engine, and checks that the next sync repairs it.
    """

    @classmethod
    def of(cls, base_model: HfCheckpoint, precision: str) -> "DiskWeights":
        model = CausalLM(base_model.config.parsed, tower=base_model.config.tower)
        buffers = frozenset(dict(model.named_buffers()))
        return cls(base_model, getattr(torch, precision), buffers | base_model.float32_weights)

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Yield each tensor under the name and in the dtype that a sync would send it."""
        by_weight = groupby(self.base_model.engine_names.items(), lambda entry: entry[1].weight)
        for weight, slices in by_weight:
            dtype = torch.float32 if weight in self.float32_weights else self.dtype
            full_tensor = self.base_model.read_whole(weight).mul_(self.factor).to(dtype)
            yield from ((name, weight_slice.of(full_tensor)) for name, weight_slice in slices)
