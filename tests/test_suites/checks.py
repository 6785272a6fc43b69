"""A run's metrics, joined over its parts, and pass marks on them."""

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
    """By step. A part that goes back to a step replaces it and all that followed it."""
    files = log_dir.glob("exp_[0-9]*/metrics.jsonl")
    lines = []
    for file in sorted(files, key=lambda it: (len(it.parent.name), it.parent.name)):
        # A part that was killed may end in half a line.
        for line in map(json.loads, file.read_bytes().split(b"\n")[:-1]):
            while lines and lines[-1]["step"] >= line["step"]:
                lines.pop()
            lines.append(line)
    return {line["step"]: line for line in lines}


@dataclass(frozen=True)
class Statistic:
    """Of one metric, from step `first` to step `last`, both included."""

    name: str
    metric: str
    first: int
    last: int

    def __str__(self):
        return f"{self.name}({self.metric}, {self.first}..{self.last})"

    def of(self, metrics):
        steps = range(self.first, self.last + 1)
        if self.metric.startswith("validation/"):
            steps = [step for step in steps if _validated(metrics.get(step, {}))]
            if not steps:
                raise NoValue(f"no step from {self.first} to {self.last} was validated")
        for step in steps:
            if self.metric not in metrics.get(step, {}):
                raise NoValue(f"step {step} has no {self.metric}")
            if (value := metrics[step][self.metric]) is None or not math.isfinite(value):
                raise NoValue(f"{self.metric} is not finite at step {step}")
        return STATISTICS[self.name]([metrics[step][self.metric] for step in steps])

    def shrunk(self, steps, fewer):
        """Over the same share of a run of `fewer` steps, rounded outwards."""
        first, last = (self.first - 1) * fewer // steps + 1, math.ceil(self.last * fewer / steps)
        return replace(self, first=first, last=last)


def _validated(line):
    return any(name.startswith("validation/") for name in line)


@dataclass(frozen=True)
class Check:
    left: Statistic
    sign: str
    right: Statistic | float

    def __str__(self):
        return f"{self.left} {self.sign} {self.right}"

    @classmethod
    def parse(cls, text, steps):
        """`steps` is the length of the run, which a statistic with no range covers."""
        parts = [part.strip() for part in re.split(r"([<>]=?)", text)]
        if len(parts) != 3:
            raise UserError(f"the check {text!r} needs exactly one of {' '.join(COMPARISONS)}")
        left, sign, right = parts
        limit = float(right) if _NUMBER.fullmatch(right) else _statistic(right, steps)
        return cls(_statistic(left, steps), sign, limit)

    def shrunk(self, steps, fewer):
        right = self.right.shrunk(steps, fewer) if isinstance(self.right, Statistic) else self.right
        return Check(self.left.shrunk(steps, fewer), self.sign, right)

    def verdict(self, metrics):
        """Whether it holds, and on what evidence."""
        try:
            left = self.left.of(metrics)
            right = self.right.of(metrics) if isinstance(self.right, Statistic) else self.right
        except NoValue as gap:
            return False, str(gap)
        return COMPARISONS[self.sign](left, right), f"{left:.6g} against {right:.6g}"


def _statistic(text, steps):
    if not (match := _STATISTIC.fullmatch(text)):
        raise UserError(
            f"cannot read {text!r} in a check; write mean(METRIC) or mean(METRIC, FIRST..LAST), "
            f"with one of {', '.join(STATISTICS)}"
        )
    first, last = int(match[3] or 1), int(match[4] or steps)
    if not first <= last <= steps:
        raise UserError(f"{text} needs a range that rises, and ends by step {steps}")
    return Statistic(match[1], match[2], first, last)
