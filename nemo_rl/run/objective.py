"""An objective is what a GRPO run optimizes: its advantages and its loss, built in or a user's."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from nemo_rl.batch.batch import Batch
from nemo_rl.cluster.actors import results
from nemo_rl.cluster.base import Cluster
from nemo_rl.cluster.runtime import cluster_address
from nemo_rl.config.grpo_run import GRPORun
from nemo_rl.config.grpo_sections import LossConfig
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
from nemo_rl.losses.grpo import GRPOLoss, kl_estimate
from nemo_rl.losses.user_advantages import UserEstimator
from nemo_rl.losses.user_loss import UserLoss
from nemo_rl.policy.worker_group import Policy
from nemo_rl.rollouts.buffer import ScoredGroups
from nemo_rl.rollouts.types import for_each_branch, to_batch
from nemo_rl.run.imported_function import ImportedFunction
from nemo_rl.run.teacher import Teacher
from nemo_rl.sampling import Sampling

_COLUMNS = ("advantages", "rewards", "reference_logprobs")
"""A user's loss may ask for these columns of `Objective.batch`."""


@dataclass(frozen=True)
class Objective:
    """This turns scored groups into a batch, and holds the loss that trains on it."""

    config: GRPORun
    loss_fn: GRPOLoss
    user_estimator: UserEstimator | None = None
    teacher: Teacher | None = None
    """A run that has a teacher must set this, once the workers have loaded it."""

    @classmethod
    def of(cls, config: GRPORun) -> Self:
        """Import and try any functions that `config` names. Raise `UserError` if one fails."""
        grpo, user_estimator = config.grpo, None
        if path := grpo.adv_estimator.path:
            target = Target("grpo.adv_estimator.path", path)
            function, kwargs = ImportedFunction(target), grpo.adv_estimator.kwargs
            user_estimator = UserEstimator.of(str(target), function, kwargs, grpo, _terms(config))
        threshold = grpo.seq_logprob_error_threshold
        loss_fn = GRPOLoss(config.loss_fn, threshold, load_user_loss(config.loss_fn))
        return cls(config, loss_fn, user_estimator)

    @property
    def sampling(self) -> Sampling:
        """The policy computes the log-probabilities for `loss_fn` with these settings."""
        return self.loss_fn.sampling_for(training_sampling(self.config.policy.generation))

    def check_on_nodes(self, cluster: Cluster) -> None:
        """Refuse a user's loss that a training node cannot import. Call this before a model loads.

        A run on the controller's own machine needs no more than the import in `of`.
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

    def batch(self, policy: Policy, groups: ScoredGroups) -> tuple[Batch, Tensor]:
        """Return a batch with the loss's columns, and the advantages [groups, samples] to log."""
        rollouts = groups.rollouts
        rewards = for_each_branch(rollouts, groups.rewards.flatten().float())
        batch = to_batch(rollouts).with_columns("sample", rewards=rewards)
        if any(excluded := self.excluded(groups)):
            per_sample = for_each_branch(rollouts, torch.tensor(excluded))
            batch = batch.with_columns("sample", excluded=per_sample)
        if self.config.loss_fn.uses_reference:
            unrouted = batch.without("routed_experts")  # The reference chooses its own experts.
            reference = self._unfiltered_logprobs(policy, unrouted, "reference")
            batch = batch.with_columns("target", reference_logprobs=reference)
        if self.teacher:
            batch = batch.with_columns("target", teacher_gaps=self.teacher.gaps(policy, batch))
        advantages = self._advantages(policy, self._outcomes(groups), batch)
        batch = batch.with_columns("target", advantages=advantages.per_target)
        return batch, advantages.per_rollout

    def excluded(self, groups: ScoredGroups) -> list[bool]:
        """Mark the unscored rollouts, and with `grpo.overlong_filtering` the truncated ones.

        An estimator that ignores rewards keeps the unscored ones.
        """
        filters = self.config.grpo.overlong_filtering
        needs_scores = not self.config.grpo.adv_estimator.ignores_rewards
        return [
            (needs_scores and rollout.score.unscored) or (filters and rollout.truncated)
            for rollout in groups.rollouts
        ]

    def _advantages(self, policy: Policy, outcomes: Outcomes, batch: Batch) -> Advantages:
        grpo, loss = self.config.grpo, self.config.loss_fn
        if self.user_estimator:
            return self.user_estimator(outcomes)
        match grpo.adv_estimator.name:
            case "grpo":
                return Advantages.of_rollouts(group_advantages(outcomes.rewards, grpo), outcomes)
            case "opd":
                return teacher_advantages(batch["teacher_gaps"], outcomes, grpo)
            case "reinforce_plus_plus":
                penalties = None
                if loss.kl_in_reward:
                    own = self._unfiltered_logprobs(policy, batch, "policy")
                    kl = kl_estimate(own, batch["reference_logprobs"], loss)
                    penalties = loss.kl_in_reward * kl
                return reinforce_plus_plus(outcomes, batch, grpo, penalties)

    def _unfiltered_logprobs(self, policy: Policy, batch: Batch, model: str) -> Tensor:
        return policy.logprobs(batch, Sampling(self.sampling.temperature), model=model).unfiltered

    def _outcomes(self, groups: ScoredGroups) -> Outcomes:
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


def load_user_loss(config: LossConfig) -> UserLoss | None:
    """Import and try the function at `loss_fn.path`, if there is one."""
    if not config.path:
        return None
    target = Target("loss_fn.path", config.path)
    loss = UserLoss.of(str(target), ImportedFunction(target), config.kwargs, _COLUMNS)
    if "reference_logprobs" in loss.function.inputs and not config.uses_reference:
        raise UserError(
            f"{target} asks for reference_logprobs, and with no KL penalty there is no reference "
            "model; set loss_fn.load_reference=true"
        )
    return loss


def _terms(config: GRPORun) -> list[str]:
    return [term.display_name for own in config.env.own.values() for term in own.rewards]
