"""These functions compute the metrics that describe a set of rollouts."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from statistics import fmean

from torch import Tensor

from nemo_rl.environments.types import Score
from nemo_rl.rollouts.reward_shaping import with_failed_groups_last
from nemo_rl.rollouts.types import Rollout


def count_tokens(rollouts: Iterable[Rollout]) -> int:
    """Count all tokens: those of prompts, replies and observations."""
    return sum(rollout.total_tokens for rollout in rollouts)


def mean_reward(rollouts: Iterable[Rollout]) -> float:
    """Return the mean score of the rollouts that are not unscored, or NaN if there are none."""
    scores = [rollout.score for rollout in rollouts if not rollout.score.unscored]
    if not scores:
        return math.nan
    lowest = min(score.reward for score in scores)
    return fmean(_counted(score, lowest) for score in scores)


def term_metrics(prefix: str, rollouts: Sequence[Rollout]) -> dict[str, float]:
    """Return the mean of each term and each extra number, over the rollouts that have it.

    If any rollout was scored by `env.NAME.rewards`, or is unscored, the unscored ones are counted.
    """
    values = defaultdict(list)
    for rollout in rollouts:
        for name, value in {**rollout.score.extras, **rollout.score.terms}.items():
            if value is not None:
                values[f"{prefix}/reward/{name}"].append(value)
    metrics = {name: fmean(of_name) for name, of_name in values.items()}
    if any(rollout.score.terms or rollout.score.unscored for rollout in rollouts):
        metrics[f"{prefix}/unscored_samples"] = sum(rollout.score.unscored for rollout in rollouts)
    return metrics


def count_metrics(prefix: str, rollouts: Sequence[Rollout]) -> dict[str, float]:
    """Return the sum of each of the episodes' counts, such as `tool_calls`."""
    totals: Counter[str] = Counter()
    for rollout in rollouts:
        totals.update(rollout.counts)
    return {f"{prefix}/{name}": total for name, total in totals.items()}


def rollout_metrics(rollouts: Sequence[Rollout], rewards: Tensor) -> dict[str, float]:
    """Describe a step's rollouts. `rewards` [groups, samples] are after scaling and shaping.

    The metrics of rewards cover only the groups that have a reward, and may be absent.
    """
    truncated = fmean(rollout.truncated for rollout in rollouts)
    metrics = term_metrics("train", rollouts) | count_metrics("train", rollouts)
    replies = [turn.reply for rollout in rollouts for turn in rollout.turns]
    if drafted := sum(reply.drafted for reply in replies):
        metrics["train/spec_acceptance_rate"] = sum(reply.accepted for reply in replies) / drafted
    if rewarded := [rollout for rollout in rollouts if rollout.has_reward]:
        has_reward = [rollout.has_reward for rollout in rollouts[:: rewards.shape[1]]]
        metrics |= _reward_metrics(rewarded, rewards[has_reward])
    return metrics | {
        "train/total_num_tokens": count_tokens(rollouts),
        "train/mean_prompt_length": fmean(len(rollout.first_context[0]) for rollout in rollouts),
        "train/mean_gen_tokens_per_sample": fmean(rollout.sampled_tokens for rollout in rollouts),
        "train/avg_turns_per_sample": fmean(len(rollout.turns) for rollout in rollouts),
        "train/truncation_rate": truncated,
        "train/natural_termination_rate": 1 - truncated,
    }


def _reward_metrics(rollouts: Sequence[Rollout], rewards: Tensor) -> dict[str, float]:
    scores = rewards.new_tensor([rollout.score.reward for rollout in rollouts]).view_as(rewards)
    unscored = rewards.isnan()

    def percent_of_groups_with_only(score: float) -> float:
        has_only = ((scores == score) | unscored).all(1)
        return 100 * has_only[~unscored.all(1)].double().mean().item()

    percent_all_zero, percent_all_one = map(percent_of_groups_with_only, (0, 1))
    return {
        "train/reward": with_failed_groups_last(rewards, rollouts).nanmean().item(),
        "train/reward_errors": _count_errors(rollouts),
        "train/baseline_reward/pct_0": percent_all_zero,
        "train/baseline_reward/pct_1": percent_all_one,
        "train/baseline_reward/pct_mixed": 100 - percent_all_zero - percent_all_one,
    }


def validation_metrics(groups: Sequence[Sequence[Rollout]]) -> dict[str, float]:
    """Describe the rollouts of one validation, of which `groups` has a list for each prompt.

    The accuracy ranks checkpoints, so a policy must not raise it with replies on which the reward
    fails, or to which none applies. Prompts that have no reward at all are left out of it.
    """
    rollouts = [rollout for group in groups for rollout in group]
    metrics = term_metrics("validation", rollouts) | count_metrics("validation", rollouts)
    metrics["validation/avg_length"] = fmean(rollout.sampled_tokens for rollout in rollouts)
    if rewarded := [group for group in groups if group[0].has_reward]:
        lowest = min(rollout.score.reward for group in rewarded for rollout in group)
        metrics["validation/accuracy"] = fmean(
            fmean(_counted(rollout.score, lowest) for rollout in group) for group in rewarded
        )
        metrics["validation/reward_errors"] = _count_errors(rollouts)
    return metrics


def environment_metrics(
    prefix: str, rollouts: Sequence[Rollout], env_names: Collection[str]
) -> dict[str, float]:
    """Return separate metrics for each environment that has any of `rollouts`.

    The rewards are those before scaling and shaping. A run with one environment gets no metrics.
    """
    if len(env_names) == 1:
        return {}
    metrics: dict[str, float] = {}
    for env_name in sorted(env_names):
        own = [rollout for rollout in rollouts if rollout.prompt.env_name == env_name]
        if not own:
            continue
        values = {
            "samples": len(own),
            "reward": mean_reward(own),
            "reward_errors": _count_errors(own),
            "avg_length": fmean(rollout.sampled_tokens for rollout in own),
            "avg_turns_per_sample": fmean(len(rollout.turns) for rollout in own),
            "truncation_rate": fmean(rollout.truncated for rollout in own),
        }
        metrics |= {f"{prefix}/env/{env_name}/{name}": value for name, value in values.items()}
    return metrics


def _counted(score: Score, lowest: float) -> float:
    """A failed or unscored sample counts as the `lowest` score, which is at most its own 0."""
    return lowest if score.unscored or score.error is not None else score.reward


def _count_errors(rollouts: Iterable[Rollout]) -> int:
    return sum(rollout.score.error is not None for rollout in rollouts)
