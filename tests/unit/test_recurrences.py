"""These tests compare the chunked recurrences, packed and in slices, with a loop over tokens."""

import os
import random
from itertools import pairwise
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

from nemo_rl.kernels import delta_rule, grouped, mamba2
from nemo_rl.kernels.cudnn_delta_rule import padded_lengths
from nemo_rl.kernels.recurrence import Documents
from tests import slices

TOKENS = 384
ROWS = pytest.mark.parametrize(
    "lengths",
    [[384], [100, 284], [128, 128, 128], [127, 3, 254], [126, 1, 129, 2, 126]],
    ids=["one document", "inside a slice", "on the edges", "inside the halo", "tiny documents"],
)
SLICES = pytest.mark.parametrize("count", [1, 3, 6])


def random_inputs(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def assert_same_with_gradients(ours, plain, inputs):
    grad_output = torch.randn_like(plain)
    results = (
        [tensor, *torch.autograd.grad(tensor, inputs, grad_output)] for tensor in (ours, plain)
    )
    for found, expected in zip(*results, strict=True):
        assert (found - expected).norm() < 1e-5 * expected.norm()


def token_loop(lengths, query, key, value, log_decay, beta=None):
    query, key = (tensor.repeat_interleave(2, dim=1) for tensor in (query, key))
    outputs = []
    for document in torch.arange(TOKENS).split(lengths):
        state = 0 * key[0, :, :, None] * value[0, :, None]
        for t in document.tolist():
            state = state * log_decay[t].exp()[:, None, None]
            update = value[t]
            if beta is not None:
                update = beta[t, :, None] * (update - (key[t, :, :, None] * state).sum(1))
            state = state + key[t, :, :, None] * update[:, None]
            outputs.append((query[t, :, :, None] * state).sum(1))
    return torch.stack(outputs)


SHAPES = [(TOKENS, 2, 8), (TOKENS, 2, 8), (TOKENS, 4, 6), (TOKENS, 4), (TOKENS, 4)]


@ROWS
@SLICES
def test_the_delta_rule(lengths, count):
    query, key, value, decay, beta = inputs = random_inputs(*SHAPES)
    query, key = F.normalize(query, dim=-1) / 8**0.5, F.normalize(key, dim=-1)
    plain = token_loop(lengths, query, key, value, slices.slow_decay(decay), (beta - 2).sigmoid())
    ours = slices.in_slices(slices.delta_rule, lengths, count, *inputs)
    assert_same_with_gradients(ours, plain, inputs)


@ROWS
@SLICES
def test_the_mamba2_scan(lengths, count):
    query, key, value, decay, step = inputs = random_inputs(*SHAPES)
    written = value * step.sigmoid()[..., None]
    plain = token_loop(lengths, query, key, written, slices.slow_decay(decay))
    ours = slices.in_slices(slices.mamba2, lengths, count, *inputs)
    assert_same_with_gradients(ours, plain, inputs)


@ROWS
@SLICES
def test_the_convolution(lengths, count):
    signal, weight, bias = inputs = random_inputs((TOKENS, 5), (5, 4), (5,))
    plain = [
        F.silu(F.conv1d(F.pad(document.T, (3, 0)), weight[:, None], bias, groups=5)).T
        for document in signal.split(lengths)
    ]
    ours = slices.in_slices(slices.convolution(weight, bias), lengths, count, signal)
    assert_same_with_gradients(ours, torch.cat(plain), inputs)


def random_tree(seed):
    """Return a row's segments, what each follows, and each sample's positions in the row."""
    draw = random.Random(seed)
    cuts = {*draw.sample(range(1, TOKENS), draw.randint(1, 9)), *draw.sample(range(126, 131), 2)}
    lengths, follows, paths = [], [], []
    for start, stop in pairwise([0, *sorted(cuts), TOKENS]):
        earlier = draw.choice([[], *paths])
        prefix = earlier[: draw.choice([1, 2, 30, 30, 64, len(earlier)])]
        lengths.append(stop - start)
        follows.append(prefix[-1] if prefix else -1)
        paths.append([*prefix, *range(start, stop)])
    return lengths, follows, paths


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("name", ["delta rule", "mamba2", "convolution"])
def test_a_tree_gives_what_its_samples_give_apart(name, seed):
    """Prefixes end inside a halo, inside other prefixes, and on the edges of slices."""
    weights = random_inputs((5, 4), (5,)) if name == "convolution" else []
    operation, shapes = {
        "delta rule": (slices.delta_rule, SHAPES),
        "mamba2": (slices.mamba2, SHAPES),
        "convolution": (weights and slices.convolution(*weights), [(TOKENS, 5)]),
    }[name]
    inputs, (lengths, follows, paths) = random_inputs(*shapes), random_tree(seed)
    apart = [
        slices.in_slices(operation, [len(path)], 1, *(tensor[path] for tensor in inputs))[-length:]
        for path, length in zip(paths, lengths, strict=True)
    ]
    ours = slices.in_slices(operation, lengths, [1, 3, 6][seed % 3], *inputs, follows=follows)
    assert_same_with_gradients(ours, torch.cat(apart), [*inputs, *weights])


def test_four_mamba2_heads_read_two_groups_as_0_0_1_1():
    key = torch.tensor([[[10.0], [20.0]]])
    gates = torch.zeros(1, 4), torch.ones(1, 4)
    scan = mamba2.Mamba2Scan(torch.ones(1, 2, 1), key, torch.ones(1, 4, 1), *gates)
    assert scan.scan(Documents.of([1], key.device)).flatten().tolist() == [10, 10, 20, 20]


@pytest.mark.parametrize("operation", [slices.delta_rule, slices.mamba2])
def test_a_steep_decay_leaves_outputs_and_gradients_finite(operation, monkeypatch):
    monkeypatch.setattr(slices, "slow_decay", lambda raw: -200 * raw.sigmoid())
    inputs = random_inputs(*SHAPES)
    output = slices.in_slices(operation, [100, 284], 2, *inputs)
    assert all(
        tensor.isfinite().all() for tensor in (output, *torch.autograd.grad(output.sum(), inputs))
    )


def test_the_grouped_matmul_equals_a_matmul_for_each_expert(monkeypatch):
    inputs, counts = random_inputs((12, 8), (3, 16, 8)), torch.tensor([1, 7, 4])
    plain = grouped.grouped_linear(*inputs, counts)
    monkeypatch.setattr(grouped, "has_fast_kernels", lambda *_: True)
    assert_same_with_gradients(grouped.grouped_linear(*inputs, counts), plain, inputs)


@pytest.mark.slow
def test_the_fast_delta_rule_needs_no_cuda_compiler(monkeypatch):
    """The backend is set up as on Hopper, where fla prefers it if nvcc is installed."""
    from fla.backends import TileLangBackend
    from fla.ops import gated_delta_rule

    on_hopper, enabled = TileLangBackend(), []

    def kernel(query, *_, **__):
        enabled.append(on_hopper.is_enabled())
        return query, None

    monkeypatch.setattr(gated_delta_rule, "chunk_gated_delta_rule", kernel)
    with patch.dict(os.environ):
        os.environ.pop("FLA_TILELANG", None)
        assert on_hopper.is_enabled()
        delta_rule._fla((torch.ones(3),), Documents.of([3], torch.device("cpu")), None, False)
    assert enabled == [False]


def test_cudnns_padding_leaves_few_shapes_and_no_empty_document():
    draw, shapes = random.Random(0), set()
    for _ in range(500):
        lengths = [draw.randrange(1, 1000) for _ in range(draw.randrange(16, 32))]
        padded = padded_lengths(lengths)
        assert padded[: len(lengths)] == lengths and min(padded) > 0
        assert sum(padded) < 1.13 * sum(lengths)
        shapes.add((len(padded), sum(padded)))
    assert len(shapes) < 30
