"""This sink prints one line for each step, and one for each validation."""

import re
import time
from collections import deque
from collections.abc import Mapping
from datetime import timedelta
from statistics import fmean

from nemo_rl.tracking.sinks import Metrics, Samples

_COLUMNS = {
    "train/reward": "reward {:.3f}",
    "train/loss": "loss {:+.4f}",
    "train/on_policy_distillation/teacher_student_logprob_gap_mean": "teacher gap {:.4f}",
    "train/value_loss": "value loss {:.4f}",
    "train/accuracy": "accuracy {:.3f}",
    "train/grad_norm": "grad norm {:.3g}",
    "train/approx_entropy": "entropy {:.3f}",
    "train/kl_penalty": "KL {:.3g}",
    "train/mean_gen_tokens_per_sample": "length {:.1f}",
    "train/truncation_rate": "truncated {:.0%}",
    "train/token_mult_prob_error": "prob error {:.4f}",
    "timing/train/total_step_time": "{:.1f} s",
}
_WARNINGS = {
    "train/skipped_updates": "{:.0f} updates skipped",
    "train/value_skipped_updates": "{:.0f} of the critic's updates skipped",
    "train/reward_errors": "{:.0f} reward errors",
    "train/unscored_samples": "{:.0f} unscored",
}
_VALIDATION_COLUMNS = {
    "validation/accuracy": "accuracy {:.3f}",
    "validation/val_loss": "loss {:.4f}",
    "validation/loss": "loss {:.4f}",
    "validation/on_policy_distillation/teacher_student_logprob_gap_mean": "teacher gap {:.4f}",
    "validation/avg_length": "length {:.1f}",
}


class ConsoleSink:
    """This sink prints a line for each step that has `train/loss`, leaving out missing columns.

    After a validation, it also prints up to `val_samples_to_print` of the samples. A run without a
    reference model measures no KL, so its line says "KL off", and not that the KL is 0.
    """

    def __init__(self, last_step: int, val_samples_to_print: int, has_reference: bool) -> None:
        self._columns = _COLUMNS if has_reference else _COLUMNS | {"train/kl_penalty": "KL off"}
        self._last_step = last_step
        self._samples_to_print = val_samples_to_print
        self._durations: deque[float] = deque(maxlen=20)
        self._last_logged: float | None = None

    def log(self, step: int, metrics: Metrics, samples: Samples) -> None:
        self._last_step = max(self._last_step, step)  # With packed text, the last step is a guess.
        head = f"step {step:>{len(str(self._last_step))}}/{self._last_step}"
        if "train/loss" in metrics:
            cells = _cells(self._columns, metrics)
            cells += _cells(_WARNINGS, {name: value for name, value in metrics.items() if value})
            print(" | ".join([head, *cells, f"{self._time_left(step, metrics)} left"]), flush=True)
        if cells := _cells(_VALIDATION_COLUMNS, metrics) + _cells_of_sets(metrics):
            print(f"{head} | validation {' | '.join(cells)}", flush=True)
        validated = samples["val"].records if "val" in samples else []
        for record in validated[: self._samples_to_print]:
            # Texts are printed as literals, so that no reply can move the cursor or fake a line.
            print(f"  reward {record['reward']:g}: {record['prompt']!r} -> {record['response']!r}")

    def rewind(self, step: int) -> None:
        self._last_logged = None

    def close(self, failure: type[BaseException] | None) -> None:
        """Do nothing: standard output stays open."""

    def _time_left(self, step: int, metrics: Metrics) -> timedelta:
        """Estimate the time left from the recent steps, with their validations and saves."""
        now = time.monotonic()
        if self._last_logged is None:
            self._durations.append(metrics["timing/train/total_step_time"])
        else:
            self._durations.append(now - self._last_logged)
        self._last_logged = now
        return timedelta(seconds=round(fmean(self._durations) * (self._last_step - step)))


def _cells_of_sets(metrics: Metrics) -> list[str]:
    """Return each validation set's mean reward, if there are several sets."""
    cells = [
        f"{found[1]} {value:.3f}"
        for name, value in metrics.items()
        if (found := re.fullmatch("validation/sets/(.+)/mean_reward", name))
    ]
    return cells if len(cells) > 1 else []


def _cells(columns: Mapping[str, str], metrics: Metrics) -> list[str]:
    return [form.format(metrics[name]) for name, form in columns.items() if name in metrics]
