"""The GRPO loop."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from nemo_rl.batch.batch import Batch
from nemo_rl.config.grpo_run import GRPORun
from nemo_rl.data.prompts import Prompt
from nemo_rl.errors import RunStopped
from nemo_rl.generation.settings import training_sampling, validation_sampling
from nemo_rl.losses.advantages import group_advantages
from nemo_rl.losses.grpo import GRPOLoss
from nemo_rl.policy.trainer import Update
from nemo_rl.policy.worker_group import Policy
from nemo_rl.rollouts.buffer import RolloutBuffer, StepRollouts
from nemo_rl.rollouts.collector import VALIDATION, Collector, RolloutRequest
from nemo_rl.rollouts.metrics import (
    advantage_metrics,
    count_tokens,
    environment_metrics,
    speed_metrics,
    update_metrics,
    validation_metrics,
)
from nemo_rl.rollouts.mismatch import judge_mismatch
from nemo_rl.rollouts.types import Rollout, report_errors, to_batch
from nemo_rl.run.train_state import TrainState
from nemo_rl.sampling import Sampling
from nemo_rl.tracking.gpus import GpuMonitor
from nemo_rl.tracking.timer import Timer
from nemo_rl.tracking.tracker import Tracker


@dataclass(frozen=True)
class GRPO:
    config: GRPORun
    policy: Policy
    collector: Collector
    validation_prompts: Sequence[Prompt]
    progress: TrainState[Prompt]
    tracker: Tracker
    gpus: GpuMonitor

    def train(self) -> None:
        grpo, progress = self.config.grpo, self.progress
        supply = RolloutBuffer(self.config, self.collector, self.policy, progress)
        if progress.step == 0 and progress.should_validate:
            metrics, records = self._validate(0)
            self.tracker.log(0, metrics, {"val": records})

        for step in progress.steps():
            timer = Timer()
            with timer("total_step_time"):
                groups = supply.take(timer)
                advantages = group_advantages(groups.rewards, grpo).flatten()
                updates = self._learn(groups.rollouts, advantages, timer)

            mismatch, fault = judge_mismatch(updates, groups.probed, grpo.max_gen_kl_error)
            metrics = groups.metrics | advantage_metrics(advantages)
            metrics |= update_metrics(updates) | mismatch
            samples = {"train": groups.records(advantages)}
            if fault:
                self.tracker.log(step, metrics | self._speed(groups, updates, timer), samples)
                raise RunStopped(f"stopped at step {step}, which was not saved: {fault}")
            if progress.should_validate:
                validation, samples["val"] = self._validate(step)
                metrics |= validation
            with progress.saving(self.policy, metrics, timer):
                self.tracker.log(step, metrics | self._speed(groups, updates, timer), samples)

    def _learn(
        self, rollouts: Sequence[Rollout], advantages: torch.Tensor, timer: Timer
    ) -> list[Update]:
        grpo, sampling = self.config.grpo, training_sampling(self.config.policy.generation)
        loss = GRPOLoss(self.config.loss_fn, grpo.seq_logprob_error_threshold)
        with timer("policy_and_reference_logprobs"):
            batch = to_batch(rollouts, advantages)
            if grpo.overlong_filtering:
                batch = replace(batch, excluded=torch.tensor([it.truncated for it in rollouts]))
            batches = self._for_updates(batch, sampling, loss)
        with timer("policy_training"):
            return self.policy.train(batches, sampling, loss)

    def _for_updates(self, batch: Batch, sampling: Sampling, loss: GRPOLoss) -> list[Batch]:
        if self.config.loss_fn.uses_reference:
            unrouted = replace(batch, experts=None)  # The reference chooses its own.
            reference = self.policy.logprobs(
                unrouted, Sampling(sampling.temperature), reference=True
            )
            batch = replace(batch, reference_logprobs=reference.unfiltered)
        batch = replace(batch, inert=loss.inert(batch))
        # The first update's own forward pass gives its old log-probabilities.
        first, *later = batch.split(self.config.policy.train_global_batch_size)
        return [first, *(self._with_old_logprobs(it, sampling) for it in later)]

    def _with_old_logprobs(self, batch: Batch, sampling: Sampling) -> Batch:
        old = self.policy.old_logprobs(batch, sampling)
        return replace(batch, old_logprobs=old.sampled, in_old_nucleus=old.in_nucleus)

    def _validate(self, step: int) -> tuple[dict[str, float], list[dict[str, Any]]]:
        grpo, timer = self.config.grpo, Timer()
        sampling = validation_sampling(self.config.policy.generation)
        prompts, size, rollouts = self.validation_prompts, grpo.val_batch_size, []
        with timer("total"), self.collector.generating(timer):
            for start in range(0, len(prompts), size):
                seed = (grpo.seed, VALIDATION, step, start)
                order = RolloutRequest(prompts[start : start + size], 1, sampling, seed)
                rollouts += self.collector.start(order).wait(timer)
        report_errors(rollouts)
        metrics = validation_metrics(rollouts)
        metrics |= environment_metrics("validation", rollouts, self.config)
        metrics["timing/validation/total_validation_time"] = timer.seconds["total"]
        return metrics, [rollout.record() for rollout in rollouts]

    def _speed(
        self, groups: StepRollouts, updates: Sequence[Update], timer: Timer
    ) -> dict[str, float]:
        trained, generated = count_tokens(groups.rollouts), groups.metrics["train/total_num_tokens"]
        name = self.policy.device_name
        metrics = speed_metrics(trained, updates, timer.seconds, self.config, name, int(generated))
        return metrics | self.gpus.read()
