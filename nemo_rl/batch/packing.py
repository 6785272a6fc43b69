"""Laying samples out as one row of tokens, with no padding between them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nemo_rl.kernels.attention import Segments
from nemo_rl.kernels.recurrence import Documents

ALIGNMENT = 32


@dataclass(frozen=True)
class Image:
    """A run of a sample's tokens, whose embeddings come from a picture. A token follows it."""

    start: int
    grid: tuple[int, int]
    """The rows and columns of its tokens."""
    digest: bytes
    """Equal only for equal pictures."""
    pixels: Callable[[], Tensor] = field(compare=False, repr=False)
    """The vision tower's input. It is large, so only the rank that needs it makes it."""

    @property
    def size(self) -> int:
        return self.grid[0] * self.grid[1]

    @property
    def stop(self) -> int:
        return self.start + self.size


Images = Sequence[Sequence[Image]]
"""Each sample's, in order."""


class PlacedImage(NamedTuple):
    image: Image
    segment: int
    start: int
    """In the row."""


@dataclass(frozen=True)
class PackedRow:
    tokens: Tensor
    """[tokens] The inputs: each sample but for its last token, and any prompt that it reuses."""
    positions: Tensor
    """[tokens] Each input's place in its own sample."""
    segments: Segments
    predictors: Tensor
    """[targets] The place in the row of the token before each target."""
    targets: Tensor
    """[targets] The ids that carry loss, in the order of the samples."""
    targets_before: np.ndarray
    """[tokens + 1] On the host: how many targets the inputs before each place predict."""
    images: Images
    """Of each segment's sample, with those in a prompt that it reuses."""
    routed_experts: Tensor | None = None
    """[local tokens, routed layers, top_k] Router replay sends this rank's tokens to these."""
    dropout_key: str = ""
    """This seeds LoRA's dropout masks, so that a block that is recomputed drops the same inputs."""

    def placed_images(self) -> Iterator[PlacedImage]:
        """Those whose tokens are in the row."""
        queries, keys = self.segments.query_lengths, self.segments.key_lengths
        for segment, end in enumerate(accumulate(queries)):
            for image in self.images[segment]:
                if image.start >= keys[segment] - queries[segment]:
                    yield PlacedImage(image, segment, end - keys[segment] + image.start)

    def targets_in_slice(self, rank: int, size: int) -> slice:
        """The targets that this rank's slice of the row predicts."""
        return slice(*self.targets_before[list(self._slice(rank, size))].tolist())

    def documents_in_slice(self, rank: int, size: int) -> Documents:
        start, end = self._slice(rank, size)
        bounds = [0, *accumulate(self.segments.query_lengths)]
        cuts = [start, *(bound for bound in bounds if start < bound < end), end]
        earlier = start - max(bound for bound in bounds if bound <= start)
        return Documents.of([b - a for a, b in pairwise(cuts)], self.tokens.device, earlier)

    def _slice(self, rank: int, size: int) -> tuple[int, int]:
        length = len(self.tokens) // size
        return rank * length, (rank + 1) * length


def reusable_prefixes(
    samples: Sequence[Tensor], loss_masks: Sequence[Tensor], images: Images | None = None
) -> list[int]:
    """For each sample, how many leading tokens it can take from the sample before it.

    If their prompts are equal, that is all but the prompt's last token, which predicts a target.
    Their images must be equal too, as the ids of image tokens say nothing.
    """
    prefixes = [
        sample[: max(int(mask.numpy().argmax()) - 1, 0)]
        for sample, mask in zip(samples, loss_masks, strict=True)
    ]
    shown = [
        [image for image in own if image.start < len(prefix)]
        for prefix, own in zip(prefixes, images or [()] * len(samples), strict=True)
    ]

    def is_reusable(i: int) -> bool:
        splits_an_image = any(image.stop > len(prefixes[i]) for image in shown[i])
        same_images = shown[i] == shown[i - 1] and not splits_an_image
        return same_images and torch.equal(prefixes[i], prefixes[i - 1])

    return [len(prefix) if i and is_reusable(i) else 0 for i, prefix in enumerate(prefixes)]


def pack(
    samples: Sequence[Tensor],
    loss_masks: Sequence[Tensor],
    device: torch.device,
    slices: int = 1,
    share_prefixes: bool = True,
    images: Images | None = None,
) -> PackedRow:
    """One row for `samples`, which can be cut into `slices` aligned slices.

    With `share_prefixes`, neighbours with the same prompt compute it once.
    `loss_masks[i][t]` says that token t of sample i is a target. With no samples the row is all
    padding, which lets an idle rank take part in the collectives of the others.
    """
    images = images or [()] * len(samples)
    reused = (
        reusable_prefixes(samples, loss_masks, images) if share_prefixes else [0] * len(samples)
    )
    used = sum(len(sample) - 1 for sample in samples) - sum(reused)
    if padding := -used % (slices * ALIGNMENT) if used else slices * ALIGNMENT:
        filler = torch.zeros(padding + 1, dtype=torch.long)
        samples, loss_masks = [*samples, filler], [*loss_masks, filler.bool()]
        images, reused = [*images, ()], [*reused, 0]

    inputs, targets, is_target, positions, keys, shown = [], [], [], [], [], []
    start = prompt_start = 0
    for sample, mask, skip, own in zip(samples, loss_masks, reused, images, strict=True):
        length = len(sample) - 1 - skip
        if length == 0:
            continue
        prompt_start = prompt_start if skip else start
        inputs.append(sample.numpy()[skip:-1])
        targets.append(sample.numpy()[skip + 1 :])
        is_target.append(mask.numpy()[skip + 1 :])
        positions.append(skip + np.arange(length))
        keys.append(np.concatenate([prompt_start + np.arange(skip), start + np.arange(length)]))
        shown.append(own)
        start += length

    def joined(parts: list[np.ndarray]) -> Tensor:
        return torch.from_numpy(np.concatenate(parts)).long().to(device, non_blocking=True)

    predicts = np.concatenate(is_target)
    predictors = joined([predicts.nonzero()[0]])
    return PackedRow(
        tokens=joined(inputs),
        positions=joined(positions),
        segments=Segments([*map(len, inputs)], [*map(len, keys)], joined(keys)),
        predictors=predictors,
        targets=joined(targets)[predictors],
        targets_before=np.concatenate([[0], predicts.cumsum()]),
        images=shown,
    )
