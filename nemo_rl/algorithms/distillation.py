"""On-policy distillation moves a student toward a teacher, on the student's own samples."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from nemo_rl.algorithms.grpo import first_rows as first_rows
from nemo_rl.algorithms.grpo import update_sizes
from nemo_rl.algorithms.session import Session, StepReport
from nemo_rl.cluster.base import Cluster
from nemo_rl.cluster.signals import StopRequest
from nemo_rl.config.distillation_run import DistillationRun
from nemo_rl.data.prompts import Prompt
from nemo_rl.generation.engine import EngineSpec
from nemo_rl.generation.settings import training_sampling
from nemo_rl.losses.distillation import DistillationLoss, distillation_metrics
from nemo_rl.models.heads import Head
from nemo_rl.models.top_k_heads import CandidateHead
from nemo_rl.policy.runner import Update
from nemo_rl.rollouts.collector import TRAINING
from nemo_rl.rollouts.metrics import count_tokens, environment_metrics, rollout_metrics
from nemo_rl.rollouts.mismatch import judge_mismatch
from nemo_rl.rollouts.records import sample_records
from nemo_rl.rollouts.request import RolloutRequest
from nemo_rl.rollouts.types import Rollout, report_errors, to_batch
from nemo_rl.run.generation import read_generation_inputs
from nemo_rl.run.launch import launch
from nemo_rl.run.metrics import summed, update_metrics
from nemo_rl.run.preflight import RunInputs
from nemo_rl.run.teacher import Teacher, top_k_head
from nemo_rl.run.train_state import TrainState
from nemo_rl.sampling import Sampling
from nemo_rl.tracking.sinks import SampleLog
from nemo_rl.tracking.timer import Timer
from nemo_rl.tracking.tracker import Tracker


@dataclass(frozen=True)
class Distillation:
    """This is distillation's loop, over a session that has been started."""

    config: DistillationRun
    teacher: Teacher
    session: Session

    def train(self) -> None:
        """Run the remaining steps, unless a signal, the time limit or a fault stops the run."""
        session = self.session
        for step in session.steps(self._measure):
            session.sync_weights()
            rollouts = self._sample(step, session.timer)
            session.release_gpus()
            updates, samples = self._learn(rollouts, session.timer)
            session.finish_step(self._report(rollouts, updates, samples), self._measure)

    def _sample(self, step: int, timer: Timer) -> list[Rollout]:
        settings, prompts = self.config.distillation, self.session.state.rows.draw()
        seed = (settings.seed, TRAINING, step)
        request = RolloutRequest(prompts, settings.num_generations_per_prompt, self._sampling, seed)
        rollouts = self.session.collector.start(request).wait(timer)
        report_errors(rollouts)
        return rollouts

    def _learn(self, rollouts: Sequence[Rollout], timer: Timer) -> tuple[list[Update], SampleLog]:
        """Have the teacher judge `rollouts`, and take the step's updates."""
        policy, token_texts = self.session.policy, self.session.collector.token_texts
        with timer("teacher_logprob_inference"):
            batch = self.teacher.with_top_k(to_batch(rollouts))
        with timer("policy_training"):
            batches = batch.split(update_sizes(rollouts, policy.config.train_global_batch_size))
            finish_training = policy.start_training(batches, self._sampling, self._loss_fn)
            group_size = self.config.distillation.num_generations_per_prompt
            samples = SampleLog.of(sample_records(rollouts, group_size, token_texts))
            updates = finish_training()
        logprobs = np.concatenate([np.asarray(update.per_target) for update in updates])
        return updates, samples.with_trainer_logprobs(logprobs)

    def _measure(self, rollouts: Sequence[Rollout]) -> dict[str, float]:
        """Measure the loss on the replies to the held-out prompts."""
        sums = self._loss_sums([rollout for rollout in rollouts if rollout.turns])
        loss = sums["loss"] / sums["global_valid_toks"]
        return distillation_metrics(sums, "validation") | {"validation/loss": loss}

    def _loss_sums(self, rollouts: Sequence[Rollout]) -> dict[str, float]:
        """Add up the loss without training, on as many rollouts at a time as a step has."""
        sums: dict[str, float] = defaultdict(float)
        size, sampling = self.config.distillation.samples_per_step, self._sampling
        for start in range(0, len(rollouts), size):
            batch = self.teacher.with_top_k(to_batch(rollouts[start : start + size]))
            loss = self._loss_fn(
                self.session.policy.predict(batch, Sampling(sampling.temperature)), batch
            )
            for name, value in (loss.sums | {"loss": loss.total}).items():
                sums[name] += value.item()
        return sums

    @property
    def _sampling(self) -> Sampling:
        return training_sampling(self.config.policy.generation)

    @property
    def _loss_fn(self) -> DistillationLoss:
        return DistillationLoss(self.config.loss_fn)

    def _report(
        self, rollouts: Sequence[Rollout], updates: Sequence[Update], samples: SampleLog
    ) -> StepReport:
        """Describe a step for the log. A mismatch past `max_gen_kl_error` is a fault."""
        limit = self.config.distillation.max_gen_kl_error
        # Only the first update has the weights that sampled.
        metrics, fault = judge_mismatch(updates[0].sums, None, limit, self.config.algorithm)
        scores = [np.nan if it.score.unscored else it.score.reward for it in rollouts]
        rewards = torch.tensor(scores).view(self.config.distillation.num_prompts_per_step, -1)
        metrics |= update_metrics(updates) | distillation_metrics(summed(updates), "train")
        metrics |= rollout_metrics(rollouts, rewards)
        metrics |= environment_metrics("train", rollouts, self.config.data.env_names)
        tokens = count_tokens(rollouts)
        return StepReport(metrics, {"train": samples}, updates, tokens, tokens, fault)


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
    k = inputs.config.distillation.topk_logits_k
    heads: dict[str, Head] = {"policy": CandidateHead(), "teacher": top_k_head(inputs, k)}
    session = Session.start(engine, inputs, cluster, state, tracker, heads)
    return Distillation(inputs.config, Teacher.of(session.policy, inputs), session)
