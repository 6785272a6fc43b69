"""This module runs the Mamba2 scan and its backward pass on the kernels of `mamba2_triton`.

Only the inputs are saved. The backward pass computes the state at each chunk's start again. The
launch settings are fixed, so nothing is tuned, and no length needs a compilation of its own.
"""

from typing import Any

import torch
import triton
from torch import Tensor

from nemo_rl.kernels import mamba2_triton
from nemo_rl.kernels.recurrence import CHUNK, Documents

# A kernel that can work on part of a state gives each program this many of its rows.
_ROWS = 64
_LAUNCH = {
    "pass_states": {"num_warps": 4, "num_stages": 3},
    "outputs": {"num_warps": 4, "num_stages": 1},
    "head_gradients": {"num_warps": 4, "num_stages": 1},
    "group_gradients": {"num_warps": 4, "num_stages": 3},
}


def scan(
    inputs: tuple[Tensor, ...],
    documents: Documents,
    initial_states: Tensor | None,
    with_final_states: bool,
) -> tuple[Tensor, Tensor]:
    """Return the outputs and the final states, as `Recurrence._scan` describes."""
    output, states = _Scan.apply(*inputs, initial_states, documents, with_final_states)
    return output, states


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        log_decay: Tensor,
        step: Tensor,
        initial: Tensor | None,
        documents: Documents,
        with_final: bool,
    ) -> tuple[Tensor, Tensor | None]:
        inputs = (*map(_by_token, (query, key, value)), *_by_chunk(log_decay, step, documents))
        kernels = _Kernels(documents, *inputs)
        states, final = kernels.pass_states(kernels.key, kernels.value, initial, with_final)
        output = value.new_empty(value.shape)
        kernels.on_every_chunk("outputs", states, output)
        ctx.save_for_backward(*inputs, initial)
        ctx.documents = documents
        return output, final

    @staticmethod
    def backward(
        ctx: Any, grad_output: Tensor, grad_final: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        *inputs, initial = ctx.saved_tensors
        kernels = _Kernels(ctx.documents, *inputs)
        grad_output = grad_output.contiguous()
        states, _ = kernels.pass_states(kernels.key, kernels.value, initial, with_final=False)
        grad_states, grad_initial = kernels.pass_states(
            kernels.query, grad_output, grad_final, with_final=initial is not None, backward=True
        )
        query, key, value = (tensor.new_empty(tensor.shape) for tensor in inputs[:3])
        log_decay, step = kernels.sums.new_empty(2, *value.shape[:2])
        known = states, grad_states, grad_output
        kernels.on_every_chunk("head_gradients", *known, value, log_decay, step)
        kernels.on_every_chunk("group_gradients", *known, query, key, in_parts=True)
        return query, key, value, log_decay, step, grad_initial, None, None


class _Kernels:
    """This launches the kernels on one set of inputs."""

    def __init__(self, documents: Documents, *inputs: Tensor) -> None:
        self.query, self.key, self.value, self.sums, self.steps = self._inputs = inputs
        self._documents, self._chunks = documents, documents.chunks
        self._groups, self._key_dim = self.key.shape[1:]
        self._heads, self._value_dim = self.value.shape[1:]

    def pass_states(
        self,
        key: Tensor,
        value: Tensor,
        initial: Tensor | None,
        with_final: bool,
        backward: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Return the state with which each chunk is entered, and each document's last state."""
        count, shape = len(self._documents.lengths), (self._heads, self._key_dim, self._value_dim)
        states = value.new_empty(len(self._chunks.spans), *shape)
        final = self.sums.new_empty(count, *shape) if with_final else None
        parts, sizes = self._sizes(in_parts=True)
        mamba2_triton.pass_states[count, self._heads, parts](
            *(key, value, self.sums, self.steps, self._documents.bounds, self._chunks.first),
            *(initial if initial is None else initial.contiguous(), states, final),
            *(key.stride(0), value.stride(0), *sizes, backward),
            **_LAUNCH["pass_states"],
        )
        return states, final

    def on_every_chunk(self, kernel: str, *tensors: Tensor, in_parts: bool = False) -> None:
        parts, sizes = self._sizes(in_parts)
        strides = (tensor.stride(0) for tensor in self._inputs[:3])
        # Wider values leave no room in shared memory to load the next heads' inputs ahead.
        launch = _LAUNCH[kernel] | ({"num_stages": 1} if self._value_dim > _ROWS else {})
        getattr(mamba2_triton, kernel)[len(self._chunks.spans), self._groups, parts](
            *self._inputs, self._chunks.spans, *tensors, *strides, *sizes, **launch
        )

    def _sizes(self, in_parts: bool) -> tuple[int, tuple[int, ...]]:
        """Return into how many parts a state's rows are cut, and the sizes that a kernel takes."""
        key_block = _ROWS if in_parts else _block(self._key_dim)
        dimensions = self._groups, self._heads, self._key_dim, self._value_dim
        parts = -(-self._key_dim // key_block)
        return parts, (*dimensions, key_block, _block(self._value_dim), CHUNK)


def _by_token(tensor: Tensor) -> Tensor:
    """Return `tensor` with each token's numbers contiguous. There may be gaps between tokens."""
    return tensor if tensor.stride()[1:] == (tensor.shape[2], 1) else tensor.contiguous()


def _by_chunk(log_decay: Tensor, step: Tensor, documents: Documents) -> tuple[Tensor, Tensor]:
    spans, heads = documents.chunks.spans, step.shape[1]
    sums, steps = step.new_empty(2, len(spans), heads, CHUNK)
    mamba2_triton.sum_decays[(len(spans),)](
        log_decay.contiguous(), step.contiguous(), spans, sums, steps, heads, _block(heads), CHUNK
    )
    return sums, steps


def _block(size: int) -> int:
    """Round `size` up to a power of two, and at least to the side of Hopper's smallest tile."""
    return max(_ROWS, int(triton.next_power_of_2(size)))
