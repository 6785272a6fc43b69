"""The loop of supervised fine-tuning."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from nemo_rl.batch.batch import Batch
from nemo_rl.config.sft import SFTRun
from nemo_rl.data.sft import Example, to_batch
from nemo_rl.kernels.logprobs_chunked import Logprobs
from nemo_rl.losses.base import Loss
from nemo_rl.policy.worker_group import Policy
from nemo_rl.rollouts.metrics import speed_metrics, supervised_metrics
from nemo_rl.run.train_state import TrainState
from nemo_rl.sampling import Sampling
from nemo_rl.tracking.gpus import GpuMonitor
from nemo_rl.tracking.timer import Timer
from nemo_rl.tracking.tracker import Tracker


def likelihood_loss(logprobs: Logprobs, batch: Batch) -> Loss:
    targets = batch.target_counts.sum()
    sums = {"global_valid_toks": targets, "num_valid_samples": (batch.target_counts > 0).sum()}
    return Loss(-logprobs.unfiltered.sum(), targets, sums)


@dataclass(frozen=True)
class SFT:
    config: SFTRun
    policy: Policy
    validation_examples: Sequence[Example]
    progress: TrainState[Example]
    tracker: Tracker
    gpus: GpuMonitor

    def train(self) -> None:
        policy, progress = self.policy, self.progress
        if progress.step == 0 and progress.should_validate:
            self.tracker.log(0, self._validate(), {})

        for step in progress.steps():
            timer = Timer()
            with timer("total_step_time"):
                batch = to_batch(progress.rows.draw())
                with timer("policy_training"):
                    (update,) = policy.train([batch], Sampling(), likelihood_loss)

            metrics = supervised_metrics(update, len(batch.tokens))
            if progress.should_validate:
                metrics |= self._validate()
            with progress.saving(policy, metrics, timer):
                speed = speed_metrics(
                    len(batch.tokens), [update], timer.seconds, self.config, policy.device_name
                )
                self.tracker.log(step, metrics | speed | self.gpus.read(), {})

    def _validate(self) -> dict[str, float]:
        examples, size = self.validation_examples, self.config.sft.val_global_batch_size
        batches = (to_batch(examples[i : i + size]) for i in range(0, len(examples), size))
        timer = Timer()
        with timer("total"):
            logprobs = torch.cat(
                [self.policy.logprobs(it, Sampling()).unfiltered for it in batches]
            )
        return {
            "validation/val_loss": -logprobs.double().mean().item(),
            "timing/validation/total_validation_time": timer.seconds["total"],
        }
