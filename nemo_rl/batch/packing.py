"""Packing joins the samples of a micro-batch end to end, with no padding between them.

The result is a packed row. In this module a row is always that, and never a record of a data file.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nemo_rl.batch.images import Image, Images
from nemo_rl.kernels.attention import Segments
from nemo_rl.kernels.recurrence import Documents

ALIGNMENT = 32
"""Each rank's slice of a packed row is a multiple of this many tokens."""


class PlacedImage(NamedTuple):
    """This says where an image lies in a packed row."""

    image: Image
    segment: int
    start: int
    """This is the position of its first token in the row."""


@dataclass(frozen=True)
class PackedRow:
    """A packed row is one micro-batch as the model takes it.

    A segment is the run of the row's tokens that belongs to one sample. A sample's last token is
    not an input, so a sample of a single token has no segment. Any padding is one more segment, at
    the end.
    """

    tokens: Tensor
    """[tokens] These are the inputs: each sample, less its last token and any prefix that it
    reuses, and then any padding.
    """
    positions: Tensor
    """[tokens] This is each input's position in its own sample."""
    segments: Segments
    """These say which keys each sample's queries attend to."""
    predictors: Tensor
    """[targets] This is the position in the row of the token before each target."""
    targets: Tensor
    """[targets] These are the ids that carry loss, in the order of the samples."""
    targets_before: np.ndarray
    """[tokens + 1] Entry i counts the targets that the first i inputs predict. It is on the host.
    """
    images: Images
    """These are the images of each segment's sample, including those in a prefix that it reuses."""
    routed_experts: Tensor | None = None
    """[local tokens, routed layers, top_k] These are the experts that router replay must use."""
    dropout_key: str = ""
    """This seeds LoRA's dropout, so that a recomputed transformer block drops the same inputs."""

    def placed_images(self) -> Iterator[PlacedImage]:
        """Yield each image whose tokens are in the row. One in a shared prefix is yielded once."""
        queries = self.segments.query_lengths
        keys = self.segments.key_lengths
        for segment, end in enumerate(accumulate(queries)):
            for image in self.images[segment]:
                if image.start >= keys[segment] - queries[segment]:
                    yield PlacedImage(image, segment, end - keys[segment] + image.start)

    def targets_in_slice(self, rank: int, size: int) -> slice:
        """Return the range of `targets` that the tokens in one slice of the row predict.

        The row is cut into `size` equal slices, and `rank` chooses one.
        """
        start, end = self._slice(rank, size)
        return slice(int(self.targets_before[start]), int(self.targets_before[end]))

    def documents_in_slice(self, rank: int, size: int) -> Documents:
        """Return the documents in one slice of the row. Each is the part of a segment there.

        The row is cut into `size` equal slices, and `rank` chooses one.
        """
        start, end = self._slice(rank, size)
        bounds = [0, *accumulate(self.segments.query_lengths)]
        cuts = [start, *(bound for bound in bounds if start < bound < end), end]
        earlier = start - max(bound for bound in bounds if bound <= start)
        lengths = [stop - first for first, stop in pairwise(cuts)]
        return Documents.of(lengths, self.tokens.device, earlier)

    def _slice(self, rank: int, size: int) -> tuple[int, int]:
        length = len(self.tokens) // size
        return rank * length, (rank + 1) * length


def reusable_prefixes(
    samples: Sequence[Tensor], loss_masks: Sequence[Tensor], images: Images | None = None
) -> list[int]:
    """Return, for each sample, how many leading tokens it can take from the sample before it.

    A sample's prefix is the tokens before its first target, less the last of them. That token
    predicts the target, so each sample computes it for itself. For example, a prompt of 10 tokens
    has a prefix of 9.

    A sample takes its whole prefix if the sample before it has an equal prefix. Otherwise it takes
    0 tokens, as do the first sample and any sample with no target. The two prefixes must have equal
    images too, as the ids of image tokens do not tell pictures apart, and must not end inside an
    image.
    """
    prefixes = [
        sample[: max(int(mask.numpy().argmax()) - 1, 0)]
        for sample, mask in zip(samples, loss_masks, strict=True)
    ]
    prefix_images = [
        [image for image in sample_images if image.start < len(prefix)]
        for prefix, sample_images in zip(prefixes, images or [()] * len(samples), strict=True)
    ]

    def is_reusable(index: int) -> bool:
        splits_an_image = any(image.stop > len(prefixes[index]) for image in prefix_images[index])
        same_images = prefix_images[index] == prefix_images[index - 1] and not splits_an_image
        return same_images and torch.equal(prefixes[index], prefixes[index - 1])

    return [
        len(prefix) if index and is_reusable(index) else 0 for index, prefix in enumerate(prefixes)
    ]


def pack(
    samples: Sequence[Tensor],
    loss_masks: Sequence[Tensor],
    device: torch.device,
    slices: int = 1,
    share_prefixes: bool = True,
    images: Images | None = None,
) -> PackedRow:
    """Pack `samples`, which are on the host, into one row on `device`.

    The row is padded at its end, so that it divides into `slices` equal slices of a multiple of
    `ALIGNMENT` tokens. With `share_prefixes`, neighbors compute an equal prefix once, as
    `reusable_prefixes` describes. `loss_masks[i][t]` says that token t of sample i is a target.
    With no samples the row is all padding, which lets an idle rank take part in the collectives of
    the others.
    """
    images = images or [()] * len(samples)
    reused = (
        reusable_prefixes(samples, loss_masks, images) if share_prefixes else [0] * len(samples)
    )
    used = sum(len(sample) - 1 for sample in samples) - sum(reused)
    multiple = slices * ALIGNMENT
    padding = -used % multiple if used else multiple
    if padding:  # The padding is one more sample, with no target.
        filler = torch.zeros(padding + 1, dtype=torch.long)
        samples = [*samples, filler]
        loss_masks = [*loss_masks, filler.bool()]
        images = [*images, ()]
        reused = [*reused, 0]

    inputs, targets, is_target, positions, keys, segment_images = [], [], [], [], [], []
    start = prompt_start = 0
    for sample, mask, prefix_length, sample_images in zip(
        samples, loss_masks, reused, images, strict=True
    ):
        length = len(sample) - 1 - prefix_length
        if length == 0:
            continue
        if not prefix_length:
            prompt_start = start
        inputs.append(sample.numpy()[prefix_length:-1])
        targets.append(sample.numpy()[prefix_length + 1 :])
        is_target.append(mask.numpy()[prefix_length + 1 :])
        positions.append(prefix_length + np.arange(length))
        keys.append(
            np.concatenate([prompt_start + np.arange(prefix_length), start + np.arange(length)])
        )
        segment_images.append(sample_images)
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
        images=segment_images,
    )
