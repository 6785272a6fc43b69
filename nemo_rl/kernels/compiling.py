"""This module sets up torch.compile so that one compilation serves many lengths of packed row."""

import logging
import os
import warnings
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, nn
from torch._inductor.runtime.cache_dir_utils import default_cache_dir
from torch.utils._pytree import tree_leaves

P = ParamSpec("P")
R = TypeVar("R")

# One function is compiled many times: for each kind of block, in the policy and in the reference
# model, with gradients and without.
_RECOMPILE_LIMIT = 64
# transformers 5.27 carries the sequence length across a graph break in these local variables.
_DYNAMIC_SOURCES = r"L\['(input|orig)_shape'\]\[1\],L\['sequence_length'\]"
# These options let the backward pass recompute elementwise results and not save them. That is
# cheap, because it happens inside kernels that the backward pass runs anyway.
_RECOMPUTE_MORE = {
    "ban_recompute_materialized_backward": False,
    "ban_recompute_used_far_apart": False,
    "ban_recompute_long_fusible_chains": False,
}
_INDUCTOR_OPTIONS = {
    # In torch 2.11 this fails an assertion on some of NemotronV3's backward graphs. torch 2.14
    # still has it on by default, and has not been tried with it.
    "triton.coalesce_tiling_analysis": False,
    # By default, a sum over 8 or more of a token's experts becomes a slow reduction kernel.
    "unroll_reductions_threshold": 11,
}

# torch 2.14 warns of optimizations that its compiler skipped. No user should act on these.
warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")
logging.getLogger("torch.utils._sympy.interp").setLevel(logging.ERROR)


def compiled(function: Callable[P, R], tokens_at: int = 0) -> Callable[P, R]:
    """Wrap `function` in torch.compile, on any device.

    Dimension `tokens_at` of each tensor argument is marked dynamic, so that a new size of it
    usually needs no new compilation. torch still compiles separately for sizes 0 and 1.
    """
    optimized = torch.compile(function, backend=_backend)

    @wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        mark_dynamic((args, kwargs), tokens_at)
        with torch.compiler.config.patch(  # type: ignore[attr-defined]
            recompile_limit=_RECOMPILE_LIMIT, dynamic_sources=_DYNAMIC_SOURCES
        ):
            return optimized(*args, **kwargs)

    return run


def graph_break(function: Callable[P, R], tokens_at: int = 0) -> Callable[P, R]:
    """Make `function` run eagerly, between two compiled parts of its caller.

    Use this for collectives, for other libraries' kernels, and for code that reads the lengths of a
    packed row's samples. Dimension `tokens_at` of the result is marked dynamic for the compiled
    part that follows.
    """

    @wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        result = function(*args, **kwargs)
        mark_dynamic(result, tokens_at)
        return result

    eager: Callable[P, R] = torch.compiler.disable(run)
    return eager


def mark_inputs_dynamic(module: nn.Module, tokens_at: int) -> None:
    """Mark dimension `tokens_at` of the inputs as dynamic whenever `module` is called.

    A module inside a compiled one needs this if a hook, such as FSDP's, replaces its inputs,
    because the new tensors lack the mark.
    """
    hook = graph_break(lambda _, args, kwargs: (args, kwargs), tokens_at)
    module.register_forward_pre_hook(hook, with_kwargs=True)


def keep_caches() -> None:
    """Point Inductor's cache at nemo_rl/inductor in `XDG_CACHE_HOME`, or else in ~/.cache.

    torch's default is under /tmp, which seldom outlives a job. This does nothing if
    `TORCHINDUCTOR_CACHE_DIR` already names any place but that default.
    """
    if os.environ.get("TORCHINDUCTOR_CACHE_DIR") in (None, default_cache_dir()):
        caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(caches / "nemo_rl" / "inductor")


def mark_dynamic(tensors: object, dim: int) -> None:
    """Mark dimension `dim` as dynamic in every tensor of the nested structure `tensors`.

    Tensors that have no such dimension are skipped. Without the mark, torch would compile for the
    first length that it sees, and again for the second.
    """
    for tensor in tree_leaves(tensors):
        if isinstance(tensor, Tensor) and tensor.ndim > dim:
            torch._dynamo.maybe_mark_dynamic(tensor, dim)


def _inductor(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    inductor: Any = torch._dynamo.lookup_backend("inductor")
    return inductor(graph, inputs, config_patches=_INDUCTOR_OPTIONS)


_BACKEND = _inductor  # Tests put a quicker backend here.


def _backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    with torch._functorch.config.patch(_RECOMPUTE_MORE):
        return torch._dynamo.lookup_backend(_BACKEND)(graph, inputs)
