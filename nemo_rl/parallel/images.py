"""This module divides the encoding of a packed row's images among its CP and TP ranks."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from nemo_rl.batch.images import Image
from nemo_rl.batch.packing import PackedRow
from nemo_rl.parallel.mesh import Mesh


def encode_images(
    encode: Callable[[Sequence[Image]], Tensor], row: PackedRow, mesh: Mesh
) -> tuple[Tensor, Tensor]:
    """Return the positions [image tokens] and features [image tokens, n] of this rank's images.

    The positions ascend, and count from the start of this rank's CP slice of the row, or under SP
    of its chunk of that slice. One rank encodes each image, and sends its features to the ranks
    whose slices hold its tokens. All ranks make the same calls, with or without images, so that
    their collectives stay in step.
    """
    axis = mesh.cp_tp
    placed = list(row.placed_images())
    length = len(row.tokens) // axis.size
    sizes = np.array([placement.image.size for placement in placed], dtype=np.int64)
    # The ranks take consecutive images, each about an equal number of tokens.
    encoders = (sizes.cumsum() - sizes + sizes // 2) * axis.size // max(sizes.sum(), 1)
    # Each image token has a position in the row, a rank that encodes it, and a rank that needs it.
    positions = np.concatenate(
        [sizes[:0], *(placement.start + np.arange(placement.image.size) for placement in placed)]
    )
    senders = encoders.repeat(sizes)
    receivers = positions // length

    local_images = [
        placement.image
        for placement, rank in zip(placed, encoders, strict=True)
        if rank == axis.rank
    ]
    arrived = axis.all_to_all(
        encode(local_images),
        sent=np.bincount(receivers[senders == axis.rank], minlength=axis.size).tolist(),
        received=np.bincount(senders[receivers == axis.rank], minlength=axis.size).tolist(),
    )
    if mesh.layout.sequence_parallel:
        held = positions[receivers == axis.rank] % length
    else:  # Every TP rank has the whole CP slice, and so needs what each of them received.
        tp = mesh.tp
        in_slice = receivers // tp.size == mesh.cp.rank
        held = positions[in_slice] % (length * tp.size)
        counts = np.bincount(receivers[in_slice] % tp.size, minlength=tp.size).tolist()
        arrived = tp.all_to_all(arrived.repeat(tp.size, 1), [len(arrived)] * tp.size, counts)
    return torch.from_numpy(held).to(arrived.device, non_blocking=True), arrived
