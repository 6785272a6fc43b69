"""GRPO samples a group of replies to each prompt, and moves the policy toward the better ones."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nemo_rl.algorithms.session import Session, StepReport
from nemo_rl.batch.batch import Batch
from nemo_rl.cluster.base import Cluster
from nemo_rl.cluster.signals import StopRequest
from nemo_rl.config.grpo_run import GRPORun
from nemo_rl.config.policy_gradient_run import PolicyGradientRun
from nemo_rl.data.chat.tokenizer import ChatTokenizer
from nemo_rl.data.prompts import Prompt, PromptLimits, load_prompts
from nemo_rl.generation.engine import EngineSpec
from nemo_rl.losses.advantages import advantage_metrics
from nemo_rl.losses.grpo import GRPOLoss, grpo_loss_metrics
from nemo_rl.policy.runner import Update
from nemo_rl.policy.worker_group import Policy
from nemo_rl.rollouts.buffer import RolloutBuffer, ScoredGroups, StepRollouts
from nemo_rl.rollouts.collector import PROBING
from nemo_rl.rollouts.metrics import count_tokens
from nemo_rl.rollouts.mismatch import MismatchProbe, Sums, judge_mismatch
from nemo_rl.rollouts.openings import first_contexts
from nemo_rl.rollouts.overlap import trains_while_generating
from nemo_rl.rollouts.records import training_records
from nemo_rl.rollouts.types import Rollout
from nemo_rl.run.generation import read_generation_inputs
from nemo_rl.run.launch import launch
from nemo_rl.run.metrics import summed, update_metrics
from nemo_rl.run.objective import GRPOObjective, Objective
from nemo_rl.run.preflight import RunInputs, TokenizedRow
from nemo_rl.run.train_state import TrainState
from nemo_rl.sampling import Sampling
from nemo_rl.tracking.sinks import SampleLog
from nemo_rl.tracking.timer import Timer
from nemo_rl.tracking.tracker import Tracker


class Outcome(NamedTuple):
    """This is what one step generated and learned."""

    groups: StepRollouts
    advantages: Tensor
    """[groups, samples] This is each rollout's advantage, or the mean over its targets."""
    updates: list[Update]
    samples: SampleLog
    probed: Sums | None = None
    """This is the mismatch that a `MismatchProbe` measured, if one ran."""


@dataclass(frozen=True)
class GRPO:
    """This is the GRPO loop, over a session that has been started. PPO extends it."""

    config: PolicyGradientRun
    objective: Objective
    session: Session
    buffer: RolloutBuffer
    advances_schedule: bool = True
    """If this is false, `learn` may be called often in a step, and the caller ends the step."""

    @property
    def policy(self) -> Policy:
        return self.session.policy

    def train(self) -> None:
        """Run the remaining steps, unless a signal, the time limit or a fault stops the run."""
        session = self.session
        allocation = session.collector.generator.spec.allocation
        overlaps = trains_while_generating(self.config, allocation, self.objective.reads_rewards)
        take_step = self._train_while_generating if overlaps else self._generate_then_train
        for step in session.steps(self.measure):
            session.sync_weights()
            outcome = take_step(step, session.timer)
            session.finish_step(self.report(outcome), self.measure)

    def _generate_then_train(self, step: int, timer: Timer) -> Outcome:
        """Wait for all the step's groups, and then take its updates."""
        groups, probed = self.sample(step, timer)
        self.session.release_gpus()
        with timer("policy_and_reference_logprobs"):
            batch, advantages = self.objective.batch(self.policy, groups)
        return self.learn(groups, batch, advantages, timer)._replace(probed=probed)

    def learn(
        self, groups: StepRollouts, batch: Batch, advantages: Tensor, timer: Timer
    ) -> Outcome:
        """Take a step's updates on `batch`, which the objective has made of `groups`."""
        sampling, loss_fn = self.objective.sampling, self.objective.loss_fn
        sizes = update_sizes(groups.rollouts, self.config.policy.train_global_batch_size)
        epochs = self.config.epochs_per_step
        with timer("policy_and_reference_logprobs"):
            batches = batches_for_updates(self.policy, batch, sizes, sampling, loss_fn, epochs)
        with timer("policy_training"):
            finish_training = self.policy.start_training(
                batches, sampling, loss_fn, self.advances_schedule
            )
            # This is done now, so that no GPU waits for it.
            samples = self.sample_log(groups, advantages)
            updates = finish_training()
        old_logprobs = np.concatenate([np.asarray(it.per_target) for it in updates[: len(sizes)]])
        return Outcome(groups, advantages, updates, samples.with_trainer_logprobs(old_logprobs))

    def _train_while_generating(self, step: int, timer: Timer) -> Outcome:
        """Add up the gradients of the step's groups as they finish, and then take its update."""
        sizes = self.config.rollouts
        advantages = torch.zeros(sizes.num_prompts_per_step, sizes.num_generations_per_prompt)
        logs = []
        for wave in self.buffer.waves(step, self.policy.tokens_to_fill, timer):
            advantages[list(wave.numbers)], samples = self._accumulate(wave, timer)
            logs.append(samples)
        groups = self.buffer.take(step, timer)
        self.session.release_gpus()
        with timer("policy_training"):
            update = self.policy.apply_accumulated()
        groups = replace(groups, metrics=groups.metrics | {"performance/waves": len(logs)})
        return Outcome(groups, advantages, [update], SampleLog.in_group_order(logs))

    def sample(self, step: int, timer: Timer) -> tuple[StepRollouts, Sums | None]:
        """Return the step's rollouts, and the mismatch that a `MismatchProbe` measured or None.

        The probe runs only if the step's first draw began on earlier weights than the policy's
        present ones, as happens in asynchronous training.
        """
        settings, buffer = self.config.rollouts, self.buffer
        oldest = buffer.oldest
        if oldest is None or oldest.version == self.policy.version:
            return buffer.take(step, timer), None
        seed = (settings.seed, PROBING, step)
        probe = MismatchProbe(
            self.session.collector, oldest.request.prompts, oldest.request.sampling, seed
        )
        groups = buffer.take(step, timer)
        with timer("mismatch_probe"):
            return groups, probe.sums(self.policy, settings.max_gen_kl_error)

    def _accumulate(self, wave: ScoredGroups, timer: Timer) -> tuple[Tensor, SampleLog]:
        """Add the gradient of `wave` to the step's update. Return its advantages and samples."""
        if not any(rollout.turns for rollout in wave.rollouts):
            # All its episodes failed before the policy was asked.
            advantages = torch.zeros(wave.rewards.shape)
            samples = self.sample_log(wave, advantages)
            return advantages, samples.with_trainer_logprobs(np.empty(0, np.float32))
        sampling, loss_fn = self.objective.sampling, self.objective.loss_fn
        with timer("policy_and_reference_logprobs"):
            batch, advantages = self.objective.batch(self.policy, wave)
        with timer("policy_training"):
            old_logprobs = self.policy.start_accumulating(batch, sampling, loss_fn)
            samples = self.sample_log(wave, advantages)
            return advantages, samples.with_trainer_logprobs(np.asarray(old_logprobs()))

    def sample_log(self, groups: ScoredGroups, advantages: Tensor) -> SampleLog:
        excluded, texts = self.objective.excluded(groups), self.session.collector.token_texts
        return SampleLog.of(training_records(groups, advantages.flatten(), excluded, texts))

    def measure(self, rollouts: Sequence[Rollout]) -> dict[str, float]:
        """Return the objective's own metrics of a validation."""
        return self.objective.validation_metrics(self.policy, rollouts)

    def report(self, outcome: Outcome) -> StepReport:
        """Describe a step for the log.

        The mismatch is the gap between the trainer's and the generator's log-probabilities. It is a
        fault if it is past `max_gen_kl_error`.
        """
        groups, advantages, updates, samples, probed = outcome
        sums, limit = summed(updates), self.config.rollouts.max_gen_kl_error
        mismatch, fault = judge_mismatch(sums, probed, limit, self.config.algorithm)
        metrics = groups.metrics | update_metrics(updates)
        metrics |= advantage_metrics(advantages.flatten(), groups.rewards.flatten())
        metrics |= grpo_loss_metrics(sums) | mismatch
        trained, generated = count_tokens(groups.rollouts), int(metrics["train/total_num_tokens"])
        return StepReport(metrics, {"train": samples}, updates, trained, generated, fault)


def update_sizes(rollouts: Sequence[Rollout], per_update: int) -> list[int]:
    """Return the number of samples in each update, which takes all branches of so many rollouts.

    There is no update for rollouts that all failed before the policy was asked.
    """
    branches = torch.tensor([len(rollout.branches) for rollout in rollouts])
    return [size for size in branches.view(-1, per_update).sum(1).tolist() if size]


def batches_for_updates(
    policy: Policy,
    batch: Batch,
    sizes: Sequence[int],
    sampling: Sampling,
    loss_fn: GRPOLoss,
    epochs: int = 1,
) -> list[Batch]:
    """Split a step's batch into one batch for each update, with these numbers of samples.

    The result repeats them for each of the `epochs`. The loss needs the policy's log-probabilities
    from before the step's first update, so they are computed now, as `old_logprobs`. The first
    batch gets them from its own forward pass instead, unless it will be trained on again. If
    `batch` already has that column, it is kept.
    """
    parts = batch.split(sizes)
    if "old_logprobs" in batch:
        return parts * epochs
    batches = parts[:1] if epochs == 1 else []
    for part in parts[len(batches) :]:
        old = policy.old_logprobs(part, sampling, loss_fn)
        batches.append(
            part.with_columns("target", old_logprobs=old.sampled, in_old_nucleus=old.in_nucleus)
        )
    return batches * epochs


def run(config: GRPORun, started: float) -> None:
    """Check the inputs, start the actors and train.

    `started` is the `time.monotonic` at which the command began.
    """
    with StopRequest().listening() as stop:
        objective = GRPOObjective.of(config)
        inputs, engine = read_generation_inputs(config)
        launch(inputs, partial(start_actors, GRPO, engine, objective), started, stop)


def start_actors(
    loop_class: type[GRPO],
    engine: EngineSpec,
    objective: Objective,
    inputs: RunInputs[Any, Prompt],
    cluster: Cluster,
    state: TrainState[Prompt],
    tracker: Tracker,
) -> GRPO:
    """Start the actors on `cluster`, load any checkpoint of `state`, and return the loop."""
    objective.check_on_nodes(cluster)
    session = Session.start(engine, inputs, cluster, state, tracker)
    buffer = RolloutBuffer(inputs.config, session.collector, state.rows, state.steps_left)
    return loop_class(inputs.config, objective.once_loaded(session.policy, inputs), session, buffer)


def first_rows(
    config: GRPORun, chat: ChatTokenizer, vocab_size: int, count: int
) -> list[TokenizedRow]:
    """Return the first `count` training prompts before any shuffle, with their answers.

    No token of a prompt carries loss.
    """
    prompts, _ = load_prompts(config.data, chat, PromptLimits.of(config, vocab_size))
    first = prompts[:count]
    return [
        TokenizedRow(tokens, np.zeros(len(tokens), bool), prompt.answer)
        for prompt, tokens in zip(first, first_contexts(first, config.env, chat), strict=True)
    ]
