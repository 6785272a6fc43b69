"""The bfloat16 fast paths against their float32 references."""

import pytest
import torch

from nemo_rl.kernels.attention import packed_attention
from nemo_rl.kernels.logprobs import target_logprobs
from nemo_rl.kernels.sampling import Sampling
from nemo_rl.parallel.packing import pack
from tests.oracle import assert_near, random_batch


def assert_fast_equals_reference(function, *shapes):
    torch.manual_seed(0)
    rounded = [torch.randn(shape, device="cuda").bfloat16() for shape in shapes]
    outcomes = []
    for dtype in (torch.bfloat16, torch.float32):
        inputs = [it.to(dtype, copy=True).requires_grad_() for it in rounded]
        output = function(*inputs).float()
        pull = torch.arange(output.numel(), device="cuda").view(output.shape).sin()
        found = [output.detach(), *torch.autograd.grad(output, inputs, pull)]
        outcomes.append(dict(enumerate(it.float().cpu() for it in found)))
    assert_near(*outcomes, 1e-2)


@pytest.mark.parametrize("group_size", [1, 4], ids=["own prompts", "shared prompts"])
@pytest.mark.parametrize("window", [None, 5, 100])
@pytest.mark.parametrize("head_dim", [64, 128])
def test_varlen_attention(group_size, window, head_dim):
    row = pack(*random_batch(4, group_size, longest=300).samples(), torch.device("cuda"))
    assert_fast_equals_reference(
        lambda *states: packed_attention(*states, row.segments, head_dim**-0.5, window),
        *((len(row.tokens), heads, head_dim) for heads in (8, 2, 2)),
    )


@pytest.mark.parametrize("sampling", [Sampling(8.0), Sampling(8.0, top_k=50)])
def test_chunked_head(sampling):
    targets = torch.arange(300, device="cuda")
    assert_fast_equals_reference(
        lambda hidden, head: target_logprobs(hidden, head, targets, sampling, 128).sampled,
        (300, 64),
        (1009, 64),
    )
