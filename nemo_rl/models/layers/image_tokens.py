"""This module puts image tokens into the text model, with their positions and what they see."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nemo_rl.batch.packing import PackedRow
from nemo_rl.kernels.attention import Segments
from nemo_rl.kernels.compiling import mark_dynamic


def with_images(
    embedded: Tensor, positions: Tensor, features: Tensor
) -> tuple[Tensor, dict[str, Any]]:
    """Put a tower's `features` into `embedded` [tokens, width], at `positions`, which ascend.

    Return the embeddings, and the text model's keywords for any DeepStack features.
    """
    embeddings, *deepstack = features.to(embedded.dtype).split(embedded.shape[1], dim=1)
    embedded = embedded.index_copy(0, positions, embeddings)
    if not (deepstack and len(positions)):
        return embedded, {}
    is_image = embedded.new_zeros(1, len(embedded), dtype=torch.bool).index_fill(1, positions, True)
    return embedded, deepstack_keywords(is_image, deepstack)


def deepstack_keywords(is_image: Tensor, levels: Sequence[Tensor]) -> dict[str, Any]:
    """Return the keywords that make a text model add `levels[i]` to the output of its block i.

    Each level is [image tokens, width], and `is_image` [samples, tokens] marks those tokens.
    """
    return {"visual_pos_masks": is_image, "deepstack_visual_embeds": levels}


def grid_positions(row: PackedRow) -> Tensor:
    """Return the rotary positions [tokens, 3] of `row`, in time, height and width (M-RoPE).

    The three are equal for a text token. An image advances the position by the length of its longer
    side: after an image of 2 x 3 tokens that starts at position 10, the text continues at 13.
    """
    parts = []
    segments = row.segments
    for images, query_count, length in zip(
        row.images, segments.query_lengths, segments.key_lengths, strict=True
    ):
        positions = np.arange(length)[:, None].repeat(3, axis=1)
        for image in images:
            within = np.indices((1, *image.grid)).reshape(3, -1).T
            positions[image.start : image.stop] = positions[image.start] + within
            positions[image.stop :] -= image.size - max(image.grid)
        parts.append(positions[length - query_count :])
    return torch.from_numpy(np.concatenate(parts)).to(row.tokens.device, non_blocking=True)


class BidirectionalSegments:
    """These let an image's token attend to that whole image and all before it in the sample.

    A layer's sliding window still limits how far back the token sees.
    """

    def __init__(self, row: PackedRow) -> None:
        placed = list(row.placed_images())
        row_segments = row.segments
        first_keys = [0, *accumulate(row_segments.key_lengths)]
        keys = [
            row_segments.key_index[first_keys[placement.segment] :][: placement.image.stop]
            for placement in placed
        ]
        sizes = [placement.image.size for placement in placed]
        self.queries = torch.cat([seen[-size:] for seen, size in zip(keys, sizes, strict=True)])
        """[image tokens] These are the positions of the image tokens in the row."""
        self.segments = Segments(sizes, [*map(len, keys)], torch.cat(keys), causal=False)
        mark_dynamic(self.queries, 0)
