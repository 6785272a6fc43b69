"""This module defines the distribution that tokens are drawn from, for generator and trainer."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Sampling:
    """These settings turn logits into a distribution: temperature, then top-k, then top-p."""

    temperature: float = 1.0
    """A temperature of 0 means greedy decoding, which only a generator accepts."""
    top_p: float = 1.0
    top_k: int | None = None

    @property
    def filters(self) -> bool:
        """This is true if top-k or top-p may rule tokens out."""
        return self.top_p < 1 or self.top_k is not None

    @property
    def is_greedy(self) -> bool:
        """This is true if only the likeliest token can be drawn."""
        return self.temperature == 0 or self.top_k == 1

    def nucleus_threshold(self, logits: Tensor) -> Tensor:
        """Return the lowest logit [tokens, 1] that top-k and then top-p keep.

        `logits` is [tokens, vocab], and is already divided by the temperature.
        """
        ranked = logits.topk(min(self.top_k or logits.shape[-1], logits.shape[-1])).values
        if self.top_p == 1:
            return ranked[:, -1:]
        probs = ranked.softmax(-1)
        beyond = probs.cumsum(-1) - probs >= self.top_p
        return ranked.masked_fill(beyond, torch.inf).amin(-1, keepdim=True)

    def draw(self, logits: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Sample from `logits` [tokens, vocab], and return ids and log-probabilities [tokens].

        The log-probabilities are those of the distribution after temperature, top-k and top-p. At a
        temperature of 0, the likeliest id is taken, and its log-probability is computed as at a
        temperature of 1.
        """
        logits = logits.float() / (self.temperature or 1)
        if self.filters:
            logits = logits.masked_fill(logits < self.nucleus_threshold(logits), -torch.inf)
        logprobs = logits.log_softmax(-1)
        if self.temperature == 0:
            ids = logprobs.argmax(-1, keepdim=True)
        else:
            ids = torch.multinomial(logprobs.exp(), 1, generator=generator)
        return ids[:, 0], logprobs.gather(-1, ids)[:, 0]


class SamplingWithEntropy(Sampling):
    """Given this in place of a `Sampling`, the trainer also computes the distribution's entropy."""
