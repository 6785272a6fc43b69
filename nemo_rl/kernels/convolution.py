"""This module computes the short causal convolution and SiLU of the recurrent layers."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl.kernels.recurrence import Documents
from nemo_rl.kernels.selection import has_fast_kernels


def causal_convolution(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, documents: Documents
) -> Tensor:
    """Convolve each channel over the tokens of each document, and apply SiLU.

        output[t] = silu(bias + sum over i of weight[:, i] * inputs[t - (taps - 1) + i])

    `inputs` and the result are [tokens, channels], `weight` is [channels, taps], and `bias` is
    [channels]. Inputs from before the start of token t's document count as zero.
    """
    if not has_fast_kernels(inputs.device, inputs.dtype):
        return _reference(inputs, weight, bias, documents)
    from nemo_rl.kernels import convolution_triton  # Only Linux has Triton.

    return convolution_triton.convolve(inputs, weight, bias, documents)


def convolve_windows(windows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Convolve tokens whose inputs are given as `windows` [tokens, taps, channels]."""
    output = (windows * weight.T).sum(1)
    return F.silu(output if bias is None else output + bias)


def _reference(inputs: Tensor, weight: Tensor, bias: Tensor | None, documents: Documents) -> Tensor:
    tokens, taps = len(inputs), weight.shape[1]
    positions = torch.arange(tokens, device=inputs.device) - documents.bounds[documents.numbers()]
    padded = F.pad(inputs.float(), (0, 0, taps - 1, 0))
    output = padded.new_zeros(()) if bias is None else bias.float()
    for tap in range(taps):
        in_document = (positions >= taps - 1 - tap)[:, None]
        output = output + torch.where(in_document, padded[tap : tap + tokens], 0) * weight[:, tap]
    return F.silu(output).to(inputs.dtype)
