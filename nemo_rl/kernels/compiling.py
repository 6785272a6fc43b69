"""torch.compile for rows of any length, around operations that must stay outside it."""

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

# One function serves each kind of block, in policy and reference, with gradients and without.
_VARIANTS = 64
# The locals in which transformers 5.17 carries a row's length past an eager part.
_LENGTHS = r"L\['(input|orig)_shape'\]\[1\],L\['sequence_length'\]"
# The backward pass computes elementwise results again, inside kernels that it runs anyway.
_KEEP_LITTLE = {
    "ban_recompute_materialized_backward": False,
    "ban_recompute_used_far_apart": False,
    "ban_recompute_long_fusible_chains": False,
}

# torch 2.11 warns of shortcuts that its compiler did not take, which no user should act on.
warnings.filterwarnings("ignore", r"\s*Online softmax is disabled|TensorFloat32 tensor cores")
logging.getLogger("torch.utils._sympy.interp").setLevel(logging.ERROR)


def compiled(function: Callable[P, R], tokens_at: int = 0) -> Callable[P, R]:
    """Compiled on first use, for any size of its arguments' dimension `tokens_at`."""
    optimized = torch.compile(function, backend=_backend)

    @wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        mark_dynamic((args, kwargs), tokens_at)
        with (
            torch._dynamo.config.patch(recompile_limit=_VARIANTS),
            torch.compiler.config.patch(dynamic_sources=_LENGTHS),  # type: ignore[attr-defined]
        ):
            return optimized(*args, **kwargs)

    return run


def graph_break(function: Callable[P, R], tokens_at: int = 0) -> Callable[P, R]:
    """Run as written, between two compiled parts of its caller.

    This is for collectives, for others' kernels, and for whatever reads a row's lengths.
    """

    @wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        result = function(*args, **kwargs)
        mark_dynamic(result, tokens_at)
        return result

    outside: Callable[P, R] = torch.compiler.disable(run)
    return outside


def mark_inputs_dynamic(module: nn.Module, tokens_at: int) -> None:
    """For a module inside a compiled one, whose inputs a hook such as FSDP's replaces."""
    passing = graph_break(lambda _, args, kwargs: (args, kwargs), tokens_at)
    module.register_forward_pre_hook(passing, with_kwargs=True)


def keep_caches() -> None:
    """Unless the user says where. torch's own choice, under /tmp, seldom outlives a job."""
    if os.environ.get("TORCHINDUCTOR_CACHE_DIR") in (None, default_cache_dir()):
        caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(caches / "nemo_rl" / "inductor")


def mark_dynamic(tensors: object, dim: int) -> None:
    """Or torch would compile for the first length that it sees, and again for the second."""
    for tensor in tree_leaves(tensors):
        if isinstance(tensor, Tensor) and tensor.ndim > dim:
            torch._dynamo.maybe_mark_dynamic(tensor, dim)


def _inductor(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    inductor: Any = torch._dynamo.lookup_backend("inductor")
    # torch 2.11 fails an assertion in this analysis, in some of NemotronV3's backward graphs.
    return inductor(graph, inputs, config_patches={"triton.coalesce_tiling_analysis": False})


_BACKEND = _inductor


def _backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    with torch._functorch.config.patch(_KEEP_LITTLE):
        return torch._dynamo.lookup_backend(_BACKEND)(graph, inputs)
