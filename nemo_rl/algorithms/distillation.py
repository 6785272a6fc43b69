"""On-policy distillation moves a student toward a teacher, on the student's own samples."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from nemo_rl.algorithms.grpo import first_rows as first_rows
from nemo_rl.algorithms.grpo import update_sizes
from nemo_rl.cluster.base import Cluster
from nemo_rl.cluster.signals import StopRequest
from nemo_rl.config.distillation_run import DistillationRun
from nemo_rl.data.prompts import Prompt
from nemo_rl.environments.types import TrainerState
from nemo_rl.errors import RunStopped
from nemo_rl.evaluation.validation import validate
from nemo_rl.generation.engine import EngineSpec
from nemo_rl.generation.settings import training_sampling
from nemo_rl.losses.distillation import DistillationLoss, distillation_metrics
from nemo_rl.models.heads import Head
from nemo_rl.models.top_k_heads import CandidateHead
from nemo_rl.policy.runner import Update
from nemo_rl.policy.worker_group import Policy
from nemo_rl.rollouts.collector import TRAINING, Collector
from nemo_rl.rollouts.metrics import count_tokens, environment_metrics, rollout_metrics
from nemo_rl.rollouts.mismatch import judge_mismatch
from nemo_rl.rollouts.records import sample_records
from nemo_rl.rollouts.request import RolloutRequest
from nemo_rl.rollouts.types import Rollout, report_errors, to_batch
from nemo_rl.rollouts.weight_sync import WeightSync
from nemo_rl.run.generation import read_generation_inputs, start_policy_and_rollouts
from nemo_rl.run.launch import launch
from nemo_rl.run.metrics import speed_metrics, summed, update_metrics
from nemo_rl.run.preflight import RunInputs
from nemo_rl.run.profiler import Profiler
from nemo_rl.run.teacher import Teacher, top_k_head
from nemo_rl.run.train_state import TrainState
from nemo_rl.sampling import Sampling
from nemo_rl.tracking.gpus import GpuMonitor
from nemo_rl.tracking.sinks import SampleLog
from nemo_rl.tracking.timer import Timer
from nemo_rl.tracking.tracker import Tracker


@dataclass(frozen=True)
class Distillation:
    """This is distillation's loop, over actors that have already been started."""

    config: DistillationRun
    policy: Policy
    teacher: Teacher
    collector: Collector
    weight_sync: WeightSync
    validation_prompts: Sequence[Prompt]
    state: TrainState[Prompt]
    tracker: Tracker
    gpus: GpuMonitor
    profiler: Profiler

    def train(self) -> None:
        """Run the remaining steps, unless a signal or the time limit stops the run early.

        A step whose mismatch is past `max_gen_kl_error` is logged, and raises `RunStopped`.
        """
        state, limit = self.state, self.config.distillation.max_gen_kl_error
        if state.step == 0 and state.should_validate:
            metrics, validated = self._validate(0)
            self.tracker.log(0, metrics, {"val": validated})

        for step in self.profiler.tracing(state.steps()):
            timer = Timer(self.profiler.phase)
            with timer("total_step_time"):
                self.weight_sync.sync_weights(timer)
                rollouts = self._roll_out(step, timer)
                self.weight_sync.release_gpus(timer)
                updates, trained = self._learn(rollouts, timer)

            # Only the first update has the weights that sampled.
            metrics, fault = judge_mismatch(updates[0].sums, None, limit, self.config.algorithm)
            metrics |= self._metrics(rollouts, updates)
            samples = {"train": trained}
            if fault:
                self.tracker.log(step, metrics | self._speed(rollouts, updates, timer), samples)
                raise RunStopped(f"stopped at step {step}, which was not saved: {fault}")
            if state.should_validate:
                validation, samples["val"] = self._validate(step)
                metrics |= validation
            with state.saving(self.policy, metrics, timer):
                self.tracker.log(step, metrics | self._speed(rollouts, updates, timer), samples)

    def _roll_out(self, step: int, timer: Timer) -> list[Rollout]:
        settings, prompts = self.config.distillation, self.state.rows.draw()
        self.collector.environments.trainer_state = TrainerState(step - 1, self.state.last_step)
        seed = (settings.seed, TRAINING, step)
        request = RolloutRequest(prompts, settings.num_generations_per_prompt, self._sampling, seed)
        rollouts = self.collector.start(request).wait(timer)
        report_errors(rollouts)
        return rollouts

    def _learn(self, rollouts: Sequence[Rollout], timer: Timer) -> tuple[list[Update], SampleLog]:
        """Have the teacher judge `rollouts`, and take the step's updates."""
        with timer("teacher_logprob_inference"):
            batch = self.teacher.with_top_k(to_batch(rollouts))
        with timer("policy_training"):
            batches = batch.split(
                update_sizes(rollouts, self.policy.config.train_global_batch_size)
            )
            finish_training = self.policy.start_training(batches, self._sampling, self._loss_fn)
            group_size = self.config.distillation.num_generations_per_prompt
            samples = SampleLog.of(sample_records(rollouts, group_size, self.collector.token_texts))
            updates = finish_training()
        logprobs = np.concatenate([np.asarray(update.per_target) for update in updates])
        return updates, samples.with_trainer_logprobs(logprobs)

    def _validate(self, step: int) -> tuple[dict[str, float], SampleLog]:
        """Sample replies to the held-out prompts, and measure the loss on them."""
        self.collector.environments.trainer_state = TrainerState(step, self.state.last_step)
        timer = Timer(self.profiler.phase)
        with timer("validation"):
            self.weight_sync.sync_weights(timer)
            metrics, records, rollouts = validate(
                self.collector, self.validation_prompts, self.config, step
            )
            self.weight_sync.release_gpus(timer)
            sums = self._loss_sums([rollout for rollout in rollouts if rollout.turns])
        metrics |= distillation_metrics(sums, "validation")
        metrics["validation/loss"] = sums["loss"] / sums["global_valid_toks"]
        metrics["timing/validation/total_validation_time"] = timer.seconds["validation"]
        return metrics, SampleLog.of(records)

    def _loss_sums(self, rollouts: Sequence[Rollout]) -> dict[str, float]:
        """Add up the loss without training, on as many rollouts at a time as a step has."""
        sums: dict[str, float] = defaultdict(float)
        size, sampling = self.config.distillation.samples_per_step, self._sampling
        for start in range(0, len(rollouts), size):
            batch = self.teacher.with_top_k(to_batch(rollouts[start : start + size]))
            loss = self._loss_fn(self.policy.predict(batch, Sampling(sampling.temperature)), batch)
            for name, value in (loss.sums | {"loss": loss.total}).items():
                sums[name] += value.item()
        return sums

    @property
    def _sampling(self) -> Sampling:
        return training_sampling(self.config.policy.generation)

    @property
    def _loss_fn(self) -> DistillationLoss:
        return DistillationLoss(self.config.loss_fn)

    def _metrics(self, rollouts: Sequence[Rollout], updates: Sequence[Update]) -> dict[str, float]:
        scores = [np.nan if it.score.unscored else it.score.reward for it in rollouts]
        rewards = torch.tensor(scores).view(self.config.distillation.num_prompts_per_step, -1)
        metrics = update_metrics(updates) | distillation_metrics(summed(updates), "train")
        metrics |= rollout_metrics(rollouts, rewards)
        return metrics | environment_metrics("train", rollouts, self.config.data.env_names)

    def _speed(
        self, rollouts: Sequence[Rollout], updates: Sequence[Update], timer: Timer
    ) -> dict[str, float]:
        tokens, device = count_tokens(rollouts), self.policy.device_name
        speed = speed_metrics(self.config, device, timer.seconds, updates, tokens, tokens)
        return speed | self.gpus.read()


def run(config: DistillationRun, started: float) -> None:
    """Check the inputs, start the actors and train.

    `started` is the `time.monotonic` at which the command began.
    """
    with StopRequest().listening() as stop:
        inputs, engine = read_generation_inputs(config)
        launch(inputs, partial(start_actors, engine), started, stop)


def start_actors(
    engine: EngineSpec,
    inputs: RunInputs[DistillationRun, Prompt],
    cluster: Cluster,
    state: TrainState[Prompt],
    tracker: Tracker,
) -> Distillation:
    """Start the actors on `cluster`, load any checkpoint of `state`, and return the loop."""
    config = inputs.config
    gpus = GpuMonitor(cluster, config.logger.monitor_gpus)
    k = config.distillation.topk_logits_k
    heads: dict[str, Head] = {"policy": CandidateHead(), "teacher": top_k_head(inputs, k)}
    policy, collector, sync = start_policy_and_rollouts(engine, inputs, cluster, state, heads)
    teacher, prompts = Teacher.of(policy, inputs), inputs.validation_rows
    profiler = Profiler(policy, config.logger.profile_steps, state, tracker.folder)
    return Distillation(
        config, policy, teacher, collector, sync, prompts, state, tracker, gpus, profiler
    )
