"""This module reads a run's metrics, and judges them by checks such as `max(train/loss) < 3`."""

import json
import math
import operator
import re
from dataclasses import dataclass, replace
from statistics import fmean, median

from nemo_rl.errors import UserError

STATISTICS = {"min": min, "max": max, "mean": fmean, "median": median}
COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}

_NUMBER = re.compile(r"-?\d+(\.\d+)?(e-?\d+)?")
_STATISTIC = re.compile(rf"({'|'.join(STATISTICS)})\(([\w/.]+)(?:, *(\d+)\.\.(\d+))?\)")


class NoValue(Exception):
    """The log lacks something that a check needs."""


def read_metrics(log_dir):
    """Return the metrics by step, joined over the `exp_NNN` folders of a run that was resumed.

    A later folder that goes back to a step replaces that step and all that followed it.
    """
    files = log_dir.glob("exp_[0-9]*/metrics.jsonl")
    lines = []
    for file in sorted(files, key=lambda path: (len(path.parent.name), path.parent.name)):
        # The file of a run that was killed may end in half a line.
        for line in map(json.loads, file.read_bytes().split(b"\n")[:-1]):
            while lines and lines[-1]["step"] >= line["step"]:
                lines.pop()
            lines.append(line)
    return {line["step"]: line for line in lines}


@dataclass(frozen=True)
class Statistic:
    """A statistic sums up one metric from step `first` to step `last`, both included."""

    name: str
    metric: str
    first: int
    last: int

    def __str__(self):
        return f"{self.name}({self.metric}, {self.first}..{self.last})"

    def of(self, metrics):
        """Compute the statistic, or raise `NoValue` if a step lacks a finite value."""
        steps = range(self.first, self.last + 1)
        if self.metric.startswith("validation/"):
            steps = [step for step in steps if _validated(metrics.get(step, {}))]
            if not steps:
                raise NoValue(f"no step from {self.first} to {self.last} was validated")
        for step in steps:
            if self.metric not in metrics.get(step, {}):
                raise NoValue(f"step {step} has no {self.metric}")
            value = metrics[step][self.metric]
            if value is None or not math.isfinite(value):
                raise NoValue(f"{self.metric} is not finite at step {step}")
        return STATISTICS[self.name]([metrics[step][self.metric] for step in steps])

    def shrunk(self, steps, fewer):
        """Scale the range from a run of `steps` to one of `fewer` steps, rounding outward."""
        first = (self.first - 1) * fewer // steps + 1
        last = math.ceil(self.last * fewer / steps)
        return replace(self, first=first, last=last)


def _validated(line):
    return any(name.startswith("validation/") for name in line)


@dataclass(frozen=True)
class Check:
    """A check compares a statistic with a number, or with another statistic."""

    left: Statistic
    sign: str
    right: Statistic | float

    def __str__(self):
        return f"{self.left} {self.sign} {self.right}"

    @classmethod
    def parse(cls, text, steps):
        """Read a check for a run of `steps`. A statistic with no range covers the whole run."""
        parts = [part.strip() for part in re.split(r"([<>]=?)", text)]
        if len(parts) != 3:
            raise UserError(f"the check {text!r} needs exactly one of {' '.join(COMPARISONS)}")
        left, sign, right = parts
        limit = float(right) if _NUMBER.fullmatch(right) else _statistic(right, steps)
        return cls(_statistic(left, steps), sign, limit)

    def shrunk(self, steps, fewer):
        """Scale both ranges from a run of `steps` to one of `fewer` steps."""
        right = self.right.shrunk(steps, fewer) if isinstance(self.right, Statistic) else self.right
        return Check(self.left.shrunk(steps, fewer), self.sign, right)

    def verdict(self, metrics):
        """Return whether the check holds, and the evidence as text."""
        try:
            left = self.left.of(metrics)
            right = self.right.of(metrics) if isinstance(self.right, Statistic) else self.right
        except NoValue as gap:
            return False, str(gap)
        return COMPARISONS[self.sign](left, right), f"{left:.6g} against {right:.6g}"


def _statistic(text, steps):
    match = _STATISTIC.fullmatch(text)
    if not match:
        raise UserError(
            f"cannot read {text!r} in a check; write mean(METRIC) or mean(METRIC, FIRST..LAST), "
            f"with one of {', '.join(STATISTICS)}"
        )
    first, last = int(match[3] or 1), int(match[4] or steps)
    if not first <= last <= steps:
        raise UserError(f"{text} needs a range that rises, and ends by step {steps}")
    return Statistic(match[1], match[2], first, last)
