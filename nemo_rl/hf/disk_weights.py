"""What a sync of the starting model should deliver, read from its files with no trainer between."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from nemo_rl.hf.pretrained import HfCheckpoint
from nemo_rl.models.causal_lm import CausalLM


@dataclass(frozen=True)
class DiskWeights:
    source: HfCheckpoint
    dtype: torch.dtype
    float32_weights: frozenset[str]
    factor: float = 1.0
    """Any other gives weights that the next sync must replace."""

    @classmethod
    def of(cls, source: HfCheckpoint, precision: str) -> "DiskWeights":
        model = CausalLM(source.config.parsed, tower=source.config.tower)
        buffers = frozenset(dict(model.named_buffers()))
        return cls(source, getattr(torch, precision), buffers | source.float32_weights)

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        for weight, parts in groupby(
            self.source.engine_names.items(), lambda entry: entry[1].weight
        ):
            dtype = torch.float32 if weight in self.float32_weights else self.dtype
            whole = self.source.read_whole(weight).mul_(self.factor).to(dtype)
            yield from ((name, place.of(whole)) for name, place in parts)
        yield from self.source.read_towers()
