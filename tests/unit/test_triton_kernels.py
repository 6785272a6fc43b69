"""These tests run our Triton kernels in Triton's interpreter, against the plain torch code.

The interpreter has no bfloat16, so they are in float32. It must be chosen before Triton is
imported, which is why the comparisons have a process of their own.
"""

import os
import subprocess
import sys
from functools import partial
from unittest.mock import patch

import pytest
import torch

from nemo_rl.kernels import convolution, logprobs_chunked, logprobs_saved, mamba2
from nemo_rl.kernels.logits import NEVER, HeadSlice
from nemo_rl.sampling import Sampling
from tests import slices

pytest.importorskip("triton")

# Documents end inside a chunk and on its edge. Some are shorter than the convolution.
LENGTHS = [150, 1, 64, 2, 71]
TOKENS = sum(LENGTHS)
LAYOUTS = {"packed": (1, None), "a tree in two slices": (2, [-1, 99, 99, 214, 30])}


def outputs_and_gradients(function, inputs):
    output = function(*inputs)
    grad_output = torch.arange(output.numel()).view(output.shape).sin()
    return output, *torch.autograd.grad(output, inputs, grad_output)


def assert_kernels_equal_reference(module, function, *shapes, switch="has_fast_kernels"):
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    expected = outputs_and_gradients(function, inputs)
    with patch.object(module, switch, lambda *_: True):
        found = outputs_and_gradients(function, inputs)
    assert not torch.equal(found[0], expected[0]), "the kernels round differently, if they ran"
    for number, (ours, plain) in enumerate(zip(found, expected, strict=True)):
        assert (ours - plain).norm() < 1e-5 * plain.norm(), number


def scanned(count, follows, key_dim, fused, decay, step):
    """The query, key and value are columns of one matrix, as a mixer's are."""
    query, key, value = fused.split([2 * key_dim, 2 * key_dim, 4 * 6], dim=1)
    by_head = query.unflatten(1, (2, -1)), key.unflatten(1, (2, -1)), value.unflatten(1, (4, -1))
    return slices.in_slices(slices.mamba2, LENGTHS, count, *by_head, decay, step, follows=follows)


def convolved(count, follows, wider, weight, bias=None):
    operation = slices.convolution(weight, bias)
    return slices.in_slices(operation, LENGTHS, count, wider[:, 3:-2], follows=follows)


def saved(temperature, hidden, head):
    targets = torch.arange(len(hidden)) * 7 % 500
    return logprobs_saved.saved_logprobs(hidden, head, targets, temperature, 500)


def in_shards(hidden, head):
    """The second shard of the vocabulary ends in padding, and the third is nothing else."""
    targets, scores = torch.arange(len(hidden)) * 7 % 500, []
    for number, shard in enumerate(head.chunk(3)):
        part = HeadSlice(number * len(shard), 500)
        scores += logprobs_chunked.head_scores(hidden, shard, targets, Sampling(2.0), 130, part)[:1]
    joined = torch.stack(scores).logsumexp(0)
    return joined[:, :1] - joined[:, 1:]


def compare_all():
    from nemo_rl.kernels import convolution_triton, head_triton

    convolution_triton._LAUNCH |= {"rows": 32, "block": 64}  # The interpreter is slow to loop.
    # A state of 72 rows takes two programs, and so do 70 channels.
    for layout, key_dim, bias in zip(LAYOUTS.values(), (72, 8), ([], [(70,)]), strict=True):
        shapes = (TOKENS, 4 * key_dim + 4 * 6), (TOKENS, 4), (TOKENS, 4)
        assert_kernels_equal_reference(mamba2, partial(scanned, *layout, key_dim), *shapes)
        shapes = (TOKENS, 75), (70, 4), *bias
        assert_kernels_equal_reference(convolution, partial(convolved, *layout), *shapes)

    head_triton._BAND, head_triton._PROGRAMS_IF_RARE = 2, 2
    with_head = partial(assert_kernels_equal_reference, switch="fuses_head")
    # At the lower temperature, most targets' logits are over 88 below the largest.
    for temperature in (8.0, 0.25):
        with_head(logprobs_saved, partial(saved, temperature), (300, 72), (776, 72))
    with_head(logprobs_chunked, in_shards, (140, 8), (3 * 264, 8))
    in_padding = head_triton.Logits(torch.ones(1, 8), torch.ones(8, 8), torch.tensor([6]), 1.0, 5)
    assert in_padding.scores()[0] == NEVER


def test_the_mamba2_scan_the_convolution_and_the_head_equal_their_references():
    command = [sys.executable, "-c", f"import {__name__} as tests; tests.compare_all()"]
    subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)
