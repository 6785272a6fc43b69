"""These tests compare the bfloat16 fast paths with their float32 references."""

import math
from functools import partial

import pytest
import torch

from nemo_rl.batch.packing import pack
from nemo_rl.kernels import flash_hopper, logits
from nemo_rl.kernels.attention import Segments, packed_attention
from nemo_rl.kernels.attention_chunked import chunked_attention
from nemo_rl.kernels.grouped import grouped_linear
from nemo_rl.kernels.logprobs_saved import saved_logprobs
from nemo_rl.kernels.selection import is_hopper
from nemo_rl.models.cuda_graphs import _bucketed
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


@pytest.fixture(params=["torch", "flash attention 4"])
def either_attention(request, monkeypatch):
    if request.param != "torch" and not is_hopper(torch.device("cuda")):
        pytest.skip("needs a Hopper GPU")
    monkeypatch.setattr(flash_hopper, "MIN_KEYS", math.inf if request.param == "torch" else 0)


@pytest.mark.usefixtures("either_attention")
@pytest.mark.parametrize("group_size", [1, 4], ids=["own prompts", "shared prompts"])
@pytest.mark.parametrize("window", [None, 5, 100])
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_varlen_attention(group_size, window, head_dim):
    row = pack(*random_batch(4, group_size, longest=300).samples(), torch.device("cuda"))
    assert_fast_equals_reference(
        lambda *states: packed_attention(*states, row.segments, head_dim**-0.5, window),
        *((len(row.tokens), heads, head_dim) for heads in (8, 2, 2)),
    )


@pytest.mark.usefixtures("either_attention")
@pytest.mark.parametrize("window", [None, 5])
def test_attention_with_sinks(window):
    row = pack(*random_batch(4, 4, longest=300).samples(), torch.device("cuda"))
    assert_fast_equals_reference(
        lambda q, k, v, sinks: packed_attention(q, k, v, row.segments, 0.125, window, 2 + sinks),
        *((len(row.tokens), heads, 64) for heads in (8, 2, 2)),
        (8,),
        tolerance=2e-2,
    )


@pytest.mark.parametrize(("head_dim", "window", "cap"), [(512, None, None), (256, 100, 2.0)])
def test_chunked_attention(head_dim, window, cap):
    row = pack(*random_batch(2, 4, longest=1500).samples(), torch.device("cuda"))
    assert_fast_equals_reference(
        lambda *states: chunked_attention(*states, row.segments, head_dim**-0.5, window, cap),
        *((len(row.tokens), heads, head_dim) for heads in (8, 2, 2)),
    )


def test_attention_with_narrower_values():
    row = pack(*random_batch(4, 4, longest=300).samples(), torch.device("cuda"))
    assert_fast_equals_reference(
        lambda *states: packed_attention(*states, row.segments, 192**-0.5, None),
        *((len(row.tokens), 4, head_dim) for head_dim in (192, 192, 128)),
    )


@pytest.mark.usefixtures("either_attention")
@pytest.mark.parametrize("heads", [(2, 2, 2), (7, 1, 1), (9, 3, 3)], ids=str)
def test_attention_with_other_heads_and_a_graphs_padding(heads):
    row = pack(*random_batch(3, 3, longest=300).samples(), torch.device("cuda"))
    real, padded = len(row.tokens), _bucketed(row.segments)
    assert 0 in padded.query_lengths

    def attend(*states):
        if states[0].dtype == torch.bfloat16:
            return packed_attention(*states, padded, 0.125, None)[:real]
        return packed_attention(*(it[:real] for it in states), row.segments, 0.125, None)

    assert_fast_equals_reference(attend, *((sum(padded.query_lengths), it, 64) for it in heads))


@pytest.mark.usefixtures("either_attention")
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


@pytest.mark.parametrize("rows", [1009, 1008], ids=["unaligned", "fused on Hopper"])
@pytest.mark.parametrize("sampling", [Sampling(8.0), Sampling(8.0, top_k=50)])
def test_chunked_head(sampling, rows):
    targets = torch.arange(300, device="cuda")
    assert_fast_equals_reference(
        lambda hidden, head: target_logprobs(hidden, head, targets, sampling, 128).sampled,
        (300, 64),
        (rows, 64),
    )


@pytest.mark.parametrize("temperature", [8.0, 0.125], ids=["usual", "targets far below"])
@pytest.mark.parametrize(("rows", "vocab_size"), [(1008, 1008), (1008, 1003), (1009, 1003)])
def test_kept_head(monkeypatch, rows, vocab_size, temperature):
    monkeypatch.setitem(logits._LOGITS_PER_CHUNK, "cuda", 128 * 1009)
    targets = torch.arange(300, device="cuda")

    def logprobs(hidden, head):
        if hidden.dtype == torch.bfloat16:
            return saved_logprobs(hidden, head, targets, temperature, vocab_size)
        return (hidden @ head[:vocab_size].T / temperature).log_softmax(1).diagonal()

    assert_fast_equals_reference(logprobs, (300, 64), (rows, 64))


@pytest.mark.parametrize("is_kept", [True, False], ids=["kept", "chunked"])
def test_the_head_at_a_real_size(is_kept):
    """The logits have over 2**31 entries. Every other target is nearly certain."""
    tokens, vocab = 8400, 262_144
    torch.manual_seed(0)
    head = (torch.randn(vocab, 1152, device="cuda") / 34).bfloat16()
    targets = torch.randint(vocab, (tokens,), device="cuda")
    hidden = torch.randn(tokens, 1152, device="cuda").bfloat16()
    hidden[::2] += 20 * head[targets[::2]]
    hidden.requires_grad_()
    if is_kept:
        found = saved_logprobs(hidden, head, targets, 1.0, vocab)
    else:
        found = target_logprobs(hidden, head, targets, Sampling(), None).sampled
    (gradient,) = torch.autograd.grad(found.sum(), hidden)

    checked = torch.arange(0, tokens, 21, device="cuda")
    exact = hidden[checked].double()
    expected = (exact @ head.double().T).log_softmax(1).gather(1, targets[checked, None])[:, 0]
    (exact_gradient,) = torch.autograd.grad(expected.sum(), exact)
    assert (found[checked] - expected).abs().max() < 1e-3
    errors = (gradient[checked] - exact_gradient).norm(dim=1) / exact_gradient.norm(dim=1)
    assert errors[expected < -1e-3].max() < 2e-2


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
        shapes = mamba2_shapes(TOKENS)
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


def mamba2_shapes(tokens, groups=8, heads=64, key_dim=128, value_dim=64):
    return *[(tokens, groups, key_dim)] * 2, (tokens, heads, value_dim), *[(tokens, heads)] * 2


@ROWS
def test_mamba2_scan(lengths, count):
    scan = partial(slices.in_slices, slices.mamba2, lengths, count)
    assert_fast_equals_reference(scan, *mamba2_shapes(TOKENS))


def test_mamba2_scan_of_long_documents():
    scan = partial(slices.in_slices, slices.mamba2, [9000, 7500, 12], 1)
    assert_fast_equals_reference(scan, *mamba2_shapes(16_512))


@pytest.mark.parametrize("sizes", [(2, 4, 16, 8), (8, 128, 128, 80), (1, 3, 256, 64)], ids=str)
def test_mamba2_scan_with_other_heads(sizes):
    scan = partial(slices.in_slices, slices.mamba2, PACKED, 1)
    assert_fast_equals_reference(scan, *mamba2_shapes(TOKENS, *sizes))


@pytest.mark.parametrize("steepness", [1, 30])
def test_mamba2_scan_with_a_steep_decay(monkeypatch, steepness):
    """The decay's gradient is then a small difference of large sums, if it is taken that way."""
    monkeypatch.setattr(slices, "slow_decay", lambda raw: -steepness * raw.float().sigmoid())
    scan = partial(slices.in_slices, slices.mamba2, PACKED, 1)
    assert_fast_equals_reference(scan, *mamba2_shapes(TOKENS))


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
