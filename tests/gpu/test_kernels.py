"""These tests compare the bfloat16 fast paths with their float32 references."""

from functools import partial

import pytest
import torch

from nemo_rl.batch.packing import pack
from nemo_rl.kernels import logits
from nemo_rl.kernels.attention import Segments, packed_attention
from nemo_rl.kernels.grouped import grouped_linear
from nemo_rl.kernels.logprobs_saved import saved_logprobs
from nemo_rl.sampling import Sampling
from tests import slices
from tests.oracle import assert_near, random_batch, target_logprobs


def assert_fast_equals_reference(function, *shapes, tolerance=1e-2):
    torch.manual_seed(0)
    rounded = [torch.randn(shape, device="cuda").bfloat16() for shape in shapes]
    outcomes = []
    for dtype in (torch.bfloat16, torch.float32):
        inputs = [tensor.to(dtype, copy=True).requires_grad_() for tensor in rounded]
        output = function(*inputs).float()
        grad_output = torch.arange(output.numel(), device="cuda").view(output.shape).sin()
        found = [output.detach(), *torch.autograd.grad(output, inputs, grad_output)]
        outcomes.append(dict(enumerate(tensor.float().cpu() for tensor in found)))
    assert_near(*outcomes, tolerance)


@pytest.mark.parametrize("group_size", [1, 4], ids=["own prompts", "shared prompts"])
@pytest.mark.parametrize("window", [None, 5, 100])
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_varlen_attention(group_size, window, head_dim):
    row = pack(*random_batch(4, group_size, longest=300).samples(), torch.device("cuda"))
    assert_fast_equals_reference(
        lambda *states: packed_attention(*states, row.segments, head_dim**-0.5, window),
        *((len(row.tokens), heads, head_dim) for heads in (8, 2, 2)),
    )


@pytest.mark.parametrize("window", [None, 5, 100, 1024])
@pytest.mark.parametrize("head_dim", [128, 256])
@pytest.mark.parametrize("tokens", [1500, 4000], ids=["more keys than tokens", "fewer"])
def test_bidirectional_attention(window, head_dim, tokens):
    """One sample has three images, and another starts with one. Only images have queries."""
    keys = [torch.arange(*span) for span in ((20, 300), (20, 700), (20, 1200), (1244, 1500))]
    segments = Segments([256, 256, 37, 256], [*map(len, keys)], torch.cat(keys).cuda(), False)
    assert_fast_equals_reference(
        lambda *states: packed_attention(*states, segments, head_dim**-0.5, window),
        (sum(segments.query_lengths), 8, head_dim),
        *[(tokens, 2, head_dim)] * 2,
    )


@pytest.mark.parametrize("sampling", [Sampling(8.0), Sampling(8.0, top_k=50)])
def test_chunked_head(sampling):
    targets = torch.arange(300, device="cuda")
    assert_fast_equals_reference(
        lambda hidden, head: target_logprobs(hidden, head, targets, sampling, 128).sampled,
        (300, 64),
        (1009, 64),
    )


@pytest.mark.parametrize("vocab_size", [1008, 1003])
def test_kept_head(monkeypatch, vocab_size):
    monkeypatch.setitem(logits._LOGITS_PER_CHUNK, "cuda", 128 * 1008)
    targets = torch.arange(300, device="cuda")

    def logprobs(hidden, head):
        if hidden.dtype == torch.bfloat16:
            return saved_logprobs(hidden, head, targets, 8.0, vocab_size)
        return (hidden @ head[:vocab_size].T / 8).log_softmax(1).diagonal()

    assert_fast_equals_reference(logprobs, (300, 64), (1008, 64))


# The head sizes are the real models'. Documents end inside slices, on an edge and inside a halo.
TOKENS = 2048
PACKED = [300, 212, 1, 1021, 514]
ROWS = pytest.mark.parametrize(
    ("lengths", "count"),
    [(PACKED, 1), (PACKED, 4), ([TOKENS], 4)],
    ids=["packed", "packed in slices", "one document in slices"],
)


@ROWS
@pytest.mark.parametrize("library", ["fla", "cudnn"])
def test_delta_rule(lengths, count, library):
    assert_fast_equals_reference(
        partial(slices.in_slices, partial(slices.delta_rule, library=library), lengths, count),
        *[(TOKENS, 16, 128), (TOKENS, 16, 128), (TOKENS, 32, 128), (TOKENS, 32), (TOKENS, 32)],
        tolerance=2e-2,
    )


@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.parametrize("name", ["fla", "cudnn", "mamba2", "convolution"])
def test_a_prefix_tree(name, count):
    """Three replies follow one prompt, two branches leave the first, and one sample is apart."""
    lengths, follows = [700, 300, 2, 500, 346, 200], [-1, 399, 399, 527, -1, 640]

    def in_tree(operation, *inputs):
        return slices.in_slices(operation, lengths, count, *inputs, follows=follows)

    def convolved(inputs, weight, bias):
        return in_tree(slices.convolution(weight, bias), inputs)

    if name == "convolution":
        function, shapes = convolved, [(TOKENS, 6144), (6144, 4), (6144,)]
    elif name == "mamba2":
        function = partial(in_tree, slices.mamba2)
        shapes = [(TOKENS, 8, 128), (TOKENS, 8, 128), (TOKENS, 64, 64), (TOKENS, 64)]
    else:
        function = partial(in_tree, partial(slices.delta_rule, library=name))
        shapes = [*[(TOKENS, 16, 128)] * 2, (TOKENS, 32, 128), (TOKENS, 32), (TOKENS, 32)]
    assert_fast_equals_reference(function, *shapes, tolerance=2e-2)


def test_cudnn_builds_one_graph_for_rows_of_like_lengths():
    from cudnn.linear_attention.ops import gdn

    graphs = []
    for lengths in ([500] * 4 + [112], [301, 1, 1700, 174], [400] * 4 + [640]):
        states = torch.randn(3, sum(lengths), 2, 128, device="cuda").bfloat16()
        gates = torch.randn(2, sum(lengths), 2, device="cuda")
        slices.in_slices(partial(slices.delta_rule, library="cudnn"), lengths, 1, *states, *gates)
        graphs.append(len(gdn.fprop_cache))
    assert graphs[0] > 0 and len(set(graphs)) == 1


@ROWS
def test_mamba2_scan(lengths, count):
    assert_fast_equals_reference(
        partial(slices.in_slices, slices.mamba2, lengths, count),
        *[(TOKENS, 8, 128), (TOKENS, 8, 128), (TOKENS, 64, 64), (TOKENS, 64)],
        tolerance=2e-2,
    )


def test_mamba2_scan_over_several_spans():
    assert_fast_equals_reference(
        partial(slices.in_slices, slices.mamba2, [9000, 7500, 12], 1),
        *[(16_512, 8, 128), (16_512, 8, 128), (16_512, 64, 64), (16_512, 64)],
        tolerance=2e-2,
    )


@ROWS
@pytest.mark.parametrize(
    ("channels", "has_bias"), [(8192, False), (6144, True)], ids=["qwen", "nemotron"]
)
def test_convolution(lengths, count, channels, has_bias):
    def convolved(inputs, weight, bias=None):
        return slices.in_slices(slices.convolution(weight, bias), lengths, count, inputs)

    shapes = [(TOKENS, channels), (channels, 4)]
    if has_bias:
        shapes.append((channels,))
    assert_fast_equals_reference(convolved, *shapes)


def test_grouped_matmul():
    counts = torch.tensor([1, 700, 3, 297], device="cuda")
    assert_fast_equals_reference(
        lambda rows, weights: grouped_linear(rows, weights, counts), (1001, 2688), (4, 1856, 2688)
    )
