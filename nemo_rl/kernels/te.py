"""Transformer Engine's kernels, as functions of our own weights.

Its modules are built empty and lent each weight, so no name, shard or checkpoint knows of them.
No recipe here keeps state from one call to the next.
"""

import ctypes
import os
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.func import functional_call

from nemo_rl.errors import UserError
from nemo_rl.kernels.attention import Segments
from nemo_rl.kernels.compiling import graph_break
from nemo_rl.kernels.flash import keys_in_place
from nemo_rl.kernels.grouped import aligned_groups

HOW_TO_INSTALL = (
    "in a clone, on every node, run 3rdparty/transformer_engine/install.sh [PYTHON], which builds "
    "the `te` extra"
)
_FP8_MULTIPLE = 32  # Of every dimension of a matmul. It is MXFP8's; the others need 16.
_FUSED_MULTIPLE = 256  # Of an expert's rows.
_OLDEST_CUDNN = (9, 19)  # On Hopper, 9.14 gives wrong gradients for packed heads wider than 128.
_RECIPES = {
    "tensorwise": "Float8CurrentScaling",
    "blockwise": "Float8BlockScaling",
    "mxfp8": "MXFP8BlockScaling",
}


def fp8_recipes(capability: tuple[int, int]) -> tuple[str, ...]:
    """Those that a card of that compute capability has."""
    present = {
        "tensorwise": capability >= (8, 9),
        "blockwise": capability >= (9, 0),
        "mxfp8": (10, 0) <= capability < (12, 0),
    }
    return tuple(recipe for recipe, runs in present.items() if runs)


@cache
def _library() -> Any:
    """Imported only by a worker, which has the recipe's environment."""
    # Where cuDNN has no kernel, attention would silently take memory by the square of the length.
    os.environ.setdefault("NVTE_UNFUSED_ATTN", "0")
    # torch loads the parts of its cuDNN as it needs them. The system's would be mixed with those.
    for part in sorted(Path(torch.__file__).parents[1].glob("nvidia/cudnn/lib/*.so.*")):
        ctypes.CDLL(str(part), ctypes.RTLD_GLOBAL)
    try:
        import transformer_engine.common.recipe
        import transformer_engine.pytorch
    except (ImportError, OSError, RuntimeError) as error:
        cause = f"Transformer Engine cannot be imported: {error}"
        raise UserError(f"{cause}; {HOW_TO_INSTALL}") from error
    return transformer_engine


@graph_break
def linear(rows: Tensor, weight: Tensor, recipe: str | None = None) -> Tensor:
    """[rows, in] by [out, in]."""
    count, width = len(rows), len(weight)
    if recipe:
        rows, weight = _padded(rows, 2), _padded(weight, 2)
    module = _empty("Linear", recipe, rows.dtype, weight.shape[1], len(weight))
    with _precision(recipe):
        output: Tensor = functional_call(module, {"weight": weight}, (rows,), tie_weights=False)
    return output if output.shape == (count, width) else output[:count, :width]


@graph_break
def grouped_linear(
    rows: Tensor, weights: Tensor, counts: Tensor, recipe: str | None = None
) -> Tensor:
    """`weights[e]` [out, in] applies to the next `counts[e]` of `rows` [rows, in]."""
    width, places = weights.shape[1], None
    if recipe:
        rows, counts, places = aligned_groups(_padded(rows, 1), counts, _FP8_MULTIPLE)
        weights = _padded(weights, 2)
    experts, outputs, inputs = weights.shape
    module = _empty("GroupedLinear", recipe, rows.dtype, experts, inputs, outputs)
    with _precision(recipe):
        output: Tensor = functional_call(
            module, _numbered(weights), (rows, counts.tolist()), tie_weights=False
        )
    return output if places is None else output.index_select(0, places)[:, :width]


@graph_break
def grouped_swiglu(
    rows: Tensor, gate_up: Tensor, down: Tensor, counts: Tensor, recipe: str | None, interleave: int
) -> Tensor:
    """Both of the experts' layers, through the op fuser. `gate_up` has all gate rows first."""
    ops = _library().pytorch.ops

    def layer(weights: Tensor) -> Any:
        experts, outputs, inputs = weights.shape
        empty = ops.GroupedLinear(experts, inputs, outputs, bias=False, device="meta")
        return _given(empty, _numbered(weights))

    alternating = gate_up.unflatten(1, (2, -1, interleave)).transpose(1, 2).flatten(1, 3)
    mlp = ops.Sequential(layer(alternating), ops.ScaledSwiGLU(interleave), layer(down))
    rows, counts, places = aligned_groups(rows, counts, _FUSED_MULTIPLE)
    with _precision(recipe):
        output: Tensor = mlp(rows, counts, rows.new_ones(len(rows)), counts)
    return output.index_select(0, places)


def fuses_grouped_swiglu() -> bool:
    return bool(_library().pytorch.ops.fused.GroupedMLP_CuTeGEMMGLU.is_supported())


@graph_break
def rms_norm(rows: Tensor, weight: Tensor, eps: float, zero_centred: bool) -> Tensor:
    """[rows, width] A zero-centred norm multiplies by 1 + `weight`."""
    empty = _library().pytorch.ops.RMSNorm(
        len(weight), eps=eps, zero_centered_gamma=zero_centred, device="meta"
    )
    output: Tensor = _given(empty, {"weight": weight})(rows)
    return output


@graph_break
def attention(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float, window: int | None
) -> Tensor:
    """As `packed_attention`."""
    index = segments.key_index
    if not keys_in_place(key, index, segments.causal):
        # A shared prompt's gradients are summed in float32.
        key, value = (it.float().index_select(0, index).to(it.dtype) for it in (key, value))
    _, heads, head_dim = query.shape
    longest_query, longest_key = segments.longest.tolist()
    if not segments.causal:
        mask, sight = "padding", (-1, -1) if window is None else (window - 1, longest_key)
    else:
        mask = "padding_causal" if len(key) == len(query) else "padding_causal_bottom_right"
        sight = (-1 if window is None else window - 1, 0)
    output: Tensor = _attention(heads, key.shape[1], head_dim, scale)(
        *(it.contiguous() for it in (query, key, value)),
        cu_seqlens_q=segments.cu_seqlens_q,
        cu_seqlens_kv=segments.cu_seqlens_k,
        max_seqlen_q=longest_query,
        max_seqlen_kv=longest_key,
        attn_mask_type=mask,
        window_size=sight,
        bottom_right_diagonal=mask != "padding_causal",
        pad_between_seqs=False,
    )
    return output.view(query.shape)


@cache
def _attention(heads: int, key_heads: int, head_dim: int, scale: float) -> Any:
    if (version := _library().pytorch.get_cudnn_version()) < _OLDEST_CUDNN:
        raise UserError(
            f"policy.backend.attn=te needs cuDNN 9.19, and Transformer Engine has loaded "
            f"{version[0]}.{version[1]}, whose gradients may be wrong; use torch's own cuDNN, and "
            "do not import Transformer Engine before nemo_rl does, or set policy.backend.attn=torch"
        )
    return _library().pytorch.DotProductAttention(
        heads,
        head_dim,
        num_gqa_groups=key_heads,
        qkv_format="thd",
        attention_type="cross",  # With "self", its fallback would take key lengths for queries'.
        attn_mask_type="padding_causal",
        softmax_scale=scale,
    )


@cache
def _empty(kind: str, recipe: str | None, dtype: torch.dtype, *sizes: int) -> Any:
    """One for each `recipe`, since a module keeps the quantisers of the last that it ran in."""
    return getattr(_library().pytorch, kind)(*sizes, bias=False, params_dtype=dtype, device="meta")


def _given(op: Any, weights: dict[str, Tensor]) -> Any:
    """An op of 2.19 reads its weights again in the backward pass, so it serves a single call."""
    op._parameters.update(weights)
    return op


def _numbered(weights: Tensor) -> dict[str, Tensor]:
    return {f"weight{expert}": weight for expert, weight in enumerate(weights.unbind())}


def _precision(recipe: str | None) -> Any:
    return _library().pytorch.autocast(enabled=recipe is not None, recipe=_recipe(recipe))


@cache
def _recipe(name: str | None) -> Any:
    return name and getattr(_library().common.recipe, _RECIPES[name])()


def _padded(tensor: Tensor, dimensions: int) -> Tensor:
    """With zeros in its last `dimensions`."""
    sizes = reversed(tensor.shape[-dimensions:])
    padding = [side for size in sizes for side in (0, -size % _FP8_MULTIPLE)]
    return F.pad(tensor, padding) if any(padding) else tensor
