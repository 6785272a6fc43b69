"""Attention within an image is bidirectional, in the reference and in the flash operation."""

import pytest
import torch

from nemo_rl.kernels import attention
from nemo_rl.kernels.attention import Segments
from tests import flash_on_cpu
from tests.distributed.ranks import run_on_ranks


def _attend_in_three_ways(window):
    """Return outputs and gradients by the definition, the reference and the flash operation.

    This replaces torch's operators for good, so it runs in a process of its own.
    """
    torch.manual_seed(0)
    states = [
        torch.randn(size, heads, 8, requires_grad=True)
        for size, heads in ((7, 4), (20, 2), (20, 2))
    ]
    keys = [torch.arange(2, 8), torch.arange(2, 14)]
    segments = Segments([4, 3], [6, 12], torch.cat(keys), causal=False)
    positions, ends = torch.tensor([[4, 5, 6, 7, 11, 12, 13], [8] * 4 + [14] * 3])[..., None]
    seen = (torch.arange(20) > (positions - (window or 99)).clamp(min=1)) & (
        torch.arange(20) < ends
    )
    heads_first = (state.transpose(0, 1)[None] for state in states)
    attend = torch.nn.functional.scaled_dot_product_attention
    outputs = [attend(*heads_first, seen, scale=0.3, enable_gqa=True)[0].transpose(0, 1)]
    flash_on_cpu.install()
    for fast in (False, True):
        attention.has_fast_kernels = lambda *_, fast=fast: fast
        outputs.append(attention.packed_attention(*states, segments, 0.3, window))
    grad_output = torch.randn(7, 4, 8)
    return [
        (output.detach(), *torch.autograd.grad(output, states, grad_output)) for output in outputs
    ]


@pytest.mark.parametrize("window", [None, 2])
def test_bidirectional_attention_has_a_window_on_its_left_only(window):
    expected, *paths = run_on_ranks(1, _attend_in_three_ways, window)[0]
    torch.testing.assert_close(paths, [expected] * 2)
