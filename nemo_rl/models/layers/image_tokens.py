"""How a text model treats the tokens of an image: their positions, and what they see."""

from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from nemo_rl.batch.packing import PackedRow
from nemo_rl.kernels.attention import Segments
from nemo_rl.kernels.compiling import mark_dynamic


def grid_positions(row: PackedRow) -> Tensor:
    """[tokens, 3] Time, height and width. They are equal in text, and an image uses up as many
    positions as its longer side has tokens."""
    parts, segments = [], row.segments
    for images, own, length in zip(
        row.images, segments.query_lengths, segments.key_lengths, strict=True
    ):
        positions = np.arange(length)[:, None].repeat(3, axis=1)
        for image in images:
            within = np.indices((1, *image.grid)).reshape(3, -1).T
            positions[image.start : image.stop] = positions[image.start] + within
            positions[image.stop :] -= image.size - max(image.grid)
        parts.append(positions[length - own :])
    return torch.from_numpy(np.concatenate(parts)).to(row.tokens.device, non_blocking=True)


class BidirectionalSegments:
    """A segment for each image: its tokens, which see their sample up to the image's end.

    Like `PackedMetadata`, this cannot be a dataclass.
    """

    def __init__(self, row: PackedRow) -> None:
        placed, whole = list(row.placed_images()), row.segments
        first_keys = [0, *accumulate(whole.key_lengths)]
        keys = [whole.key_index[first_keys[it.segment] :][: it.image.stop] for it in placed]
        sizes = [it.image.size for it in placed]
        self.queries = torch.cat([it[-size:] for it, size in zip(keys, sizes, strict=True)])
        """[image tokens] Their places in the row."""
        self.segments = Segments(sizes, [*map(len, keys)], torch.cat(keys), causal=False)
        mark_dynamic(self.queries, 0)
