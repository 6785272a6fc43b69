"""This module runs a function of tensors as two CUDA graphs, one forward and one backward.

A graph keeps nothing between replays. Its inputs, weights included, are copied in, its outputs are
copied out, and the backward graph runs the forward pass again. So the graphs can share their memory
and run in any order. They also work under FSDP, which changes the weights' addresses, and under
activation checkpointing.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor

Function = Callable[..., Sequence[Tensor]]
GraphReplay = Callable[[Sequence[Tensor]], list[Tensor]]

# Warm-up runs compile, tune and allocate workspaces, none of which can be captured.
_WARM_UPS = 2
# Graphs are never freed. If one were garbage-collected during the capture of another, it would
# spoil that capture or free the memory pool.
_captured: list[torch.cuda.CUDAGraph] = []
_IN_A_GRAPH = ContextVar("in_a_graph", default=False)


def is_in_a_graph() -> bool:
    """Return whether the caller runs as part of a function that `Graphs.run` is capturing."""
    return _IN_A_GRAPH.get()


def bucket(size: int, steps: int = 4) -> int:
    """Round `size` up to one of `steps` sizes per doubling, so that few graphs are needed.

    With 4 steps, a size from 65 to 128 becomes 80, 96, 112 or 128. With 1 step, it becomes the next
    power of two. A power of two stays as it is, and so does 0.
    """
    if size == 0:
        return 0
    power_of_two = 1 << (size.bit_length() - 1)
    step = max(power_of_two, steps) // steps
    return math.ceil(size / step) * step


class Graphs:
    """This holds the CUDA graphs of one part of a model, and captures one for each new shape."""

    def __init__(self) -> None:
        self._replays: dict[Hashable, tuple[GraphReplay, GraphReplay | None]] = {}

    def run(self, function: Function, inputs: Sequence[Tensor], constants: Hashable = ()) -> Any:
        """Return the outputs of `function(*inputs)` as a tuple, computed by replaying a graph.

        Gradients flow back to `inputs`. A graph is captured on the first call with each combination
        of `constants` and of the inputs' shapes, dtypes and need for gradients. `function` itself
        is not part of that key, so whatever it reads besides `inputs` must either never change or
        be listed in `constants`.

        Inside another graph's function, `function` simply runs, and so becomes part of that graph.
        """
        if is_in_a_graph():
            return tuple(function(*inputs))
        needs_grad = tuple(tensor.requires_grad and torch.is_grad_enabled() for tensor in inputs)
        key = (constants, needs_grad, *((tensor.shape, tensor.dtype) for tensor in inputs))
        if key not in self._replays:
            # These hooks hide the tensors that a capture saves from activation checkpointing,
            # which would otherwise take them for tensors of the pass that it is recording.
            with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
                self._replays[key] = _capture_both(function, inputs, needs_grad)
        return _Replayed.apply(*self._replays[key], *inputs)


class _Replayed(torch.autograd.Function):
    """This autograd function replays the forward graph, and later the backward graph."""

    @staticmethod
    def forward(
        ctx: Any, forward: GraphReplay, backward: GraphReplay, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.replay = backward
        ctx.save_for_backward(*inputs)
        outputs = forward(inputs)
        ctx.is_floating = [output.is_floating_point() for output in outputs]
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        grad_outputs = [
            grad for grad, floating in zip(grads, ctx.is_floating, strict=True) if floating
        ]
        input_grads = iter(ctx.replay([*ctx.saved_tensors, *grad_outputs]))
        return tuple(next(input_grads) if needed else None for needed in ctx.needs_input_grad)


@torch.no_grad()
def _capture_both(
    function: Function, inputs: Sequence[Tensor], needs_grad: Sequence[bool]
) -> tuple[GraphReplay, GraphReplay | None]:
    """Capture the forward and backward graphs, and return the function that replays each.

    The backward function is None if no input needs a gradient.
    """

    def run(*tensors: Tensor) -> tuple[list[Tensor], Sequence[Tensor]]:
        """Return the inputs that need a gradient, and the function's outputs."""
        leaves = [
            tensor.detach().requires_grad_(needed)
            for tensor, needed in zip(tensors, needs_grad, strict=True)
        ]
        # Grad mode is the same in both captures. Compiled no-grad code may round differently, so
        # the forward pass inside the backward graph could otherwise choose other experts.
        with torch.set_grad_enabled(any(needs_grad)):
            outside = _IN_A_GRAPH.set(True)
            try:
                return [leaf for leaf in leaves if leaf.requires_grad], function(*leaves)
            finally:
                _IN_A_GRAPH.reset(outside)

    def gradients(*tensors: Tensor) -> Sequence[Tensor]:
        leaves, outputs = run(*tensors[: len(needs_grad)])
        floating = [output for output in outputs if output.is_floating_point()]
        # An output may depend on no leaf, as a frozen projection of a frozen embedding does.
        reached = [index for index, output in enumerate(floating) if output.requires_grad]
        grads = tensors[len(needs_grad) :]
        return torch.autograd.grad(
            [floating[index] for index in reached], leaves, [grads[index] for index in reached]
        )

    forward = _capture(lambda *tensors: run(*tensors)[1], inputs)
    if not any(needs_grad):
        return forward, None
    grad_outputs = [output for output in forward(inputs) if output.is_floating_point()]
    return forward, _capture(gradients, [*inputs, *grad_outputs])


def _capture(function: Function, examples: Sequence[Tensor]) -> GraphReplay:
    """Capture `function` for inputs shaped like `examples`, and return its replay."""
    inputs = _static_buffers("in", examples)
    torch._foreach_copy_(inputs, list(examples))
    for _ in range(_WARM_UPS):
        outputs = _static_buffers("out", function(*inputs))
    launch = _record(
        lambda: torch._foreach_copy_(outputs, [*map(Tensor.detach, function(*inputs))])
    )
    # torch copies a list with one kernel only if all of its tensors have the same dtype.
    by_dtype = defaultdict(list)
    for index, tensor in enumerate(inputs):
        by_dtype[tensor.dtype].append(index)

    def replay(tensors: Sequence[Tensor]) -> list[Tensor]:
        for indices in by_dtype.values():
            torch._foreach_copy_([inputs[it] for it in indices], [tensors[it] for it in indices])
        launch()
        return [output.clone() for output in outputs]

    return replay


def _static_buffers(side: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return uninitialized tensors shaped like `tensors`, at addresses that never change.

    They are views of buffers that all graphs share. `side` is "in" or "out", and keeps the buffers
    of inputs apart from those of outputs.
    """
    views = []
    for index, tensor in enumerate(tensors):
        size = bucket(tensor.numel(), steps=1)
        buffer = _buffer(side, index, size, tensor.dtype, tensor.device)
        views.append(buffer[: math.prod(tensor.shape)].view(tensor.shape))
    return views


@cache
def _buffer(side: str, index: int, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return the one buffer that all graphs use for input or output `index` of this size."""
    return torch.empty(size, dtype=dtype, device=device)


@cache
def _stream_and_pool() -> tuple[torch.cuda.Stream, Any]:
    return torch.cuda.Stream(), torch.cuda.graph_pool_handle()


def _record(work: Callable[[], object]) -> Callable[[], None]:
    """Capture `work` in a CUDA graph, and return the function that launches the graph."""
    graph = torch.cuda.CUDAGraph()
    stream, pool = _stream_and_pool()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()  # This warms up the stream: cuBLAS and cuDNN keep a workspace for each one.
    # The error mode is thread-local. In the global mode, NCCL's watchdog would break the capture.
    with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
        work()
    _captured.append(graph)
    return graph.replay
