"""One line for each step."""

import time
from collections import deque
from datetime import timedelta
from statistics import fmean

from nemo_rl.tracking.sinks import Metrics, Samples

_COLUMNS = (
    ("train/reward", "reward {:.3f}"),
    ("train/loss", "loss {:+.4f}"),
    ("train/grad_norm", "grad norm {:.3g}"),
    ("train/mean_gen_tokens_per_sample", "length {:.1f}"),
    ("train/token_mult_prob_error", "prob error {:.4f}"),
    ("timing/train/total_step_time", "{:.1f} s"),
)
_WARNINGS = (
    ("train/skipped_updates", "{:.0f} updates skipped"),
    ("train/reward_errors", "{:.0f} reward errors"),
)


class ConsoleSink:
    def __init__(self, last_step: int, val_samples_to_print: int) -> None:
        self._last_step, self._samples_to_print = last_step, val_samples_to_print
        self._durations: deque[float] = deque(maxlen=20)
        self._last_logged: float | None = None

    def log(self, step: int, metrics: Metrics, samples: Samples) -> None:
        self._last_step = max(self._last_step, step)  # For packed text it is a guess.
        head = f"step {step:>{len(str(self._last_step))}}/{self._last_step}"
        if "train/loss" in metrics:
            cells = [form.format(metrics[name]) for name, form in _COLUMNS if name in metrics]
            cells += [form.format(metrics[name]) for name, form in _WARNINGS if metrics.get(name)]
            print(" | ".join([head, *cells, f"{self._time_left(step, metrics)} left"]), flush=True)
        if "validation/accuracy" in metrics:
            accuracy, length = metrics["validation/accuracy"], metrics["validation/avg_length"]
            print(f"{head} | validation accuracy {accuracy:.3f} | length {length:.1f}", flush=True)
        if "validation/val_loss" in metrics:
            print(f"{head} | validation loss {metrics['validation/val_loss']:.4f}", flush=True)
        for record in samples.get("val", [])[: self._samples_to_print]:
            # As literals, so that no reply can move the cursor or pass for a line of ours.
            print(f"  reward {record['reward']:g}: {record['prompt']!r} -> {record['response']!r}")

    def rewind(self, step: int) -> None:
        self._last_logged = None

    def close(self, failure: type[BaseException] | None) -> None:
        """Standard output stays open."""

    def _time_left(self, step: int, metrics: Metrics) -> timedelta:
        now, first = time.monotonic(), metrics["timing/train/total_step_time"]
        self._durations.append(first if self._last_logged is None else now - self._last_logged)
        self._last_logged = now
        return timedelta(seconds=round(fmean(self._durations) * (self._last_step - step)))
