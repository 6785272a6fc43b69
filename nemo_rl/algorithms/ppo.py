"""PPO is GRPO's loop with a critic, whose values give each sampled token its own advantage."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from nemo_rl.algorithms.grpo import GRPO, Outcome, start_actors, update_sizes
from nemo_rl.algorithms.grpo import first_rows as first_rows
from nemo_rl.batch.batch import Batch
from nemo_rl.cluster.signals import StopRequest
from nemo_rl.config.ppo_run import PPORun
from nemo_rl.losses.advantages import Advantages, whitened
from nemo_rl.losses.gae import gae
from nemo_rl.losses.value import ValueLoss, value_metrics
from nemo_rl.policy.runner import Update
from nemo_rl.policy.worker_group import Policy
from nemo_rl.rollouts.buffer import ScoredGroups, StepRollouts
from nemo_rl.rollouts.types import targets_in_turn_order
from nemo_rl.run.generation import read_generation_inputs
from nemo_rl.run.launch import launch
from nemo_rl.run.metrics import summed
from nemo_rl.run.objective import Objective, load_loss
from nemo_rl.sampling import Sampling
from nemo_rl.tracking.timer import Timer


@dataclass(frozen=True)
class PPOObjective(Objective):
    """This takes its advantages from the critic."""

    config: PPORun

    def batch(self, policy: Policy, groups: ScoredGroups) -> tuple[Batch, Tensor]:
        """The batch also has the critic's columns, `old_values` and `returns`."""
        estimator, outcomes = self.config.ppo.adv_estimator, self.outcomes(groups)
        batch = self.scored_batch(policy, groups)
        values = policy.side_models["value"].predict(_unrouted(batch), Sampling()).values
        penalties = self.kl_penalties(policy, batch)

        order = targets_in_turn_order(groups.rollouts)
        rewards, lengths = outcomes.rewards.flatten().nan_to_num(0), outcomes.lengths.flatten()
        in_order = None if penalties is None else penalties[order]
        estimates = gae(rewards, values[order], lengths, estimator, in_order)
        per_target, returns = (torch.empty_like(it).index_copy(0, order, it) for it in estimates)

        counted = _counted(batch)
        per_target = whitened(per_target, counted) if estimator.normalize_advantages else per_target
        advantages = Advantages.of_targets(per_target.masked_fill(~counted, 0), outcomes)
        batch = batch.with_columns(
            "target", advantages=advantages.per_target, old_values=values, returns=returns.float()
        )
        return batch, advantages.per_rollout


@dataclass(frozen=True)
class PPO(GRPO):
    """This is the PPO loop, over a session that has been started."""

    config: PPORun

    def learn(
        self, groups: StepRollouts, batch: Batch, advantages: Tensor, timer: Timer
    ) -> Outcome:
        """Train the critic, and then the policy unless the critic is still warming up."""
        with timer("value_training"):
            metrics = self._train_critic(groups, _unrouted(batch))
        groups = replace(groups, metrics=groups.metrics | metrics)
        batch = batch.without("old_values").without("returns")
        if self.config.policy_steps_by(self.session.state.step):
            outcome = super().learn(groups, batch, advantages, timer)
            epochs = self.config.ppo.ppo_epochs
            return outcome._replace(updates=[_share_of(it, epochs) for it in outcome.updates])
        with timer("policy_training"):
            update = self._measure_policy(batch)
        samples = self.sample_log(groups, advantages)
        samples = samples.with_trainer_logprobs(np.asarray(update.per_target))
        return Outcome(groups, advantages, [update], samples)

    def _train_critic(self, groups: StepRollouts, batch: Batch) -> dict[str, float]:
        """Take the critic's updates, and return its metrics."""
        critic = self.policy.side_models["value"]
        batches = batch.split(update_sizes(groups.rollouts, critic.config.train_global_batch_size))
        loss_fn = ValueLoss(self.config.value_loss_fn)
        updates = critic.train(batches * self.config.ppo.ppo_epochs, Sampling(), loss_fn)
        values, returns = (batch[name][_counted(batch)] for name in ("old_values", "returns"))
        return value_metrics(summed(updates), values, returns) | _update_metrics(updates)

    def _measure_policy(self, batch: Batch) -> Update:
        """Compute the policy's loss, which also checks it against the generator, but keep it."""
        loss = self.objective.loss_fn(self.policy.logprobs(batch, self.objective.sampling), batch)
        return Update(
            loss=(loss.total / loss.weight).item() if loss.weight else 0.0,
            grad_norm=0.0,
            lr=0.0,
            applied=True,  # No update that was due has been skipped.
            flops=0.0,
            sums={name: value.item() for name, value in loss.sums.items()},
            per_target=loss.per_target,
        )


def _share_of(update: Update, epochs: int) -> Update:
    """Divide an update's sums among the epochs, so that the step counts each token only once."""
    return replace(update, sums={name: value / epochs for name, value in update.sums.items()})


def _unrouted(batch: Batch) -> Batch:
    """Return the batch as the critic takes it. The critic chooses its own experts."""
    return batch.without("routed_experts")


def _counted(batch: Batch) -> Tensor:
    """Return a mask [targets] of those whose sample is not `excluded`."""
    if "excluded" in batch:
        return ~batch.for_each_target(batch["excluded"])
    return torch.ones(batch.num_targets, dtype=torch.bool)


def _update_metrics(updates: Sequence[Update]) -> dict[str, float]:
    return {
        "train/value_loss": fmean(update.loss for update in updates),
        "train/value_grad_norm": fmean(update.grad_norm for update in updates),
        "train/value_lr": updates[0].lr,
        "train/value_skipped_updates": sum(not update.applied for update in updates),
    }


def run(config: PPORun, started: float) -> None:
    """Check the inputs, start the actors and train.

    `started` is the `time.monotonic` at which the command began.
    """
    with StopRequest().listening() as stop:
        objective = PPOObjective(config, load_loss(config))
        inputs, engine = read_generation_inputs(config)
        launch(inputs, partial(start_actors, PPO, engine, objective), started, stop)
