"""This module decides whether a step trains on its finished groups while the others generate.

That gives the same update because the loss is a sum over samples, which is divided only at the end,
and because nothing that a sample adds to it depends on another group. Reward shaping, GRPO's
advantages and every filter look at one group at most. A feature that looks further, as whitening
advantages over the batch does, must be listed in `_obstacle`.

The checks that can stop or skip a step need no entry. They all run after its last group, and no
weight changes before that.
"""

import logging

from nemo_rl.config.policy_gradient_run import PolicyGradientRun
from nemo_rl.generation.engine import EngineAllocation

log = logging.getLogger(__name__)


def trains_while_generating(
    config: PolicyGradientRun, allocation: EngineAllocation, loss_reads_rewards: bool = False
) -> bool:
    """Say whether the run does so. Unless the config turns it off, log the answer or the reason."""
    wanted = config.train_while_generating
    if wanted == "auto":
        # On a shared device the two slow each other down, which may cost more than it saves.
        wanted = not config.policy.generation.colocated.enabled
    if not wanted:
        return False
    if obstacle := _obstacle(config, allocation, loss_reads_rewards):
        log.info("Each step trains only when all its groups have finished, since %s.", obstacle)
        return False
    log.info("Each step trains on its finished groups while the others generate.")
    return True


def _obstacle(
    config: PolicyGradientRun, allocation: EngineAllocation, loss_reads_rewards: bool
) -> str | None:
    """Return the reason why a step must wait for all its groups, or None if there is none."""
    if allocation.sleeps:
        return "the engines must sleep to make room for training"
    if config.rollouts.use_dynamic_sampling:
        return "with grpo.use_dynamic_sampling, other groups decide whether a group is trained on"
    if config.compares_groups:
        return "grpo.adv_estimator needs the rewards of all groups"
    if loss_reads_rewards:
        return "loss_fn.path reads rewards, and a group that only failed gets the step's lowest"
    if config.updates_per_step > 1:
        return (
            f"policy.train_global_batch_size gives it {config.updates_per_step} updates, whose old "
            "log-probabilities must all be computed before the first"
        )
    if config.rollouts.asynchrony.max_age:
        return "grpo.async_grpo generates them during earlier steps"
    return None
