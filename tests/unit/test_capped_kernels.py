"""These tests compare chunked attention and the heads with capped logits with their definitions."""

import pytest
import torch

from nemo_rl.batch.packing import pack
from nemo_rl.kernels import attention_chunked
from nemo_rl.kernels.candidates import candidate_scores, over_all_shards
from nemo_rl.kernels.logits import HeadSlice
from nemo_rl.kernels.logprobs_chunked import Logprobs, head_scores
from nemo_rl.sampling import Sampling
from tests.oracle import random_batch


def assert_same_with_gradients(actual, expected, inputs):
    grad = torch.randn_like(expected)
    both = [(it, *torch.autograd.grad(it, inputs, grad)) for it in (actual, expected)]
    torch.testing.assert_close(*both, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("cap", [None, 1.5])
@pytest.mark.parametrize("window", [None, 1, 3, 9])
def test_chunks_of_queries_see_their_own_keys_and_a_shared_prefix(monkeypatch, window, cap):
    monkeypatch.setattr(attention_chunked, "_MOST_QUERIES", 5)
    torch.manual_seed(0)
    segments = pack(*random_batch(2, 3, longest=20).samples(), torch.device("cpu")).segments
    tokens = sum(segments.query_lengths)
    assert len(segments.key_index) > tokens
    q, k, v = states = [torch.randn(tokens, heads, 8, requires_grad=True) for heads in (4, 2, 2)]
    seen = torch.zeros(tokens, tokens, dtype=torch.bool)
    keys_by_segment = segments.key_index.split(segments.key_lengths)
    for keys, queries in zip(keys_by_segment, segments.query_lengths, strict=True):
        for own in range(len(keys) - queries, len(keys)):
            seen[keys[own], keys[: own + 1][-(window or tokens) :]] = True
    scores = 0.7 * torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(2, 1))
    scores = cap * (scores / cap).tanh() if cap else scores
    weights = scores.masked_fill(~seen, -torch.inf).softmax(-1)
    expected = torch.einsum("hqk,khd->qhd", weights, v.repeat_interleave(2, 1))
    actual = attention_chunked.chunked_attention(*states, segments, 0.7, window, cap)
    assert_same_with_gradients(actual, expected, states)


@pytest.mark.parametrize("kind", ["logprobs", "candidates"])
def test_the_cap_comes_before_the_temperature_and_spares_the_padding(kind):
    torch.manual_seed(0)
    hidden, head = (torch.randn(rows, 8, requires_grad=True) for rows in (7, 16))
    targets, capped = torch.arange(7), HeadSlice(0, 13, cap=2.0)
    logprobs = (2 * (hidden @ head[:13].T / 2).tanh() / 0.7).log_softmax(-1)
    if kind == "logprobs":
        scores = head_scores(hidden, head, targets, Sampling(temperature=0.7), 3, capped)
        actual = Logprobs.of(*scores).sampled
    else:
        scores = candidate_scores(hidden, head, targets[:, None], 0.7, 3, capped)
        actual = over_all_shards(scores[None])[:, 0]
    assert_same_with_gradients(actual, logprobs[targets, targets], (hidden, head))
