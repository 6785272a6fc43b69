"""This module finds the parts of LoRA's factors for a slice of a weight, and merges them."""

import torch
from torch import Tensor

from nemo_rl.hf.name_mapping import WeightSlice
from nemo_rl.models.lora import LoraSpec

_EXPERTS_AT_ONCE = 8


def factor_slices(lora: LoraSpec, source: WeightSlice) -> tuple[WeightSlice, ...]:
    """Return the slices of `down` and `up` that update `source`, or () if it has no adapter."""
    if not (factors := lora.factors(source.weight)):
        return ()
    *experts, outputs, inputs = source.shape
    if _is_transposed(lora, source):  # Such an expert's matrix is never stored in parts.
        outputs, inputs = inputs, outputs
    return (
        WeightSlice(factors[0], (*experts, lora.dim, inputs), source.expert),
        WeightSlice(factors[1], (*experts, outputs, lora.dim), source.expert, source.first_row),
    )


def merged(lora: LoraSpec, source: WeightSlice, values: Tensor, down: Tensor, up: Tensor) -> Tensor:
    """Return the `values` of `source` + `scale` x `up` @ `down`, from its `factor_slices`.

    The sum is computed in float32, and rounded once to the dtype of `values`.
    """
    left, right = (down.mT, up.mT) if _is_transposed(lora, source) else (up, down)
    if values.ndim == 2:
        return torch.addmm(values.float(), left, right, alpha=lora.scale).to(values.dtype)
    result = torch.empty_like(values)
    for first in range(0, len(values), _EXPERTS_AT_ONCE):  # This bounds the float32 copies.
        few = slice(first, first + _EXPERTS_AT_ONCE)
        result[few] = torch.baddbmm(values[few].float(), left[few], right[few], alpha=lora.scale)
    return result


def _is_transposed(lora: LoraSpec, source: WeightSlice) -> bool:
    """Return whether `source` is [..., inputs, outputs], by the model's layout or by a file's."""
    return (lora.transposed_experts and source.weight in lora.experts) != source.is_transposed
