"""Which groups a step trains on.

Prompts come in draws. A step takes the next draw, or under dynamic sampling as many as fill it.
Asynchronous rollouts only start later draws early, so the stream of rows, which is what a
checkpoint keeps, moves as it does without them.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from nemo_rl.config.grpo_run import GRPORun
from nemo_rl.data.prompts import Prompt
from nemo_rl.errors import RunStopped
from nemo_rl.generation.settings import training_sampling
from nemo_rl.losses.advantages import are_equal
from nemo_rl.policy.worker_group import Policy
from nemo_rl.rollouts.collector import PROBING, TRAINING, Collector, PendingRollouts, RolloutRequest
from nemo_rl.rollouts.metrics import environment_metrics, rollout_metrics
from nemo_rl.rollouts.mismatch import MismatchProbe, Sums
from nemo_rl.rollouts.reward_shaping import scaled, shaped, with_failures_last
from nemo_rl.rollouts.types import Rollout, report_errors
from nemo_rl.run.train_state import TrainState
from nemo_rl.tracking.timer import Timer


@dataclass(frozen=True)
class StepRollouts:
    rollouts: list[Rollout]
    rewards: Tensor
    """[groups, samples] After scaling and shaping."""
    ages: list[int]
    metrics: dict[str, float]
    probed: Sums | None
    """If any rollout is from earlier weights: the mismatch on a few that are not."""

    def records(self, advantages: Tensor) -> list[dict[str, Any]]:
        columns = self.rollouts, self.rewards.flatten().tolist(), advantages.tolist(), self.ages
        return [
            rollout.record() | {"shaped_reward": reward, "advantage": advantage, "age": age}
            for rollout, reward, advantage, age in zip(*columns, strict=True)
        ]


class RolloutBuffer:
    def __init__(
        self, config: GRPORun, collector: Collector, policy: Policy, progress: TrainState[Prompt]
    ) -> None:
        self._config, self._collector = config, collector
        self._policy, self._progress = policy, progress
        self._sampling = training_sampling(config.policy.generation)
        self._started: deque[PendingRollouts] = deque()
        self._priorities = count(1)

    def take(self, timer: Timer) -> StepRollouts:
        grpo, probe, probed = self._config.grpo, None, None
        self._streams = count()
        with self._collector.generating(timer):
            if self._started and self._started[0].version != self._policy.version:
                seed = (grpo.seed, PROBING, self._progress.step)
                probe = MismatchProbe(
                    self._collector, self._started[0].order.prompts, self._sampling, seed
                )
            rollouts, draws = self._next_draw(timer), 1
            while len(usable := self._usable(rollouts)) < grpo.num_prompts_per_step:
                if draws == grpo.dynamic_sampling_max_gen_batches:
                    raise self._starved(len(usable), rollouts)
                rollouts, draws = rollouts + self._next_draw(timer), draws + 1
            if probe:
                with timer("mismatch_probe"):
                    probed = probe.sums(self._policy, grpo.max_gen_kl_error)
        return self._chosen(rollouts, usable[: grpo.num_prompts_per_step], draws, probed)

    def _next_draw(self, timer: Timer) -> list[Rollout]:
        """Each step takes a draw at least, so one that starts n ahead is at most n steps old."""
        progress = self._progress
        prompts = progress.rows.draw()
        if not self._started:
            self._start(prompts)
        ahead = min(self._config.grpo.async_grpo.max_age, progress.last_step - progress.step)
        while len(self._started) <= ahead:
            self._start(progress.rows.peek(len(self._started) - 1))
        rollouts = self._started.popleft().wait(timer)
        report_errors(rollouts)
        return rollouts

    def _start(self, prompts: Sequence[Prompt]) -> None:
        grpo = self._config.grpo
        seed = (grpo.seed, TRAINING, self._progress.step, next(self._streams))
        size, priority = grpo.num_generations_per_prompt, next(self._priorities)
        order = RolloutRequest(prompts, size, self._sampling, seed, priority)
        self._started.append(self._collector.start(order))

    def _by_group(self, values: Sequence[float]) -> Tensor:
        size = self._config.grpo.num_generations_per_prompt
        return torch.tensor(values, dtype=torch.float64).view(-1, size)

    def _unshaped(self, rollouts: Sequence[Rollout]) -> Tensor:
        scores = self._by_group([rollout.score.reward for rollout in rollouts])
        scores = with_failures_last(scores, self._failed(rollouts))
        return scaled(scores, self._config.grpo.reward_scaling)

    def _failed(self, rollouts: Sequence[Rollout]) -> Tensor:
        return self._by_group([rollout.score.error is not None for rollout in rollouts]).bool()

    def _usable(self, rollouts: Sequence[Rollout]) -> list[int]:
        """The numbers of those groups."""
        rewards = self._unshaped(rollouts)
        if not self._config.grpo.use_dynamic_sampling:
            return list(range(len(rewards)))
        return (~are_equal(rewards, rewards)).nonzero()[:, 0].tolist()

    def _chosen(
        self, rollouts: list[Rollout], groups: list[int], draws: int, probed: Sums | None
    ) -> StepRollouts:
        config, size = self._config, self._config.grpo.num_generations_per_prompt
        rewards = shaped(
            self._unshaped(rollouts),
            self._by_group([it.sampled_tokens for it in rollouts]),
            self._by_group([it.truncated for it in rollouts]).bool(),
            config.grpo.reward_shaping,
            self._by_group([self._longest(it) for it in rollouts]),
        )
        rewards = with_failures_last(rewards, self._failed(rollouts))  # Failing may save tokens.
        kept = [it for group in groups for it in rollouts[group * size : (group + 1) * size]]
        ages = [self._policy.version - rollout.version for rollout in kept]
        metrics = rollout_metrics(rollouts, rewards) | environment_metrics(
            "train", rollouts, config
        )
        if config.grpo.use_dynamic_sampling:
            metrics["train/filtered_reward"] = rewards[groups].mean().item()
            metrics["train/dynamic_sampling_num_gen_batches"] = draws
        if config.grpo.async_grpo.enabled:
            metrics["train/avg_trajectory_age"] = fmean(ages)
            metrics["train/max_trajectory_age"] = max(ages)
        return StepRollouts(kept, rewards[groups], ages, metrics, probed)

    def _longest(self, rollout: Rollout) -> int:
        """The length at which shaping's penalty is whole."""
        policy, stated = self._config.policy, self._config.grpo.reward_shaping.max_response_length
        longest_reply = max(len(turn.reply.tokens) for turn in rollout.turns)
        # A conversation may be cut off with room to spare, by an observation that does not fit.
        spare = 0 if rollout.truncated else policy.max_total_sequence_length - rollout.total_tokens
        if policy.generation.max_new_tokens:
            spare = min(spare, policy.generation.max_new_tokens - longest_reply)
        return stated or rollout.sampled_tokens + spare

    def _starved(self, usable: int, rollouts: Sequence[Rollout]) -> RunStopped:
        grpo, reward = self._config.grpo, fmean(it.score.reward for it in rollouts)
        return RunStopped(
            f"at step {self._progress.step}, grpo.dynamic_sampling_max_gen_batches="
            f"{grpo.dynamic_sampling_max_gen_batches} draws gave {usable} of the "
            f"{grpo.num_prompts_per_step} groups with unequal rewards that a step needs. The mean "
            f"reward was {reward:.3g}, so the prompts may be too easy or too hard; change them, or "
            "raise that limit or grpo.batch_multiplier"
        )
