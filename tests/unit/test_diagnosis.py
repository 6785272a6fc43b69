"""The doctor's verdict, for made-up logits that a generator sees with noise."""

import pytest
import torch

from nemo_rl.batch.batch import Batch
from nemo_rl.diagnostics.diagnosis import diagnose, kl_error
from nemo_rl.sampling import Sampling

SAMPLES, VOCAB = 32, 128
NOISE = 0.04  # Makes an error of about 0.0005, as bfloat16 does.


def verdict(asked, used, seed, tokens=32, spread=3.5, least=1e-4):
    random = torch.Generator().manual_seed(seed)
    logits = spread * torch.randn(SAMPLES * tokens, VOCAB, generator=random)
    ids, drawn = used.draw(logits + NOISE * torch.randn(logits.shape, generator=random), random)
    places = torch.arange(len(ids)).view(SAMPLES, tokens)
    batch = Batch.of([torch.tensor([0])] * SAMPLES, [*places])
    batch = batch.with_columns("target", generation_logprobs=drawn)

    def logprobs(part, sampling):
        rows = part.tokens[part.loss_mask]
        scores = logits[rows] / sampling.temperature
        kept = scores.masked_fill(scores < sampling.nucleus_threshold(scores), -torch.inf)
        return scores.gather(1, ids[rows, None])[:, 0] - kept.logsumexp(1)

    error = kl_error(logprobs, batch, asked)
    assert least < error < 2e-3, "it could pass for rounding"
    return diagnose(logprobs, batch, asked, error, "bfloat16")


@pytest.mark.parametrize(
    ("asked", "used", "shown"),
    [
        (Sampling(), Sampling(top_p=0.95), "top_p=0.95 top_k=null"),
        (Sampling(top_p=0.95), Sampling(), "top_p=1 top_k=null"),
        (Sampling(), Sampling(top_k=20), "top_p=1 top_k=20"),
    ],
)
def test_a_mild_filter_does_not_pass_for_rounding(asked, used, shown):
    found = verdict(asked, used, seed=0)
    assert found.cause == "sampling settings"
    assert f"nearer to temperature=1 {shown}," in found.evidence


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("asked", [Sampling(), Sampling(0.8, top_p=0.9), Sampling(top_k=20)])
def test_nor_does_rounding_pass_for_a_filter(asked, seed):
    assert verdict(asked, asked, seed).cause == "rounding"


@pytest.mark.parametrize("seed", [41, 67, 73])
def test_nor_does_a_setting_that_fits_a_few_confident_tokens_by_chance(seed):
    """With these seeds, one removes over a quarter of a tiny error."""
    assert verdict(Sampling(), Sampling(), seed, tokens=1, spread=16, least=0).cause == "rounding"


def test_a_filter_is_still_named_in_replies_of_one_token():
    assert verdict(Sampling(), Sampling(top_p=0.95), seed=0, tokens=1).cause == "sampling settings"
