"""These functions compute the metrics that describe a set of rollouts."""

from collections.abc import Collection, Iterable, Sequence
from statistics import fmean

from torch import Tensor

from nemo_rl.rollouts.types import Rollout


def count_tokens(rollouts: Iterable[Rollout]) -> int:
    """Count all tokens: those of prompts, replies and observations."""
    return sum(rollout.total_tokens for rollout in rollouts)


def rollout_metrics(rollouts: Sequence[Rollout], rewards: Tensor) -> dict[str, float]:
    """Describe a step's rollouts. `rewards` [groups, samples] are after scaling and shaping."""
    truncated = fmean(rollout.truncated for rollout in rollouts)
    scores = rewards.new_tensor([rollout.score.reward for rollout in rollouts]).view_as(rewards)
    percent_all_zero = 100 * (scores == 0).all(1).double().mean().item()
    percent_all_one = 100 * (scores == 1).all(1).double().mean().item()
    return {
        "train/reward": rewards.mean().item(),
        "train/reward_errors": _count_errors(rollouts),
        "train/total_num_tokens": count_tokens(rollouts),
        "train/mean_prompt_length": fmean(len(rollout.prompt.tokens) for rollout in rollouts),
        "train/mean_gen_tokens_per_sample": fmean(rollout.sampled_tokens for rollout in rollouts),
        "train/avg_turns_per_sample": fmean(len(rollout.turns) for rollout in rollouts),
        "train/truncation_rate": truncated,
        "train/natural_termination_rate": 1 - truncated,
        "train/baseline_reward/pct_0": percent_all_zero,
        "train/baseline_reward/pct_1": percent_all_one,
        "train/baseline_reward/pct_mixed": 100 - percent_all_zero - percent_all_one,
    }


def validation_metrics(rollouts: Sequence[Rollout]) -> dict[str, float]:
    """Describe the rollouts of one validation."""
    return {
        "validation/accuracy": fmean(rollout.score.reward for rollout in rollouts),
        "validation/avg_length": fmean(rollout.sampled_tokens for rollout in rollouts),
        "validation/reward_errors": _count_errors(rollouts),
    }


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
            "reward": fmean(rollout.score.reward for rollout in own),
            "reward_errors": _count_errors(own),
            "avg_length": fmean(rollout.sampled_tokens for rollout in own),
            "avg_turns_per_sample": fmean(len(rollout.turns) for rollout in own),
            "truncation_rate": fmean(rollout.truncated for rollout in own),
        }
        metrics |= {f"{prefix}/env/{env_name}/{name}": value for name, value in values.items()}
    return metrics


def _count_errors(rollouts: Iterable[Rollout]) -> int:
    return sum(rollout.score.error is not None for rollout in rollouts)
