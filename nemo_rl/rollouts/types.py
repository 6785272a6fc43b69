"""A scored sample, and the batch that such samples make."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from nemo_rl.batch.batch import Batch
from nemo_rl.data.prompts import Prompt
from nemo_rl.environments.scorer import Score
from nemo_rl.errors import RunStopped
from nemo_rl.generation.engine import Response
from nemo_rl.redaction import redact

log = logging.getLogger(__name__)


class Turn(NamedTuple):
    observed: np.ndarray
    """The tokens that came between the last reply and this one."""
    reply: Response


@dataclass(frozen=True)
class Rollout:
    prompt: Prompt
    turns: Sequence[Turn]
    text: str
    """Of all that follows the prompt."""
    score: Score
    """Summed over the turns."""
    truncated: bool
    """Whether a limit on length cut a reply off, or left no room for the next."""
    version: int
    """The policy's, when the rollout began."""

    @property
    def sampled_tokens(self) -> int:
        return sum(len(turn.reply.tokens) for turn in self.turns)

    @property
    def total_tokens(self) -> int:
        observed = sum(len(turn.observed) for turn in self.turns)
        return len(self.prompt.tokens) + observed + self.sampled_tokens

    def record(self) -> dict[str, Any]:
        return {
            "prompt": self.prompt.text,
            "response": self.text,
            "answer": self.prompt.answer,
            "environment": self.prompt.env_name,
            "reward": self.score.reward,
            "reward_error": self.score.error and redact(self.score.error),
            "response_tokens": self.sampled_tokens,
            "turns": len(self.turns),
            "truncated": self.truncated,
        }


def report_errors(rollouts: Sequence[Rollout]) -> None:
    errors = [f"{it.score.error} ({it.prompt.where})" for it in rollouts if it.score.error]
    if len(errors) == len(rollouts):
        raise RunStopped(f"the reward failed on all {len(errors)} samples; the first: {errors[0]}")
    if errors:
        message = "The reward failed on %d of %d samples, which score 0; the first: %s"
        log.warning(message, len(errors), len(rollouts), errors[0])


def to_batch(rollouts: Sequence[Rollout], advantages: torch.Tensor | None = None) -> Batch:
    """Only sampled tokens carry loss."""
    turns = [turn for rollout in rollouts for turn in rollout.turns]
    given = [
        turn.observed if number else rollout.prompt.tokens
        for rollout in rollouts
        for number, turn in enumerate(rollout.turns)
    ]
    by_turn = Batch.of([*map(torch.tensor, given)], [torch.tensor(it.reply.tokens) for it in turns])
    images = [rollout.prompt.images for rollout in rollouts]
    return replace(
        by_turn,
        lengths=torch.tensor([it.total_tokens for it in rollouts]),
        target_counts=torch.tensor([it.sampled_tokens for it in rollouts]),
        generation_logprobs=torch.from_numpy(np.concatenate([it.reply.logprobs for it in turns])),
        advantages=advantages,
        experts=_experts(rollouts) if turns[0].reply.experts is not None else None,
        images=images if any(images) else None,
    )


def _experts(rollouts: Sequence[Rollout]) -> torch.Tensor:
    """Each turn reports the whole conversation. An input keeps the first report of it."""
    parts = []
    for rollout in rollouts:
        known = 0
        for turn in rollout.turns:
            assert turn.reply.experts is not None
            parts.append(turn.reply.experts[known:])
            known = len(turn.reply.experts)
        parts.append(parts[-1][-1:])
    return torch.from_numpy(np.concatenate(parts))
