"""Packing joins the samples of a micro-batch end to end, with no padding between them.

The result is a packed row. In this module a row is always that, and never a record of a data file.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nemo_rl.batch.document_tree import DocumentTree
from nemo_rl.batch.images import Image, Images
from nemo_rl.batch.prefixes import PrefixTrie, SharedPrefix
from nemo_rl.kernels.attention import Segments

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
    next_tokens: Tensor
    """[tokens] This is the token that follows each input in its sample."""
    positions: Tensor
    """[tokens] This is each input's position in its own sample."""
    segments: Segments
    """These say which keys each sample's queries attend to."""
    follows: list[int]
    """For each segment, this is the position in the row of its prefix's last token, or -1."""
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
    candidates: Tensor | None = None
    """[targets, k] A head that compares other ids with each target finds them here."""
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
        length = len(self.tokens) // size
        start, end = rank * length, (rank + 1) * length
        return slice(int(self.targets_before[start]), int(self.targets_before[end]))

    def document_tree(self, rank: int, size: int) -> DocumentTree:
        """Return the tree of the row's documents, for the holder of slice `rank` of `size`."""
        lengths = self.segments.query_lengths
        return DocumentTree(lengths, self.follows, rank, size, self.tokens.device)


def pack(
    samples: Sequence[Tensor],
    loss_masks: Sequence[Tensor],
    device: torch.device,
    slices: int = 1,
    min_shared_prefix: int | None = 1,
    images: Images | None = None,
    routed_experts: Sequence[Tensor] | None = None,
    looks_ahead: bool = False,
) -> PackedRow:
    """Pack `samples`, which are on the host, into one row on `device`.

    The row is padded at its end, so that it divides into `slices` equal slices of a multiple of
    `ALIGNMENT` tokens. `loss_masks[i][t]` says that token t of sample i is a target. With no
    samples the row is all padding, which lets an idle rank take part in the collectives of the
    others.

    A common prefix of at least `min_shared_prefix` tokens is computed once, as `PrefixTrie`
    describes. With None, nothing is shared. `routed_experts` only limits what is shared. So does
    `looks_ahead`, with which samples share an input only if the token after it is the same too.
    """
    compared = samples
    if looks_ahead:
        compared = [torch.stack([sample, sample.roll(-1)], dim=1) for sample in samples]
    trie = PrefixTrie(compared, loss_masks, min_shared_prefix, images, routed_experts)
    prefixes = trie.shared_among(range(len(samples)))
    images = images or [()] * len(samples)
    used = sum(len(sample) - 1 for sample in samples) - sum(prefix.length for prefix in prefixes)
    multiple = slices * ALIGNMENT
    padding = -used % multiple if used else multiple
    if padding:  # The padding is one more sample, with no target.
        filler = torch.zeros(padding + 1, dtype=torch.long)
        samples = [*samples, filler]
        loss_masks = [*loss_masks, filler.bool()]
        images = [*images, ()]
        prefixes = [*prefixes, SharedPrefix()]

    inputs, targets, is_target, positions, follows, segment_images = [], [], [], [], [], []
    keys: dict[int, np.ndarray] = {}
    start = 0
    for number, (sample, mask) in enumerate(zip(samples, loss_masks, strict=True)):
        source, prefix_length, _ = prefixes[number]
        length = len(sample) - 1 - prefix_length
        if length == 0:
            continue
        inputs.append(sample.numpy()[prefix_length:-1])
        targets.append(sample.numpy()[prefix_length + 1 :])
        is_target.append(mask.numpy()[prefix_length + 1 :])
        positions.append(prefix_length + np.arange(length))
        reused = np.arange(0) if source is None else keys[source][:prefix_length]
        keys[number] = np.concatenate([reused, start + np.arange(length)])
        follows.append(int(reused[-1]) if prefix_length else -1)
        segment_images.append(images[number])
        start += length

    def joined(parts: list[np.ndarray]) -> Tensor:
        return torch.from_numpy(np.concatenate(parts)).long().to(device, non_blocking=True)

    predicts = np.concatenate(is_target)
    predictors = joined([predicts.nonzero()[0]])
    next_tokens = joined(targets)
    return PackedRow(
        tokens=joined(inputs),
        next_tokens=next_tokens,
        positions=joined(positions),
        segments=Segments(
            [*map(len, inputs)], [*map(len, keys.values())], joined([*keys.values()])
        ),
        follows=follows,
        predictors=predictors,
        targets=next_tokens[predictors],
        targets_before=np.concatenate([[0], predicts.cumsum()]),
        images=segment_images,
    )
