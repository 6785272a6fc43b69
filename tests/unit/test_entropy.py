"""The head's entropy and its gradient are exact, in chunks and over shards of the vocabulary."""

import math

import pytest
import torch

from nemo_rl.kernels.logits import HeadSlice, logits_of
from nemo_rl.kernels.logprobs_chunked import Logprobs, combined_scores, head_scores
from nemo_rl.sampling import Sampling, SamplingWithEntropy
from tests.entropy_oracle import entropy_and_logprobs
from tests.oracle import target_logprobs

VOCAB, SHARD = 37, 16  # The third shard is partly padding, and the fourth wholly.


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, 1.75 * math.log(2)),
        ({"top_k": 2}, math.log(3) - 2 / 3 * math.log(2)),
        ({"top_p": 0.4}, 0),
        ({"temperature": 0.5}, math.log(22) - 72 / 22 * math.log(2)),
    ],
)
def test_the_entropy_is_that_of_the_distribution_that_is_sampled(settings, expected):
    """The probabilities are 4, 2, 1 and 1 eighths. At a temperature of 0.5, those are squared."""
    head, targets = torch.tensor([[4.0], [2], [1], [1]]).log(), torch.tensor([0])
    found = target_logprobs(torch.ones(1, 1), head, targets, SamplingWithEntropy(**settings))
    assert found.entropy.item() == pytest.approx(expected, abs=1e-6)


def in_shards(hidden, head, targets, sampling):
    def join(logits):
        whole = logits_of(hidden, head, sampling.temperature, HeadSlice(0, VOCAB))
        return whole[: len(logits)]

    scores, thresholds = zip(
        *(
            head_scores(hidden, shard, targets, sampling, None, HeadSlice(SHARD * at, VOCAB, join))
            for at, shard in enumerate(head.split(SHARD))
        ),
        strict=True,
    )
    return Logprobs.of(combined_scores(torch.stack(scores)), thresholds[0])


def in_chunks(hidden, head, targets, sampling):
    return target_logprobs(hidden, head[:VOCAB], targets, sampling, chunk_size=4)


@pytest.mark.parametrize("compute", [in_chunks, in_shards])
@pytest.mark.parametrize("settings", [(), (0.7,), (1.3, 0.6), (1, 1, 3), (0.05, 0.9, 20)])
def test_values_and_gradients_equal_autograds(compute, settings):
    random = torch.Generator().manual_seed(0)
    # Logits that are sums of such products have no rounding, and so are the same in every shard.
    hidden, head = (
        (torch.randint(-256, 256, (rows, 8), generator=random) / 256).requires_grad_()
        for rows in (11, 4 * SHARD)
    )
    weights = torch.randn(11, generator=random)
    sampling = SamplingWithEntropy(*settings)
    entropy, logprobs = entropy_and_logprobs(hidden @ head[:VOCAB].T, sampling)
    likeliest, targets = logprobs.max(1)
    found = compute(hidden, head, targets, sampling)
    torch.testing.assert_close(found.entropy, entropy)
    losses = weights @ found.entropy + found.sampled.sum(), weights @ entropy + likeliest.sum()
    gradients = (torch.autograd.grad(loss, [hidden, head]) for loss in losses)
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)

    without = compute(hidden, head, targets, Sampling(*settings))
    assert without.entropy.numel() == 0 and torch.equal(without.sampled, found.sampled)


def test_no_logits_are_kept_for_the_backward_pass():
    hidden, head = torch.ones(50, 2, requires_grad=True), torch.ones(VOCAB, 2)
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda it: sizes.append(it.numel()), id):
        target_logprobs(hidden, head, torch.zeros(50).long(), SamplingWithEntropy())
    assert max(sizes) == hidden.numel()
