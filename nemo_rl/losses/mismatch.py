"""This module measures how far the trainer's log-probabilities are from the generator's."""

import torch
from torch import Tensor

# The sums are in float64, which overflows at e^709. This bound leaves room to add up the terms.
_MAX_LOG_MISMATCH = 600.0


def mismatch_sums(trainer: Tensor, generator: Tensor) -> dict[str, Tensor]:
    """Return the sums behind the mismatch metrics, from two sets of log-probabilities [targets].

    The result also has `compared_tokens`. Dividing a sum by that count gives the metric that has
    the sum's name.

    Tokens that the loss leaves out are counted too. If the generator had the wrong weights, the
    loss might leave out just the tokens that show it, or even every token. Tokens whose `trainer`
    value is not finite are not counted, since the check for a non-finite gradient deals with those.
    """
    compared = trainer.isfinite()
    gap = (trainer - generator).double().clamp(-_MAX_LOG_MISMATCH, _MAX_LOG_MISMATCH)
    per_token = {
        "token_mult_prob_error": gap.abs().exp(),
        "gen_kl_error": gap.expm1() - gap,
        "policy_kl_error": (-gap).expm1() + gap,
    }
    sums = {name: torch.where(compared, values, 0).sum() for name, values in per_token.items()}
    return sums | {"compared_tokens": compared.sum()}
