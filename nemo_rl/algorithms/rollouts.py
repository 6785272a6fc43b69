"""From prompts to scored rollouts."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from nemo_rl.algorithms.sync import WeightSync
from nemo_rl.cluster.actors import results
from nemo_rl.config.secrets import hide
from nemo_rl.data.batch import Batch
from nemo_rl.data.chat import Chat
from nemo_rl.data.prompts import Prompt
from nemo_rl.environments.group import Environments
from nemo_rl.environments.scorer import Score
from nemo_rl.errors import RunStopped
from nemo_rl.generation.engine import Request, Response
from nemo_rl.generation.generator import Generator
from nemo_rl.kernels.sampling import Sampling
from nemo_rl.tracking.timer import Timer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rollout:
    prompt: Prompt
    response: Response
    text: str
    score: Score

    def record(self) -> dict[str, Any]:
        return {
            "prompt": self.prompt.text,
            "response": self.text,
            "answer": self.prompt.answer,
            "reward": self.score.reward,
            "reward_error": self.score.error and hide(self.score.error),
            "response_tokens": len(self.response.tokens),
            "truncated": self.response.truncated,
        }


def to_batch(rollouts: Sequence[Rollout], advantages: torch.Tensor) -> Batch:
    logprobs = np.concatenate([rollout.response.logprobs for rollout in rollouts])
    return Batch.of(
        [torch.tensor(rollout.prompt.tokens) for rollout in rollouts],
        [torch.tensor(rollout.response.tokens) for rollout in rollouts],
        generation_logprobs=torch.from_numpy(logprobs),
        advantages=advantages,
    )


@dataclass(frozen=True)
class RolloutCollector:
    generator: Generator
    sync: WeightSync
    environments: Environments
    chat: Chat

    def collect(
        self,
        prompts: Sequence[Prompt],
        samples: int,
        sampling: Sampling,
        seed: Sequence[int],
        timer: Timer,
        at_once: int | None = None,
    ) -> list[Rollout]:
        """`samples` rollouts of each prompt, from the policy's present weights, group by group.

        A group is scored as soon as it finishes, while the others still generate.
        """
        requests = [self._request(i, prompt, samples, sampling) for i, prompt in enumerate(prompts)]
        at_once = at_once or len(requests)
        responses, texts, scoring = {}, {}, {}
        with self.sync.generating(timer), timer("generation"):
            for start in range(0, len(requests), at_once):
                for group in self.generator.generate(
                    requests[start : start + at_once], [*seed, start]
                ):
                    i = group.number
                    responses[i] = group.responses
                    texts[i] = self.chat.decode([it.tokens.tolist() for it in group.responses])
                    scoring[i] = self.environments.score(prompts[i], texts[i])
        with timer("reward_calculation"):
            scores = results([scoring[i] for i in range(len(prompts))])
        rollouts = [
            Rollout(prompt, *sample)
            for i, prompt in enumerate(prompts)
            for sample in zip(responses[i], texts[i], scores[i], strict=True)
        ]
        _report_errors(rollouts)
        return rollouts

    def _request(self, number: int, prompt: Prompt, samples: int, sampling: Sampling) -> Request:
        policy = self.generator.spec.policy
        room = policy.max_total_sequence_length - len(prompt.tokens)
        limit = min(room, policy.generation.max_new_tokens or room)
        return Request(number, prompt.tokens, samples, limit, sampling)


def _report_errors(rollouts: Sequence[Rollout]) -> None:
    errors = [f"{it.score.error} ({it.prompt.where})" for it in rollouts if it.score.error]
    if len(errors) == len(rollouts):
        raise RunStopped(f"the reward failed on all {len(errors)} samples; the first: {errors[0]}")
    if errors:
        message = "The reward failed on %d of %d samples, which score 0; the first: %s"
        log.warning(message, len(errors), len(rollouts), errors[0])
