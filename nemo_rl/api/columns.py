"""This module checks the loss and the tensors that a script gives to `Run.train`."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from nemo_rl.batch.batch import Batch
from nemo_rl.errors import UserError, did_you_mean
from nemo_rl.losses.advantages import Advantages, clipped
from nemo_rl.losses.user_function import described
from nemo_rl.policy.worker_group import Policy
from nemo_rl.rollouts.buffer import ScoredGroups
from nemo_rl.run.imported_function import ImportedFunction
from nemo_rl.run.objective import GRPOObjective, tried_loss

# The run computes these, or reads them from a batch.
_RESERVED = {
    *("logprobs", "unfiltered_logprobs", "old_logprobs", "generation_logprobs", "entropy"),
    *("reference_logprobs", "rewards", "tokens", "in_old_nucleus", "excluded", "episode_share"),
    *("teacher_gaps", "routed_experts", "candidates"),
}


def with_loss(
    objective: GRPOObjective, loss: Callable[..., Any] | None, columns: Collection[str]
) -> GRPOObjective:
    """Return `objective` with any `loss`, or refuse it if it cannot use all the `columns`."""
    config = objective.config.loss_fn
    if taken := _RESERVED.intersection(columns):
        raise UserError(f"{min(taken)} is a name that the run itself uses; choose another")
    if "advantages" in columns and config.kl_in_reward:
        raise UserError(
            "your advantages would drop the KL penalty; set loss_fn.use_kl_in_reward=false"
        )
    if loss is not None:
        if not callable(loss):
            raise UserError(
                f"the loss is {described(loss)}; give the function itself, or name its file in "
                "loss_fn.path"
            )
        if config.use_cispo or config.ratio_clip_c is not None:
            raise UserError(
                "loss_fn.use_cispo and loss_fn.ratio_clip_c change the clipped loss, which yours "
                "replaces; turn them off"
            )
        user_loss = tried_loss(ImportedFunction.of_script("loss", loss), {}, config, columns)
        objective = replace(objective, loss_fn=replace(objective.loss_fn, user_loss=user_loss))
    own = objective.loss_fn.user_loss
    read = set(own.function.inputs) if own else {"advantages"}
    if unread := set(columns) - read:
        raise UserError(
            f"the loss has no parameter {min(unread)}; {did_you_mean(min(unread), read)}"
        )
    return objective


def batch_with(
    objective: GRPOObjective,
    policy: Policy,
    groups: ScoredGroups,
    columns: Mapping[str, Advantages],
) -> tuple[Batch, Tensor]:
    """Do as `objective.batch` does, and add `columns`, whose advantages replace the objective's."""
    per_target = {name: column.per_target for name, column in columns.items()}
    if "advantages" in columns:
        batch, grpo = objective.scored_batch(policy, groups), objective.config.grpo
        per_target["advantages"] = clipped(per_target["advantages"], grpo)
        advantages = clipped(columns["advantages"].per_rollout, grpo)
    else:
        batch, advantages = objective.batch(policy, groups)
    return batch.with_columns("target", **per_target), advantages
