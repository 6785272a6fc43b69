"""The one batch type, from rollout to loss."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch
from torch import Tensor

from nemo_rl.batch.packing import Images


def _per(unit: str, **options: Any) -> Any:
    return field(metadata={"per": unit}, **options)


@dataclass(frozen=True)
class Batch:
    """Samples end to end, with no padding. A target is a token that carries loss."""

    tokens: Tensor = _per("token")
    loss_mask: Tensor = _per("token")
    """True at the targets."""
    lengths: Tensor = _per("sample")
    target_counts: Tensor = _per("sample")
    advantages: Tensor | None = _per("sample", default=None)
    excluded: Tensor | None = _per("sample", default=None)
    """True for those that the loss leaves out."""
    inert: Tensor | None = _per("sample", default=None)
    """True where the loss is known to have no gradient."""
    generation_logprobs: Tensor | None = _per("target", default=None)
    old_logprobs: Tensor | None = _per("target", default=None)
    """None in a step's first update, whose own pass gives them."""
    in_old_nucleus: Tensor | None = _per("target", default=None)
    reference_logprobs: Tensor | None = _per("target", default=None)
    experts: Tensor | None = _per("token", default=None)
    """[tokens, routed layers, top_k] For the routers to choose. A sample's last row is not read."""
    images: Images | None = None
    """None if no sample has any."""

    def __len__(self) -> int:
        return len(self.lengths)

    @classmethod
    def of(cls, prompts: Sequence[Tensor], responses: Sequence[Tensor], **extra: Any) -> "Batch":
        """Sample i is `prompts[i]` and then `responses[i]`, whose tokens are the targets."""
        parts = [part for pair in zip(prompts, responses, strict=True) for part in pair]
        sizes = torch.tensor([len(part) for part in parts])
        return cls(
            tokens=torch.cat(parts).int(),
            loss_mask=(torch.arange(len(parts)) % 2 == 1).repeat_interleave(sizes),
            lengths=sizes.view(-1, 2).sum(1),
            target_counts=sizes[1::2].clone(),
            **extra,
        )

    def samples(self) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """Each sample's tokens, and its loss mask."""
        lengths = self.lengths.tolist()
        return self.tokens.split(lengths), self.loss_mask.split(lengths)

    def target_index(self, samples: Sequence[int]) -> Tensor:
        """Where the targets of `samples` lie in a per-target tensor."""
        return _ragged_index(self.target_counts, torch.tensor(samples, dtype=torch.long))

    def select(self, samples: Sequence[int]) -> "Batch":
        index = {"sample": torch.tensor(samples, dtype=torch.long)}
        index["token"] = _ragged_index(self.lengths, index["sample"])
        index["target"] = self.target_index(samples)
        chosen: dict[str, Any] = {name: it[index[unit]] for name, unit, it in self._tensors()}
        return replace(self, **chosen, images=self.images and [self.images[i] for i in samples])

    def split(self, size: int) -> list["Batch"]:
        """Into runs of `size` samples, which must divide their number."""
        return [self.select(range(start, start + size)) for start in range(0, len(self), size)]

    def to(self, device: torch.device) -> "Batch":
        """From the host, which does not wait for the device."""
        moved: dict[str, Any] = {
            name: it.to(device, non_blocking=True) for name, _, it in self._tensors()
        }
        return replace(self, **moved)

    def for_each_target(self, per_sample: Tensor) -> Tensor:
        """[samples] to [targets]."""
        assert self.generation_logprobs is not None
        targets = len(self.generation_logprobs)
        return per_sample.repeat_interleave(self.target_counts, output_size=targets)

    def sum_each_sample(self, per_target: Tensor) -> Tensor:
        """[targets] to [samples]."""
        owners = self.for_each_target(torch.arange(len(self), device=per_target.device))
        return per_target.new_zeros(len(self)).index_add(0, owners, per_target)

    def _tensors(self) -> list[tuple[str, str, Tensor]]:
        present = (spec for spec in fields(self) if isinstance(getattr(self, spec.name), Tensor))
        return [(spec.name, spec.metadata["per"], getattr(self, spec.name)) for spec in present]


def _ragged_index(sizes: Tensor, chosen: Tensor) -> Tensor:
    """The places of the `chosen` runs' elements, among runs of `sizes` laid end to end."""
    taken = sizes[chosen]
    shift = sizes.cumsum(0)[chosen] - taken.cumsum(0)
    return torch.arange(int(taken.sum())) + shift.repeat_interleave(taken)
