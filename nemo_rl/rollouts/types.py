"""This module defines a rollout, and turns rollouts into the batch that the policy trains on."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from nemo_rl.batch.batch import Batch
from nemo_rl.data.prompts import Prompt
from nemo_rl.environments.types import Message, Score
from nemo_rl.errors import RunStopped
from nemo_rl.generation.engine import Response

log = logging.getLogger(__name__)


class Turn(NamedTuple):
    """A turn is one reply of the policy, with what the environment said before it."""

    observed: np.ndarray
    """These tokens came between the last reply and this one. The first turn has none."""
    reply: Response
    reward: float | None = None
    """In a conversation, this is what the environment gave for this turn."""


@dataclass(frozen=True)
class Rollout:
    """A rollout is one finished conversation: a prompt, the policy's replies and their score."""

    prompt: Prompt
    turns: Sequence[Turn]
    text: str
    """This is the text of the replies and observations, as `ReplyDecoder.decode` gives it.

    It has no special tokens, except for reasoning tags.
    """
    score: Score
    """The score's reward is the sum over the turns, or 0 if the scoring of a turn failed."""
    truncated: bool
    """It is true if a limit on length cut a reply off, or left no room for the next."""
    version: int
    """This is the version of the policy's weights when the rollout began."""
    messages: Sequence[Message] = ()
    """These are the replies, and the observations between them, as chat messages."""

    @property
    def sampled_tokens(self) -> int:
        return sum(len(turn.reply.tokens) for turn in self.turns)

    @property
    def total_tokens(self) -> int:
        observed = sum(len(turn.observed) for turn in self.turns)
        return len(self.prompt.tokens) + observed + self.sampled_tokens


def report_errors(rollouts: Sequence[Rollout]) -> None:
    """Warn if the reward failed on some of `rollouts`, or applies to none of them.

    If it failed on all, stop the run.
    """
    failed = [rollout for rollout in rollouts if rollout.score.error]
    errors = [f"{rollout.score.error} ({rollout.prompt.where})" for rollout in failed]
    if len(errors) == len(rollouts):
        raise RunStopped(f"the reward failed on all {len(errors)} samples; the first: {errors[0]}")
    if errors:
        message = "The reward failed on %d of %d samples, which score 0; the first: %s"
        log.warning(message, len(errors), len(rollouts), errors[0])
    if all(rollout.score.unscored for rollout in rollouts):
        message = "Every reward returned None for all %d samples, so none counts; the first: %s"
        log.warning(message, len(rollouts), rollouts[0].prompt.where)


def to_batch(rollouts: Sequence[Rollout]) -> Batch:
    """Make each rollout one sample, in which only the sampled tokens carry loss.

    The batch has the column `generation_logprobs`, and `routed_experts` if the engine gave them.
    """
    samples, loss_masks = zip(*map(_tokens_and_loss_mask, rollouts), strict=True)
    batch = Batch.from_samples(samples, loss_masks, [rollout.prompt.images for rollout in rollouts])
    replies = [turn.reply for rollout in rollouts for turn in rollout.turns]
    logprobs = torch.from_numpy(np.concatenate([reply.logprobs for reply in replies]))
    batch = batch.with_columns("target", generation_logprobs=logprobs)
    if replies[0].experts is not None:
        batch = batch.with_columns("token", routed_experts=_routed_experts(rollouts))
    return batch


def _tokens_and_loss_mask(rollout: Rollout) -> tuple[torch.Tensor, torch.Tensor]:
    parts, is_sampled = [rollout.prompt.tokens], [False]
    for turn in rollout.turns:
        parts += [turn.observed, turn.reply.tokens]
        is_sampled += [False, True]
    loss_mask = np.repeat(is_sampled, [len(part) for part in parts])
    return torch.from_numpy(np.concatenate(parts)), torch.from_numpy(loss_mask)


def _routed_experts(rollouts: Sequence[Rollout]) -> torch.Tensor:
    """Return the experts that the engine chose for each token: [tokens, routed layers, top_k].

    The engine reports experts for the whole conversation in every turn. Each token keeps those of
    the earliest turn that reported it.
    """
    parts = []
    for rollout in rollouts:
        known = 0
        for turn in rollout.turns:
            assert turn.reply.experts is not None
            parts.append(turn.reply.experts[known:])
            known = len(turn.reply.experts)
        # The last token is never an input, so its entry is only a placeholder.
        parts.append(parts[-1][-1:])
    return torch.from_numpy(np.concatenate(parts))
