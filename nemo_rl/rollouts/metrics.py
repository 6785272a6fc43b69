"""A step's metrics, from its rollouts, its updates and its timer."""

import math
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean

from torch import Tensor

from nemo_rl.config.grpo_run import GRPORun
from nemo_rl.config.schema import Config
from nemo_rl.plan.gpus import peak_flops
from nemo_rl.policy.trainer import Update
from nemo_rl.rollouts.types import Rollout

_PER_VALID_TOKEN = (
    "kl_penalty",
    "approx_entropy",
    "probs_ratio",
    "probs_ratio_clamped",
    "probs_ratio_clamped_rate",
    "sampling_importance_ratio",
    "importance_weight",
    "importance_truncation_rate",
)
_PER_COMPARED_TOKEN = ("token_mult_prob_error", "gen_kl_error", "policy_kl_error")
_STATISTICS = ("mean", "min", "max")
_COUNTS = ("global_valid_toks", "num_valid_samples", "tokens_outside_nucleus")


def _under(prefix: str, metrics: Mapping[str, float]) -> dict[str, float]:
    return {f"{prefix}/{name}": value for name, value in metrics.items()}


def count_tokens(rollouts: Iterable[Rollout]) -> int:
    return sum(rollout.total_tokens for rollout in rollouts)


def rollout_metrics(rollouts: Sequence[Rollout], rewards: Tensor) -> dict[str, float]:
    """`rewards` [groups, samples] are after scaling and shaping."""
    truncated = fmean(rollout.truncated for rollout in rollouts)
    scores = rewards.new_tensor([rollout.score.reward for rollout in rollouts]).view_as(rewards)
    all_zero, all_one = (100 * (scores == it).all(1).double().mean().item() for it in (0, 1))
    metrics = {
        "reward": rewards.mean().item(),
        "reward_errors": sum(rollout.score.error is not None for rollout in rollouts),
        "total_num_tokens": count_tokens(rollouts),
        "mean_prompt_length": fmean(len(rollout.prompt.tokens) for rollout in rollouts),
        "mean_gen_tokens_per_sample": fmean(rollout.sampled_tokens for rollout in rollouts),
        "avg_turns_per_sample": fmean(len(rollout.turns) for rollout in rollouts),
        "truncation_rate": truncated,
        "natural_termination_rate": 1 - truncated,
        "baseline_reward/pct_0": all_zero,
        "baseline_reward/pct_1": all_one,
        "baseline_reward/pct_mixed": 100 - all_zero - all_one,
    }
    return _under("train", metrics)


def advantage_metrics(advantages: Tensor) -> dict[str, float]:
    return {f"train/advantages/{it}": getattr(advantages, it)().item() for it in _STATISTICS}


def environment_metrics(
    prefix: str, rollouts: Sequence[Rollout], config: GRPORun
) -> dict[str, float]:
    """For each that has a rollout, in a run that mixes them."""
    metrics: dict[str, float] = {}
    for name in sorted(config.data.env_names) if len(config.data.env_names) > 1 else ():
        if own := [rollout for rollout in rollouts if rollout.prompt.env_name == name]:
            of_one = {
                "samples": len(own),
                "reward": fmean(it.score.reward for it in own),
                "reward_errors": sum(it.score.error is not None for it in own),
                "avg_length": fmean(it.sampled_tokens for it in own),
                "avg_turns_per_sample": fmean(len(it.turns) for it in own),
                "truncation_rate": fmean(it.truncated for it in own),
            }
            metrics |= _under(f"{prefix}/env/{name}", of_one)
    return metrics


def mismatch_metrics(sums: Mapping[str, float]) -> dict[str, float]:
    count = sums["compared_tokens"] or math.nan
    return _under("train", {name: sums[name] / count for name in _PER_COMPARED_TOKEN})


def summed(updates: Sequence[Update]) -> dict[str, float]:
    return {name: sum(update.sums[name] for update in updates) for name in updates[0].sums}


def update_metrics(updates: Sequence[Update]) -> dict[str, float]:
    sums = summed(updates)
    valid = sums["global_valid_toks"] or math.nan
    metrics = {
        "loss": fmean(update.loss for update in updates),
        "grad_norm": fmean(update.grad_norm for update in updates),
        "lr": updates[0].lr,
        "skipped_updates": sum(not update.applied for update in updates),
        **{name: int(sums[name]) for name in _COUNTS},
        **{name: sums[name] / valid for name in _PER_VALID_TOKEN},
    }
    return _under("train", metrics) | mismatch_metrics(sums)


def supervised_metrics(update: Update, tokens: int) -> dict[str, float]:
    sums = update.sums
    metrics = {
        "loss": update.loss,
        "grad_norm": update.grad_norm,
        "lr": update.lr,
        "skipped_updates": int(not update.applied),
        "total_num_tokens": tokens,
        **{name: int(sums[name]) for name in ("global_valid_toks", "num_valid_samples")},
        **{name: value for name, value in sums.items() if name.startswith("expert_load/")},
    }
    if "router_aux_loss" in sums:
        metrics["router_aux_loss"] = sums["router_aux_loss"] / sums["global_valid_toks"]
    return _under("train", metrics)


def validation_metrics(rollouts: Sequence[Rollout]) -> dict[str, float]:
    metrics = {
        "accuracy": fmean(rollout.score.reward for rollout in rollouts),
        "avg_length": fmean(rollout.sampled_tokens for rollout in rollouts),
        "reward_errors": sum(rollout.score.error is not None for rollout in rollouts),
    }
    return _under("validation", metrics)


def speed_metrics(
    tokens: int,
    updates: Sequence[Update],
    seconds: Mapping[str, float],
    config: Config,
    device_name: str,
    generated: int = 0,
) -> dict[str, float]:
    """`tokens` were trained on. Dynamic sampling has `generated` more."""
    training = seconds["policy_training"] * len(config.policy_devices)
    metrics = {
        "tokens_per_sec": tokens / seconds["total_step_time"],
        "tokens_per_sec_per_gpu": tokens / seconds["total_step_time"] / len(config.devices),
        "policy_training_tokens_per_sec_per_gpu": tokens / training,
    }
    if isinstance(config, GRPORun):
        generating = seconds["generation"] * len(config.generation_devices)
        metrics["generation_tokens_per_sec_per_gpu"] = generated / generating
    if peak := peak_flops(device_name):
        metrics["train_fp_utilization"] = sum(update.flops for update in updates) / training / peak
    return _under("performance", metrics) | _under("timing/train", seconds)
