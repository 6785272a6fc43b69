"""An objective is what a run on rewards optimizes: its advantages and its loss."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from nemo_rl.batch.batch import Batch
from nemo_rl.cluster.actors import results
from nemo_rl.cluster.base import Cluster
from nemo_rl.cluster.runtime import cluster_address
from nemo_rl.config.grpo_run import GRPORun
from nemo_rl.config.grpo_sections import LossConfig
from nemo_rl.config.policy_gradient_run import PolicyGradientRun
from nemo_rl.data.prompts import Prompt
from nemo_rl.environments.spec import Target
from nemo_rl.errors import UserError
from nemo_rl.generation.settings import training_sampling
from nemo_rl.losses.advantages import (
    Advantages,
    Outcomes,
    group_advantages,
    reinforce_plus_plus,
    teacher_advantages,
)
from nemo_rl.losses.grpo import TEACHER_GAP_METRIC, GRPOLoss, kl_estimate
from nemo_rl.losses.user_advantages import UserEstimator
from nemo_rl.losses.user_loss import UserLoss
from nemo_rl.policy.worker_group import Policy
from nemo_rl.rollouts.buffer import ScoredGroups
from nemo_rl.rollouts.reward_shaping import with_failed_groups_last
from nemo_rl.rollouts.types import Rollout, for_each_branch, to_batch
from nemo_rl.run.imported_function import ImportedFunction
from nemo_rl.run.preflight import RunInputs
from nemo_rl.run.teacher import Teacher
from nemo_rl.sampling import Sampling

_COLUMNS = ("advantages", "rewards", "reference_logprobs")
"""A user's loss may ask for these columns of `Objective.batch`."""


@dataclass(frozen=True)
class Objective(ABC):
    """This turns scored groups into a batch, and holds the loss that trains on it."""

    config: PolicyGradientRun
    loss_fn: GRPOLoss

    @property
    def sampling(self) -> Sampling:
        """The policy computes the log-probabilities for `loss_fn` with these settings."""
        return self.loss_fn.sampling_for(training_sampling(self.config.policy.generation))

    @property
    def reads_rewards(self) -> bool:
        """It is true if the loss is a user's that asks for `rewards`."""
        user_loss = self.loss_fn.user_loss
        return user_loss is not None and "rewards" in user_loss.function.inputs

    def check_on_nodes(self, cluster: Cluster) -> None:
        """Refuse a user's loss that a training node cannot import. Call this before a model loads.

        A run on the controller's own machine needs no more than the import in `load_loss`.
        """
        user_loss = self.loss_fn.user_loss
        function = user_loss and user_loss.function.function
        if (
            not isinstance(function, ImportedFunction)
            or cluster.in_process
            or not cluster_address()
        ):
            return
        variables, calls = self.config.policy.dtensor_cfg.env_vars, []
        for node in sorted({device.node for device in self.config.policy_devices}):
            checker = cluster.spawn(f"loss check {node}", function.__module__, node, env=variables)
            calls.append(checker.build(function.check_on, cluster.nodes[node].address))
        results(calls)

    def once_loaded(self, policy: Policy, inputs: RunInputs[Any, Prompt]) -> Self:
        """Return the objective to train with, now that the workers have loaded their models."""
        return self

    def validation_metrics(self, policy: Policy, rollouts: Sequence[Rollout]) -> dict[str, float]:
        """Return any metrics of a validation other than its rewards'."""
        return {}

    @abstractmethod
    def batch(self, policy: Policy, groups: ScoredGroups) -> tuple[Batch, Tensor]:
        """Return a batch with the loss's columns, and the advantages [groups, samples] to log."""

    def scored_batch(self, policy: Policy, groups: ScoredGroups) -> Batch:
        """Return a batch with all the loss's columns but the advantages."""
        rollouts = groups.rollouts
        rewards = with_failed_groups_last(groups.rewards, rollouts)
        rewards = for_each_branch(rollouts, rewards.flatten().float())
        batch = to_batch(rollouts).with_columns("sample", rewards=rewards)
        if any(excluded := self.excluded(groups)):
            per_sample = for_each_branch(rollouts, torch.tensor(excluded))
            batch = batch.with_columns("sample", excluded=per_sample)
        if self.config.loss_fn.uses_reference:
            unrouted = batch.without("routed_experts")  # The reference chooses its own experts.
            reference = self._unfiltered_logprobs(policy, unrouted, "reference")
            batch = batch.with_columns("target", reference_logprobs=reference)
        return batch

    def excluded(self, groups: ScoredGroups) -> list[bool]:
        """Mark the rollouts that lack a score, and with `overlong_filtering` the truncated ones."""
        filters = self.config.rollouts.overlong_filtering
        return [
            (self.needs_scores and rollout.score.unscored) or (filters and rollout.truncated)
            for rollout in groups.rollouts
        ]

    @property
    def needs_scores(self) -> bool:
        """It is false if nothing learns from rewards, so that unscored rollouts count too."""
        return True

    def kl_penalties(self, policy: Policy, batch: Batch) -> Tensor | None:
        """Return what `loss_fn.use_kl_in_reward` takes off each target's reward, if anything."""
        loss = self.config.loss_fn
        if not loss.kl_in_reward:
            return None
        own = self._unfiltered_logprobs(policy, batch, "policy")
        return loss.kl_in_reward * kl_estimate(own, batch["reference_logprobs"], loss)

    def _unfiltered_logprobs(self, policy: Policy, batch: Batch, model: str) -> Tensor:
        return policy.logprobs(batch, Sampling(self.sampling.temperature), model=model).unfiltered

    def outcomes(self, groups: ScoredGroups) -> Outcomes:
        """Return what an estimator may know of the rollouts."""
        rollouts, shape = groups.rollouts, groups.rewards.shape

        def term(name: str) -> Tensor:
            values = [rollout.score.terms.get(name) for rollout in rollouts]
            known = [math.nan if value is None else value for value in values]
            return torch.tensor(known, dtype=torch.float64).view(shape)

        return Outcomes(
            groups.rewards,
            torch.tensor([rollout.sampled_tokens for rollout in rollouts]).view(shape),
            torch.tensor([rollout.truncated for rollout in rollouts]).view(shape),
            {name: term(name) for name in _terms(self.config)},
        )


@dataclass(frozen=True)
class GRPOObjective(Objective):
    """This takes its advantages from `grpo.adv_estimator`, which is built in or a user's."""

    config: GRPORun
    user_estimator: UserEstimator | None = None
    teacher: Teacher | None = None

    @classmethod
    def of(cls, config: GRPORun) -> Self:
        """Import and try any functions that `config` names. Raise `UserError` if one fails."""
        grpo, user_estimator = config.grpo, None
        if path := grpo.adv_estimator.path:
            target = Target("grpo.adv_estimator.path", path)
            function, kwargs = ImportedFunction(target), grpo.adv_estimator.kwargs
            user_estimator = UserEstimator.of(str(target), function, kwargs, grpo, _terms(config))
        return cls(config, load_loss(config), user_estimator)

    def once_loaded(self, policy: Policy, inputs: RunInputs[Any, Prompt]) -> Self:
        return replace(self, teacher=Teacher.of(policy, inputs)) if self.config.teacher else self

    def validation_metrics(self, policy: Policy, rollouts: Sequence[Rollout]) -> dict[str, float]:
        if not self.teacher:
            return {}
        gaps = self.teacher.gaps(policy, to_batch(rollouts))
        return {f"validation/{TEACHER_GAP_METRIC}": gaps.mean().item()}

    @property
    def needs_scores(self) -> bool:
        return self.reads_rewards or not self.config.grpo.adv_estimator.ignores_rewards

    def batch(self, policy: Policy, groups: ScoredGroups) -> tuple[Batch, Tensor]:
        batch = self.scored_batch(policy, groups)
        if self.teacher:
            batch = batch.with_columns("target", teacher_gaps=self.teacher.gaps(policy, batch))
        advantages = self._advantages(policy, self.outcomes(groups), batch)
        batch = batch.with_columns("target", advantages=advantages.per_target)
        return batch, advantages.per_rollout

    def _advantages(self, policy: Policy, outcomes: Outcomes, batch: Batch) -> Advantages:
        grpo = self.config.grpo
        if self.user_estimator:
            return self.user_estimator(outcomes)
        match grpo.adv_estimator.name:
            case "grpo":
                return Advantages.of_rollouts(group_advantages(outcomes.rewards, grpo), outcomes)
            case "opd":
                return teacher_advantages(batch["teacher_gaps"], outcomes, grpo)
            case "reinforce_plus_plus":
                return reinforce_plus_plus(outcomes, batch, grpo, self.kl_penalties(policy, batch))


def load_loss(config: PolicyGradientRun) -> GRPOLoss:
    """Return the policy's loss. Raise `UserError` if a function that it names fails."""
    threshold = config.rollouts.seq_logprob_error_threshold
    return GRPOLoss(config.loss_fn, threshold, load_user_loss(config.loss_fn))


def load_user_loss(config: LossConfig) -> UserLoss | None:
    """Import and try the function at `loss_fn.path`, if there is one."""
    if not config.path:
        return None
    function = ImportedFunction(Target("loss_fn.path", config.path))
    return tried_loss(function, config.kwargs, config)


def tried_loss(
    function: ImportedFunction,
    kwargs: Mapping[str, Any],
    config: LossConfig,
    columns: Collection[str] = (),
) -> UserLoss:
    """Try a user's loss, which may also ask for `columns`. Raise `UserError` if it fails."""
    target = function.target
    loss = UserLoss.of(str(target), function, kwargs, {*_COLUMNS, *columns})
    if "reference_logprobs" in loss.function.inputs and not config.uses_reference:
        raise UserError(
            f"{target} asks for reference_logprobs, and with no KL penalty there is no reference "
            "model; set loss_fn.load_reference=true"
        )
    return loss


def _terms(config: PolicyGradientRun) -> list[str]:
    return [term.display_name for own in config.env.own.values() for term in own.rewards]
