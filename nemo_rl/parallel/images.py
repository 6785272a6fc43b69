"""The images of a row, divided among the ranks that work on it."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from nemo_rl.batch.packing import Image, PackedRow
from nemo_rl.parallel.mesh import Mesh


def with_images(
    embedded: Tensor, encode: Callable[[Sequence[Image]], Tensor], row: PackedRow, mesh: Mesh
) -> Tensor:
    """`embedded` [tokens, width], as it is held between modules, with its image tokens replaced.

    Each image is encoded by one rank, which sends its tokens to the slices that they lie in.
    All ranks make the same calls, with or without images, so their collectives stay in step.
    """
    axis, placed = mesh.cp_tp, list(row.placed_images())
    length = len(row.tokens) // axis.size
    sizes = np.array([it.image.size for it in placed], dtype=np.int64)
    encoders = (sizes.cumsum() - sizes + sizes // 2) * axis.size // max(sizes.sum(), 1)
    # For each image token of the row, in order.
    places = np.concatenate([sizes[:0], *(it.start + np.arange(it.image.size) for it in placed)])
    sources, slices = encoders.repeat(sizes), places // length

    mine = [it.image for it, rank in zip(placed, encoders, strict=True) if rank == axis.rank]
    arrived = axis.all_to_all(
        encode(mine).to(embedded.dtype),
        sent=np.bincount(slices[sources == axis.rank], minlength=axis.size).tolist(),
        received=np.bincount(sources[slices == axis.rank], minlength=axis.size).tolist(),
    )
    here = torch.from_numpy(places[slices == axis.rank] % length)
    here = here.to(embedded.device, non_blocking=True)
    if mesh.layout.sequence_parallel:
        return embedded.index_copy(0, here, arrived)
    return mesh.tp.all_gather(mesh.tp.local_chunk(embedded).index_copy(0, here, arrived))
