"""CUDA graphs of a function of tensors, forward and backward.

A graph keeps nothing between replays: its inputs, weights included, are copied in, its outputs are
copied out, and the backward graph runs the forward pass again. So graphs share their memory, and
may run in any order, under FSDP, whose weights move, and under activation checkpointing.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

Function = Callable[..., Sequence[Tensor]]
RouterReplay = Callable[[Sequence[Tensor]], list[Tensor]]

_WARM_UPS = 2  # To compile, tune and allocate workspaces, none of which can be captured.
# Kept for good: one that was collected during another's capture would spoil it, or free the pool.
_captured: list[torch.cuda.CUDAGraph] = []


def bucket(size: int, steps: int = 4) -> int:
    """Rounded up to one of `steps` sizes for each doubling, so that few graphs are needed."""
    step = max(1 << size.bit_length() - 1, steps) // steps if size else 1
    return -(-size // step) * step


class Graphs:
    """Those of one part of a model, captured as each shape first comes."""

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[RouterReplay, RouterReplay | None]] = {}

    def run(self, function: Function, inputs: Sequence[Tensor], constants: Hashable = ()) -> Any:
        """`function(*inputs)`. All else that it reads must be fixed, or be in `constants`."""
        wanted = tuple(it.requires_grad and torch.is_grad_enabled() for it in inputs)
        key = (constants, wanted, *((it.shape, it.dtype) for it in inputs))
        if key not in self._known:
            # Checkpointing would otherwise take what a capture saves for its own.
            with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda it: it):
                self._known[key] = _capture_both(function, inputs, wanted)
        return _Replayed.apply(*self._known[key], *inputs)


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, forward: RouterReplay, backward: RouterReplay, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.replay = backward
        ctx.save_for_backward(*inputs)
        outputs = forward(inputs)
        ctx.floating = [it.is_floating_point() for it in outputs]
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        pulls = [it for it, floating in zip(grads, ctx.floating, strict=True) if floating]
        found = iter(ctx.replay([*ctx.saved_tensors, *pulls]))
        return tuple(next(found) if needed else None for needed in ctx.needs_input_grad)


@torch.no_grad()
def _capture_both(
    function: Function, inputs: Sequence[Tensor], wanted: Sequence[bool]
) -> tuple[RouterReplay, RouterReplay | None]:
    def run(*tensors: Tensor) -> tuple[list[Tensor], Sequence[Tensor]]:
        """With gradients on in both graphs, or compiled code might round, and so route, apart."""
        leaves = [it.detach().requires_grad_(on) for it, on in zip(tensors, wanted, strict=True)]
        with torch.set_grad_enabled(any(wanted)):
            return [it for it in leaves if it.requires_grad], function(*leaves)

    def gradients(*tensors: Tensor) -> Sequence[Tensor]:
        leaves, outputs = run(*tensors[: len(wanted)])
        floating = [it for it in outputs if it.is_floating_point()]
        return torch.autograd.grad(floating, leaves, tensors[len(wanted) :])

    forward = _capture(lambda *tensors: run(*tensors)[1], inputs)
    if not any(wanted):
        return forward, None
    pulls = [it for it in forward(inputs) if it.is_floating_point()]
    return forward, _capture(gradients, [*inputs, *pulls])


def _capture(function: Function, examples: Sequence[Tensor]) -> RouterReplay:
    inputs = _fixed("in", examples)
    torch._foreach_copy_(inputs, list(examples))
    for _ in range(_WARM_UPS):
        outputs = _fixed("out", function(*inputs))
    launch = _record(
        lambda: torch._foreach_copy_(outputs, [*map(Tensor.detach, function(*inputs))])
    )

    def replay(tensors: Sequence[Tensor]) -> list[Tensor]:
        torch._foreach_copy_(inputs, list(tensors))
        launch()
        return [it.clone() for it in outputs]

    return replay


def _fixed(side: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Tensors like `tensors`, at addresses that never change."""
    rounded = (bucket(it.numel(), steps=1) for it in tensors)
    return [
        _buffer(side, place, size, it.dtype, it.device)[: math.prod(it.shape)].view(it.shape)
        for place, (it, size) in enumerate(zip(tensors, rounded, strict=True))
    ]


@cache
def _buffer(side: str, place: int, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(size, dtype=dtype, device=device)


@cache
def _stream_and_pool() -> tuple[torch.cuda.Stream, Any]:
    return torch.cuda.Stream(), torch.cuda.graph_pool_handle()


def _record(work: Callable[[], object]) -> Callable[[], None]:
    graph, (stream, pool) = torch.cuda.CUDAGraph(), _stream_and_pool()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()  # cuBLAS and cuDNN keep a workspace for each stream.
    # In the global mode, NCCL's watchdog thread would break the capture.
    with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
        work()
    _captured.append(graph)
    return graph.replay
