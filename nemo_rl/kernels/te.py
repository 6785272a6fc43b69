"""This module calls Transformer Engine's kernels as functions of our own weights.

Transformer Engine's modules are built on the meta device, and are lent the weights for each call.
So those modules are no part of our model, and do not change its weight names, shards or
checkpoints. None of the FP8 recipes here keeps state from one call to the next.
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
from nemo_rl.kernels.attention import Segments, as_wide_as
from nemo_rl.kernels.compiling import graph_break
from nemo_rl.kernels.flash import keys_in_place
from nemo_rl.kernels.grouped import aligned_groups

HOW_TO_INSTALL = (
    "in a clone, on every node, run 3rdparty/transformer_engine/install.sh [PYTHON], which builds "
    "the `te` extra"
)
# Every dimension of an FP8 matmul is padded to a multiple of this. MXFP8 needs 32, the others 16.
_FP8_MULTIPLE = 32
_FUSED_MULTIPLE = 256  # The fused MLP needs each expert's row count to be a multiple of this.
_OLDEST_CUDNN = (9, 19)  # On Hopper, 9.14 gives wrong gradients for packed heads wider than 128.
_RECIPES = {
    "tensorwise": "Float8CurrentScaling",
    "blockwise": "Float8BlockScaling",
    "mxfp8": "MXFP8BlockScaling",
}


def fp8_recipes(capability: tuple[int, int]) -> tuple[str, ...]:
    """Return the FP8 recipes that a GPU of this compute capability supports."""
    present = {
        "tensorwise": capability >= (8, 9),
        "blockwise": capability >= (9, 0),
        "mxfp8": (10, 0) <= capability < (12, 0),
    }
    return tuple(recipe for recipe, runs in present.items() if runs)


def load_bundled_cudnn() -> None:
    """Load all of the cuDNN libraries that come with torch.

    This must precede any import of Transformer Engine 2.20, which loads the system's cuDNN if there
    is one. torch loads its own libraries only as it needs them, so the two versions would be mixed.
    """
    for library in sorted(Path(torch.__file__).parents[1].glob("nvidia/cudnn/lib/*.so.*")):
        ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)


@cache
def _library() -> Any:
    """Import and return Transformer Engine, or raise a UserError that says how to install it.

    Only workers may call this, since only they have the config's `env_vars`.
    """
    # Unfused attention is off. Where cuDNN has no kernel, it would silently take over, and its
    # memory grows with the square of the length.
    os.environ.setdefault("NVTE_UNFUSED_ATTN", "0")
    # It would prefer FlashAttention-4 to cuDNN, and has never been run with the installed one.
    os.environ.setdefault("NVTE_FLASH_ATTN_V4", "0")
    load_bundled_cudnn()
    try:
        import transformer_engine.common.recipe
        import transformer_engine.pytorch
    except (ImportError, OSError, RuntimeError) as error:
        cause = f"Transformer Engine cannot be imported: {error}"
        raise UserError(f"{cause}; {HOW_TO_INSTALL}") from error
    return transformer_engine


@graph_break
def linear(rows: Tensor, weight: Tensor, recipe: str | None = None) -> Tensor:
    """Return rows @ weight.T, for `rows` [rows, in] and `weight` [out, in].

    With a `recipe`, the matmuls are in FP8.
    """
    count, width = len(rows), len(weight)
    if recipe:
        rows, weight = _padded(rows, 2), _padded(weight, 2)
    module = _meta_module("Linear", recipe, rows.dtype, weight.shape[1], len(weight))
    with _autocast(recipe):
        output: Tensor = functional_call(module, {"weight": weight}, (rows,), tie_weights=False)
    return output if output.shape == (count, width) else output[:count, :width]


@graph_break
def grouped_linear(
    rows: Tensor, weights: Tensor, counts: Tensor, recipe: str | None = None
) -> Tensor:
    """Compute `grouped.grouped_linear`, in FP8 if there is a `recipe`.

    `rows` is [rows, in], `weights` is [experts, out, in], and the result is [rows, out].
    """
    width = weights.shape[1]
    indices = None
    if recipe:
        rows, counts, indices = aligned_groups(_padded(rows, 1), counts, _FP8_MULTIPLE)
        weights = _padded(weights, 2)
    weights = weights.contiguous()  # A model may store them transposed.
    experts, outputs, inputs = weights.shape
    module = _meta_module("GroupedLinear", recipe, rows.dtype, experts, inputs, outputs)
    with _autocast(recipe):
        output: Tensor = functional_call(
            module, _weights_by_name(weights), (rows, counts.tolist()), tie_weights=False
        )
    return output if indices is None else output.index_select(0, indices)[:, :width]


class GroupedSwiglu:
    """This computes down(silu(gate(rows)) * up(rows)) once, through Transformer Engine's op fuser.

    `down` is [experts, width, inner]. `gate_up` is [experts, 2 * inner, width], with the gate's
    half first. It is rearranged for the kernel, so that the two halves alternate in blocks of
    `interleave`. With a `recipe`, the matmuls are in FP8. With `splits_backward`, the backward pass
    leaves out the weights, and `weight_gradients` computes their gradients afterwards.
    """

    def __init__(
        self,
        gate_up: Tensor,
        down: Tensor,
        recipe: str | None,
        interleave: int,
        splits_backward: bool = False,
    ) -> None:
        self.weights = gate_up, down
        self._recipe = recipe
        self._interleave = interleave
        interleaved = gate_up.unflatten(1, (2, -1, interleave)).transpose(1, 2).flatten(1, 3)
        self._layers = [_grouped_op(weights, splits_backward) for weights in (interleaved, down)]

    def __call__(self, rows: Tensor, counts: Tensor) -> Tensor:
        """Map `rows` [rows, width], of which each expert in turn has its entry of `counts`."""
        ops = _library().pytorch.ops
        first, second = self._layers
        mlp = ops.Sequential(first, ops.ScaledSwiGLU(self._interleave), second)
        rows, counts, indices = aligned_groups(rows, counts, _FUSED_MULTIPLE)
        with _autocast(self._recipe):
            output: Tensor = mlp(rows, counts, rows.new_ones(len(rows)), counts)
        return output.index_select(0, indices)

    def weight_gradients(self) -> tuple[Tensor, Tensor]:
        """Finish a split backward pass, and return the gradients of `weights`."""
        interleaved, down = map(_delayed_gradient, self._layers)
        gate_up = interleaved.unflatten(1, (-1, 2, self._interleave)).transpose(1, 2).flatten(1, 3)
        return gate_up, down


def fuses_grouped_swiglu() -> bool:
    """Return whether Transformer Engine can run `GroupedSwiglu` fused on this machine."""
    return bool(_library().pytorch.ops.fused.GroupedMLP_CuTeGEMMGLU.is_supported())


@graph_break
def rms_norm(rows: Tensor, weight: Tensor, eps: float, zero_centered: bool) -> Tensor:
    """Return rows / sqrt(mean(rows ** 2) + eps) * weight, for `rows` [rows, width].

    A zero-centered norm multiplies by 1 + `weight` in place of `weight` [width].
    """
    op = _library().pytorch.ops.RMSNorm(
        len(weight), eps=eps, zero_centered_gamma=zero_centered, device="meta"
    )
    output: Tensor = _with_weights(op, {"weight": weight})(rows)
    return output


@graph_break
def attention(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float, window: int | None
) -> Tensor:
    """Compute `packed_attention` with Transformer Engine's kernels.

    This raises a UserError if the cuDNN that is loaded is older than `_OLDEST_CUDNN`.
    """
    index = segments.key_index
    if not keys_in_place(key, index, segments.causal):
        # The gather is in float32, so that a shared prefix's gradients are summed in float32.
        key, value = (
            states.float().index_select(0, index).to(states.dtype) for states in (key, value)
        )
    _, heads, head_dim = query.shape
    max_seqlen_q, max_seqlen_k = segments.max_seqlens.tolist()
    if not segments.causal:
        mask = "padding"
        window_size = (-1, -1) if window is None else (window - 1, max_seqlen_k)
    else:
        mask = "padding_causal" if len(key) == len(query) else "padding_causal_bottom_right"
        window_size = (-1 if window is None else window - 1, 0)
    output: Tensor = _attention(heads, key.shape[1], head_dim, scale)(
        *(states.contiguous() for states in (query, key, as_wide_as(key, value))),
        cu_seqlens_q=segments.cu_seqlens_q,
        cu_seqlens_kv=segments.cu_seqlens_k,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_kv=max_seqlen_k,
        attn_mask_type=mask,
        window_size=window_size,
        bottom_right_diagonal=mask != "padding_causal",
        pad_between_seqs=False,
    )
    output = output.view(query.shape)
    return output if value.shape == key.shape else output[..., : value.shape[-1]]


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
        # With "self", the fallback would assume that keys and queries have the same lengths.
        attention_type="cross",
        attn_mask_type="padding_causal",
        softmax_scale=scale,
    )


@cache
def _meta_module(kind: str, recipe: str | None, dtype: torch.dtype, *sizes: int) -> Any:
    """Return a cached module of the class `kind`, with its weights on the meta device.

    Each `recipe` gets its own module, since a module keeps the quantizers of the last recipe that
    it ran in.
    """
    return getattr(_library().pytorch, kind)(*sizes, bias=False, params_dtype=dtype, device="meta")


def _with_weights(op: Any, weights: dict[str, Tensor]) -> Any:
    """Put `weights` into `op` and return it. The op must then serve only one call.

    In Transformer Engine 2.20, an op reads its weights again in the backward pass, so a second call
    with other weights would spoil the gradients of the first.
    """
    op._parameters.update(weights)
    return op


def _grouped_op(weights: Tensor, delays_gradient: bool) -> Any:
    """Return an op that multiplies by `weights` [experts, out, in], and serves only one call."""
    experts, outputs, inputs = weights.shape
    op = _library().pytorch.ops.GroupedLinear(
        experts, inputs, outputs, bias=False, device="meta", delay_wgrad_compute=delays_gradient
    )
    named = _weights_by_name(weights)
    if delays_gradient:  # The op writes to each weight's `grad`, so the weights must be leaves.
        named = {name: weight.detach().requires_grad_() for name, weight in named.items()}
    return _with_weights(op, named)


def _delayed_gradient(op: Any) -> Tensor:
    """Compute the gradient that the backward pass of `op` left out, and take it from the op."""
    op.backward_dw()
    gradient = torch.stack([weight.grad for weight in op.parameters()])
    op.zero_grad()  # The autograd graph keeps the op until the whole micro-batch is done.
    return gradient


def _weights_by_name(weights: Tensor) -> dict[str, Tensor]:
    return {f"weight{expert}": weight for expert, weight in enumerate(weights.unbind())}


def _autocast(recipe: str | None) -> Any:
    return _library().pytorch.autocast(enabled=recipe is not None, recipe=_recipe(recipe))


@cache
def _recipe(name: str | None) -> Any:
    return name and getattr(_library().common.recipe, _RECIPES[name])()


def _padded(tensor: Tensor, dimensions: int) -> Tensor:
    """Pad the last `dimensions` dimensions with zeros, to multiples of `_FP8_MULTIPLE`."""
    sizes = reversed(tensor.shape[-dimensions:])
    padding = [side for size in sizes for side in (0, -size % _FP8_MULTIPLE)]
    return F.pad(tensor, padding) if any(padding) else tensor
