"""These functions compute the metrics that every algorithm logs: its updates and its speed."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from nemo_rl.config.base_run import Config
from nemo_rl.plan.gpus import peak_flops
from nemo_rl.policy.runner import Update


def summed(updates: Sequence[Update]) -> dict[str, float]:
    """Add up, over a step's updates, each total that the loss and the routers report."""
    return {name: sum(update.sums[name] for update in updates) for name in updates[0].sums}


def update_metrics(updates: Sequence[Update]) -> dict[str, float]:
    """Describe a step's optimizer updates."""
    sums = summed(updates)
    of_mtp = {}
    if targets := sums.get("mtp_targets"):
        of_mtp["train/mtp_loss"] = sums["mtp_loss"] / targets
    return of_mtp | {
        "train/loss": fmean(update.loss for update in updates),
        "train/grad_norm": fmean(update.grad_norm for update in updates),
        "train/lr": updates[0].lr,
        "train/skipped_updates": sum(not update.applied for update in updates),
        "train/global_valid_toks": round(sums["global_valid_toks"]),
        "train/num_valid_samples": round(sums["num_valid_samples"]),
    }


def speed_metrics(
    config: Config,
    device_name: str,
    seconds: Mapping[str, float],
    updates: Sequence[Update],
    trained_tokens: int,
    generated_tokens: int = 0,
) -> dict[str, float]:
    """Describe a step's timings and throughput.

    Both counts of tokens include the prompts. `generated_tokens` also includes any groups that
    dynamic sampling left out, and `trained_tokens` does not.
    """
    tokens_per_second = trained_tokens / seconds["total_step_time"]
    metrics = {
        "performance/tokens_per_sec": tokens_per_second,
        "performance/tokens_per_sec_per_gpu": tokens_per_second / len(config.devices),
    }
    # A step of a user's loop need not train, or generate.
    training_seconds = seconds.get("policy_training", 0) * len(config.policy_devices)
    if training_seconds:
        rate = trained_tokens / training_seconds
        metrics["performance/policy_training_tokens_per_sec_per_gpu"] = rate
    if generation_seconds := seconds.get("generation"):
        rate = generated_tokens / (generation_seconds * len(config.generation_devices))
        metrics["performance/generation_tokens_per_sec_per_gpu"] = rate
    if training_seconds and (peak := peak_flops(device_name)):
        flops = sum(update.flops for update in updates)
        metrics["performance/train_fp_utilization"] = flops / training_seconds / peak
    return metrics | {f"timing/train/{name}": value for name, value in seconds.items()}
