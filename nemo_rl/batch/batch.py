"""`Batch` is the one container that carries samples from a rollout or a data set to the loss."""

from bisect import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor

from nemo_rl.batch.images import Images

Unit = Literal["token", "target", "sample"]


class Column(NamedTuple):
    """A column holds one entry, along its first dimension, for each token, target or sample."""

    per: Unit
    values: Tensor


@dataclass(frozen=True)
class Batch:
    """A batch holds samples end to end, with no padding, and any named columns about them.

    A target is a token that may carry loss, and so gets a log-probability. Columns follow their
    samples into every micro-batch, so an algorithm gives its loss whatever it needs:

        batch = batch.with_columns("target", advantages=advantages)
        loss = -(batch["advantages"] * logprobs.sampled).sum()

    The trainer itself reads only two columns: `routed_experts` [tokens, routed layers, top_k] under
    router replay, and `candidates` [targets, k], which it passes to the head.
    """

    tokens: Tensor
    """[tokens] These are the token ids of all samples, end to end."""
    loss_mask: Tensor
    """[tokens] It is true at the targets."""
    lengths: Tensor
    """[samples] This is the number of tokens in each sample."""
    target_counts: Tensor
    """[samples] This is the number of targets in each sample."""
    num_targets: int
    """The sum of `target_counts` is kept on the host, so that reading it waits for no GPU."""
    images: Images | None = None
    """These are the images of each sample. None means that no sample has any."""
    group_ids: Sequence[int] | None = None
    """Samples with the same id stay in one micro-batch. With None, any two may be separated."""
    columns: Mapping[str, Column] = field(default_factory=dict)

    @classmethod
    def from_samples(
        cls, samples: Sequence[Tensor], loss_masks: Sequence[Tensor], images: Images | None = None
    ) -> Self:
        """Build a batch from each sample's token ids, its loss mask and its images.

        A mask is true at the targets. Nothing predicts a sample's first token, so a mask that is
        true there raises `ValueError`.
        """
        lengths = torch.tensor([len(sample) for sample in samples])
        loss_mask = torch.cat([*loss_masks])
        targets_before = torch.cat([torch.zeros(1, dtype=torch.long), loss_mask.cumsum(0)])
        ends = lengths.cumsum(0)
        starts = ends - lengths
        if loss_mask[starts[lengths > 0]].any():
            raise ValueError("a sample's first token cannot carry loss, since nothing predicts it")
        return cls(
            tokens=torch.cat([*samples]).int(),
            loss_mask=loss_mask,
            lengths=lengths,
            target_counts=targets_before[ends] - targets_before[starts],
            num_targets=int(targets_before[-1]),
            images=images if images and any(images) else None,
        )

    @classmethod
    def of(cls, prompts: Sequence[Tensor], responses: Sequence[Tensor]) -> Self:
        """Build a batch by joining each prompt to its response. Response tokens are targets."""
        samples = [torch.cat(pair) for pair in zip(prompts, responses, strict=True)]
        loss_masks = [
            torch.arange(len(sample)) >= len(prompt)
            for sample, prompt in zip(samples, prompts, strict=True)
        ]
        return cls.from_samples(samples, loss_masks)

    def __len__(self) -> int:
        return len(self.lengths)

    def __contains__(self, name: str) -> bool:
        return name in self.columns

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.columns:
            raise KeyError(f"the batch has no column {name!r}; it has {sorted(self.columns)}")
        return self.columns[name].values

    def get(self, name: str) -> Tensor | None:
        """Return the values of a column, or None if the batch lacks it."""
        return self.columns[name].values if name in self.columns else None

    def with_columns(self, per: Unit, **columns: Tensor) -> Self:
        """Return a batch with these columns added or replaced.

        Each must have one entry for every token, target or sample, as `per` says. Any other length
        raises `ValueError`.
        """
        size = {"token": len(self.tokens), "target": self.num_targets, "sample": len(self)}[per]
        for name, values in columns.items():
            if len(values) != size:
                raise ValueError(
                    f"the column {name!r} has {len(values)} entries, but the batch has {size} "
                    f"{per}s"
                )
        added = {name: Column(per, values) for name, values in columns.items()}
        return replace(self, columns={**self.columns, **added})

    def without(self, name: str) -> Self:
        """Return a batch that lacks the column `name`, whether or not this one has it."""
        kept = {other: column for other, column in self.columns.items() if other != name}
        return replace(self, columns=kept)

    def samples(self) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """Return each sample's tokens, and each sample's loss mask."""
        lengths = self.lengths.tolist()
        return self.tokens.split(lengths), self.loss_mask.split(lengths)

    def routed_experts(self) -> Sequence[Tensor] | None:
        """Return each sample's part of the column `routed_experts`, or None if there is none.

        A batch of no samples gives one empty part, which still has the column's shape.
        """
        column = self.get("routed_experts")
        return None if column is None else column.split(self.lengths.tolist() or [0])

    def groups(self) -> list[list[int]]:
        """Return one list of sample indices for each distinct id in `group_ids`.

        The samples of a list must stay in one micro-batch. They need not be one of GRPO's groups.
        Without `group_ids`, each sample is in a list of its own.
        """
        groups: dict[int, list[int]] = {}
        for sample, group_id in enumerate(self.group_ids or range(len(self))):
            groups.setdefault(group_id, []).append(sample)
        return list(groups.values())

    def target_index(self, samples: Sequence[int]) -> Tensor:
        """Return where the targets of `samples` lie in a per-target tensor."""
        return _ragged_index(self.target_counts, torch.tensor(samples, dtype=torch.long))

    def select(self, samples: Sequence[int]) -> Self:
        """Return a batch of the samples with these indices, in this order."""
        sample_index = torch.tensor(samples, dtype=torch.long)
        index = {
            "sample": sample_index,
            "token": _ragged_index(self.lengths, sample_index),
            "target": _ragged_index(self.target_counts, sample_index),
        }
        return type(self)(
            tokens=self.tokens[index["token"]],
            loss_mask=self.loss_mask[index["token"]],
            lengths=self.lengths[sample_index],
            target_counts=self.target_counts[sample_index],
            num_targets=len(index["target"]),
            images=self.images and [self.images[sample] for sample in samples],
            group_ids=self.group_ids and [self.group_ids[sample] for sample in samples],
            columns={
                name: Column(per, values[index[per]])
                for name, (per, values) in self.columns.items()
            },
        )

    def split(self, sizes: int | Sequence[int]) -> list[Self]:
        """Split into consecutive batches with these numbers of samples, or all with one number.

        This raises `ValueError` if the sizes do not add up to the number of samples, or if a cut
        would separate samples that have the same id in `group_ids`.
        """
        ends = list(accumulate([sizes] * (len(self) // sizes) if isinstance(sizes, int) else sizes))
        if ends[-1:] != [len(self)]:
            raise ValueError(f"{len(self)} samples cannot be split into batches of {sizes}")
        if any(bisect(ends, group[0]) != bisect(ends, group[-1]) for group in self.groups()):
            raise ValueError(f"batches of {sizes} samples would part samples with one group id")
        return [self.select(range(start, end)) for start, end in pairwise([0, *ends])]

    def to(self, device: torch.device) -> Self:
        """Return a batch with the tensors and columns on `device`. The copy is not waited for."""

        def moved(tensor: Tensor) -> Tensor:
            return tensor.to(device, non_blocking=True)

        return replace(
            self,
            tokens=moved(self.tokens),
            loss_mask=moved(self.loss_mask),
            lengths=moved(self.lengths),
            target_counts=moved(self.target_counts),
            columns={
                name: Column(per, moved(values)) for name, (per, values) in self.columns.items()
            },
        )

    def for_each_target(self, per_sample: Tensor) -> Tensor:
        """Repeat each sample's value for each of its targets: [samples] to [targets]."""
        return per_sample.repeat_interleave(self.target_counts, output_size=self.num_targets)

    def sum_each_sample(self, per_target: Tensor) -> Tensor:
        """Add up the values of each sample's targets: [targets] to [samples]."""
        owners = self.for_each_target(torch.arange(len(self), device=per_target.device))
        return per_target.new_zeros(len(self)).index_add(0, owners, per_target)


def _ragged_index(sizes: Tensor, chosen: Tensor) -> Tensor:
    """Return the indices of the elements of the `chosen` runs in a flat tensor.

    That tensor holds consecutive runs of elements, whose lengths are `sizes`. For example, with
    sizes [2, 1, 3], choosing runs [2, 0] gives [3, 4, 5, 0, 1].
    """
    taken = sizes[chosen]
    shift = sizes.cumsum(0)[chosen] - taken.cumsum(0)
    return torch.arange(int(taken.sum())) + shift.repeat_interleave(taken)
