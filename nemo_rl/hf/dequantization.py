"""This module finds the quantized weights among a model's tensors, and dequantizes slices of them.

In every supported format, a weight is a matrix of 8-bit or 4-bit floats, times one scale for each
block of it, and perhaps one more for the whole matrix. The formats differ in their tensors' names,
which `_LAYOUTS` lists. torch decodes the 8-bit floats, and torchao the 4-bit ones.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl.errors import UserError
from nemo_rl.hf.quantization import Block

_Entry = TypeVar("_Entry")
_FP8 = ("float8_e4m3fn", "float8_e5m2")
_FP4 = ("uint8",)  # Each byte holds two values, the first in its low bits.
_CALIBRATION = (
    ".input_scale",
    ".input_scale_ub",
    ".input_global_scale",
    ".output_scale",
    "activation_scale",
    ".k_scale",
    ".v_scale",
    ".q_scale",
    ".kv_scale",
    ".prob_scale",
)
"""These tensors are for quantizing activations and the KV cache, and no part of a weight."""
_STRAY_ENDINGS = ("_scale_inv", "weight_scale", "weight_scale_2", "_global_scale", "_zero_point")


class Header(NamedTuple):
    """This is what a safetensors file says about one tensor."""

    shape: list[int]
    dtype: str


@dataclass(frozen=True)
class _Layout:
    """A layout gives the endings of the names of one weight's tensors, in one format."""

    dtypes: tuple[str, ...]
    weight: str
    elements: str
    scales: str
    multiplier: str | None = None
    divisor: str | None = None
    is_transposed: bool = False
    """If true, the elements are [experts, columns, blocks, bytes] for [experts, rows, columns]."""


_LAYOUTS = (
    # DeepSeek's block FP8, as transformers reads it. In spite of its name, the scale multiplies.
    _Layout(_FP8, "", "", "_scale_inv"),
    # FP8 and MXFP8, from ModelOpt, compressed-tensors and FBGEMM.
    _Layout(_FP8, ".weight", ".weight", ".weight_scale"),
    # ModelOpt's NVFP4.
    _Layout(_FP4, ".weight", ".weight", ".weight_scale", multiplier=".weight_scale_2"),
    # NVFP4 and MXFP4, from compressed-tensors.
    _Layout(_FP4, ".weight", ".weight_packed", ".weight_scale", divisor=".weight_global_scale"),
    _Layout(_FP4, ".weight", ".weight_packed", ".weight_scale"),
    # gpt-oss's MXFP4.
    _Layout(_FP4, "", "_blocks", "_scales", is_transposed=True),
)


@dataclass(frozen=True)
class QuantizedWeight:
    """This names the stored tensors of one quantized weight, and says how they combine."""

    elements: str
    scales: str
    multiplier: str | None
    divisor: str | None
    stored_shape: tuple[int, ...]
    """[..., rows, columns] This counts values and not bytes, and comes before any transposition."""
    block: Block
    is_transposed: bool

    @property
    def parts(self) -> list[str]:
        return [it for it in (self.elements, self.scales, self.multiplier, self.divisor) if it]

    @property
    def shape(self) -> list[int]:
        """This is the shape of the dequantized weight."""
        return _transposed(self.stored_shape) if self.is_transposed else [*self.stored_shape]

    def dequantize(self, parts: Mapping[str, Tensor], index: Sequence[slice]) -> Tensor:
        """Return the float32 values at `index`, which has one slice for each dimension.

        Of the elements in `parts`, this touches only the slice, widened to whole blocks in a row.
        """
        *leading, rows, columns = _transposed(index) if self.is_transposed else index
        height, width = self.block
        row_numbers = torch.arange(*rows.indices(self.stored_shape[-2]))
        start, stop, _ = columns.indices(self.stored_shape[-1])
        first, last = start // width, math.ceil(stop / width)

        scales = parts[self.scales].reshape(_grid(self.stored_shape, self.block))
        scales = scales[(*leading, slice(None), slice(first, last))]
        scales = _decode_scales(scales[..., row_numbers // height, :])
        if self.multiplier:
            scales = scales * parts[self.multiplier].reshape(())
        if self.divisor:
            scales = scales / parts[self.divisor].reshape(())

        elements = parts[self.elements].reshape(*self.stored_shape[:-1], -1)
        stored_width = width // 2 if elements.dtype == torch.uint8 else width
        values = _decode(
            elements[(*leading, rows, slice(first * stored_width, last * stored_width))]
        )
        if missing := (last - first) * width - values.shape[-1]:  # The last block may be partial.
            values = F.pad(values, (0, missing))
        values.unflatten(-1, (last - first, width)).mul_(scales[..., None])
        values = values[..., start - first * width : stop - first * width]
        return values.mT if self.is_transposed else values


def may_be_quantized(headers: Mapping[str, Header]) -> bool:
    """Return whether any tensor has a dtype or a name that a quantizer writes."""
    return any(
        header.dtype in _FP8 + _FP4 or name.endswith(_CALIBRATION)
        for name, header in headers.items()
    )


def find_quantized(
    headers: Mapping[str, Header], blocks: Collection[Block], model_name: str
) -> tuple[dict[str, QuantizedWeight], list[str]]:
    """Return the quantized weights by name, and the names of the tensors that are not quantized.

    `blocks` are those that the model's config declares. A quantized tensor or a scale that fits no
    format is refused, since the weight would be wrong without it.
    """
    quantized = {}
    for name in headers:
        for layout in _LAYOUTS:
            if weight := _match(layout, name, headers, blocks, model_name):
                quantized[name.removesuffix(layout.elements) + layout.weight] = weight
                break
    used = {part for weight in quantized.values() for part in weight.parts}
    plain = [name for name in headers if name not in used and not name.endswith(_CALIBRATION)]
    for name in plain:
        dtype = headers[name].dtype
        if dtype.startswith(("float8", "uint8", "int8")) or name.endswith(_STRAY_ENDINGS):
            raise UserError(
                f"{model_name} is quantized, and its {dtype} tensor {name} fits no FP8, NVFP4 or "
                "MXFP4 weight; train from its unquantized weights"
            )
    return quantized, plain


def _match(
    layout: _Layout,
    name: str,
    headers: Mapping[str, Header],
    blocks: Collection[Block],
    model_name: str,
) -> QuantizedWeight | None:
    """Describe the weight whose elements are the tensor `name`, if it is stored in `layout`."""
    shape, dtype = headers[name]
    if dtype not in layout.dtypes or not name.endswith(layout.elements) or len(shape) < 2:
        return None
    stem = name.removesuffix(layout.elements)
    scales = stem + layout.scales
    multiplier, divisor = (it and stem + it for it in (layout.multiplier, layout.divisor))
    whole = multiplier or divisor
    if scales not in headers or (whole and whole not in headers):
        return None
    if whole and math.prod(headers[whole].shape) != 1:
        return None
    if layout.is_transposed:
        shape = [*shape[:-2], shape[-2] * shape[-1]]
    if dtype in _FP4:
        # Without a scale for the whole matrix, this must be MXFP4, whose scales are powers of two.
        if not whole and headers[scales].dtype not in ("uint8", "float8_e8m0fnu"):
            return None
        shape = [*shape[:-1], 2 * shape[-1]]
    stored = headers[scales].shape
    for block in (*sorted(blocks), (shape[-2], shape[-1]), (1, shape[-1])):
        if _fits(stored, _grid(shape, block)):
            return QuantizedWeight(
                name, scales, multiplier, divisor, tuple(shape), block, layout.is_transposed
            )
    raise UserError(
        f"{scales} in {model_name} has shape {stored}, which does not fit a weight of shape "
        f"{shape} and the blocks that its config declares, {sorted(blocks)}"
    )


def _grid(shape: Sequence[int], block: Block) -> list[int]:
    """Return the shape of the scales for a weight of `shape`."""
    return [*shape[:-2], math.ceil(shape[-2] / block[0]), math.ceil(shape[-1] / block[1])]


def _fits(stored: list[int], grid: list[int]) -> bool:
    """Return whether scales of shape `stored` form `grid`.

    Writers may drop a dimension of size 1, and ModelOpt adds one after each dimension of blocks.
    """
    if len(stored) == len(grid):
        return stored == grid
    return [size for size in stored if size != 1] == [size for size in grid if size != 1]


def _transposed(entries: Sequence[_Entry]) -> list[_Entry]:
    return [*entries[:-2], entries[-1], entries[-2]]


def _decode(elements: Tensor) -> Tensor:
    """Return the values of FP8 elements [..., n], or of FP4 bytes [..., n / 2], in float32."""
    if elements.dtype != torch.uint8:
        return elements.float()
    return F.embedding(elements.int(), _fp4_pairs()).flatten(-2)


def _decode_scales(scales: Tensor) -> Tensor:
    """Return `scales` in float32. Bytes are the exponents of powers of two."""
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()


@cache
def _fp4_pairs() -> Tensor:
    """[256, 2] These are the two values of each byte. Looking them up is faster than decoding."""
    # torchao takes seconds to import, and most processes that open a model never need it.
    from torchao.prototype.mx_formats.kernels import f4_unpacked_to_f32, unpack_uint4

    every_byte = torch.arange(256, device="cpu").to(torch.uint8)[:, None]
    pairs: Tensor = f4_unpacked_to_f32(unpack_uint4(every_byte))
    return pairs
