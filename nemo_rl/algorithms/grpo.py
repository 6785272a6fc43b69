"""The GRPO loop."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from nemo_rl.algorithms.advantages import group_advantages
from nemo_rl.algorithms.loss import GRPOLoss
from nemo_rl.algorithms.metrics import (
    count_tokens,
    rollout_metrics,
    speed_metrics,
    update_metrics,
    validation_metrics,
)
from nemo_rl.algorithms.progress import Progress
from nemo_rl.algorithms.rollouts import Rollout, RolloutCollector, to_batch
from nemo_rl.config.grpo_run import GRPORun
from nemo_rl.data.batch import Batch
from nemo_rl.data.prompts import Prompt
from nemo_rl.errors import RunStopped
from nemo_rl.generation.settings import training_sampling, validation_sampling
from nemo_rl.kernels.sampling import Sampling
from nemo_rl.policy.group import Policy
from nemo_rl.policy.trainer import Update
from nemo_rl.tracking.gpus import GpuMonitor
from nemo_rl.tracking.timer import Timer
from nemo_rl.tracking.tracker import Tracker

_TRAINING, _VALIDATION = 0, 1  # Separate streams of the seed.


@dataclass(frozen=True)
class GRPO:
    config: GRPORun
    policy: Policy
    collector: RolloutCollector
    validation_prompts: Sequence[Prompt]
    progress: Progress[Prompt]
    tracker: Tracker
    gpus: GpuMonitor | None

    def train(self) -> None:
        grpo, progress = self.config.grpo, self.progress
        sampling = training_sampling(self.config.policy.generation)
        loss = GRPOLoss(self.config.loss_fn, grpo.seq_logprob_error_threshold)
        group_size = grpo.num_generations_per_prompt
        if progress.step == 0 and progress.should_validate:
            metrics, records = self._validate(0)
            self.tracker.log(0, metrics, {"val": records})

        for step in progress.steps():
            timer, seed = Timer(), (grpo.seed, _TRAINING, step)
            with timer("total_step_time"):
                prompts = progress.rows.draw()
                rollouts = self.collector.collect(prompts, group_size, sampling, seed, timer)
                scores = [rollout.score.reward for rollout in rollouts]
                rewards = torch.tensor(scores, dtype=torch.float64).view(-1, group_size)
                advantages = group_advantages(rewards, grpo).flatten()
                with timer("policy_and_reference_logprobs"):
                    batches = self._for_updates(to_batch(rollouts, advantages), sampling)
                with timer("policy_training"):
                    batches = [replace(it, inert=loss.inert(it)) for it in batches]
                    updates = self.policy.train(batches, sampling, loss)

            metrics = rollout_metrics(rollouts, rewards, advantages) | update_metrics(updates)
            samples = {
                "train": [
                    rollout.record() | {"advantage": advantage}
                    for rollout, advantage in zip(rollouts, advantages.tolist(), strict=True)
                ]
            }
            if fault := self._mismatch(metrics, updates):
                self.tracker.log(step, metrics | self._speed(rollouts, updates, timer), samples)
                raise RunStopped(f"stopped at step {step}, which was not saved: {fault}")
            if progress.should_validate:
                validation, samples["val"] = self._validate(step)
                metrics |= validation
            with progress.saving(self.policy, metrics, timer):
                self.tracker.log(step, metrics | self._speed(rollouts, updates, timer), samples)

    def _for_updates(self, batch: Batch, sampling: Sampling) -> list[Batch]:
        if self.config.loss_fn.reference_policy_kl_penalty > 0:
            reference = self.policy.logprobs(batch, Sampling(sampling.temperature), reference=True)
            batch = replace(batch, reference_logprobs=reference.unfiltered)
        # The first update's own forward pass gives its old log-probabilities, and a ratio of
        # exactly 1. Compiled blocks round differently in a pass with no gradients.
        first, *later = batch.split(self.config.policy.train_global_batch_size)
        return [first, *(self._with_old_logprobs(it, sampling) for it in later)]

    def _with_old_logprobs(self, batch: Batch, sampling: Sampling) -> Batch:
        old = self.policy.logprobs(batch, sampling)
        return replace(batch, old_logprobs=old.sampled, in_old_nucleus=old.in_nucleus)

    def _validate(self, step: int) -> tuple[dict[str, float], list[dict[str, Any]]]:
        grpo, timer = self.config.grpo, Timer()
        sampling = validation_sampling(self.config.policy.generation)
        seed = (grpo.seed, _VALIDATION, step)
        with timer("total"):
            rollouts = self.collector.collect(
                self.validation_prompts, 1, sampling, seed, timer, grpo.val_batch_size
            )
        timing = {"timing/validation/total_validation_time": timer.seconds["total"]}
        return validation_metrics(rollouts) | timing, [rollout.record() for rollout in rollouts]

    def _mismatch(self, metrics: Mapping[str, float], updates: Sequence[Update]) -> str | None:
        error, limit = metrics["train/gen_kl_error"], self.config.grpo.max_gen_kl_error
        compared = any(update.sums["compared_tokens"] for update in updates)
        if limit is None or not compared or not (math.isnan(error) or error > limit):
            return None
        return (
            f"train/gen_kl_error is {error:.3g}, past grpo.max_gen_kl_error={limit}. The generator "
            "is not sampling from the policy that is being trained: its weights, precision or "
            "sampling settings differ"
        )

    def _speed(
        self, rollouts: Sequence[Rollout], updates: Sequence[Update], timer: Timer
    ) -> dict[str, float]:
        name = self.policy.device_name
        metrics = speed_metrics(count_tokens(rollouts), updates, timer.seconds, self.config, name)
        return metrics | (self.gpus.read() if self.gpus else {})
