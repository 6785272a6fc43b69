"""This module finds the runs in log folders, and reads their metrics and configs.

A run that was resumed has a log folder for each part. The parts are joined, and where two of them
logged the same step, the later one counts: the run went on from its weights.
"""

import json
import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from nemo_rl.errors import UserError
from nemo_rl.files import expanded, read_text
from nemo_rl.redaction import entries, without_secrets

_METRICS = "metrics.jsonl"


class Step(NamedTuple):
    """This is one line of a metrics file."""

    number: int
    metrics: dict[str, float | None]
    """None stands for a value that was not finite."""
    folder: Path
    """This log folder holds the step's samples."""


@dataclass
class Run:
    """A run is the log folders of one training run, oldest first, and what they hold."""

    name: str
    folders: list[Path]
    config: dict[str, Any] = field(default_factory=dict)
    """This is the config of the last folder, by dotted key."""
    steps: list[Step] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    """These tell the reader what was left out of the logs, and why."""


def read_runs(log_dirs: Sequence[Path]) -> list[Run]:
    """Read the runs in `log_dirs`, each of which is a run's log folder or holds such folders."""
    parts: dict[Path, list[Path]] = {}
    origins_in = cache(_origins_in)
    for folder in dict.fromkeys(folder for path in log_dirs for folder in _log_folders(path)):
        damage: list[str] = []
        first = _first_step(folder, damage)
        if damage:
            raise UserError(
                f"no line of {folder / _METRICS} is a step in JSON and UTF-8; use the file that "
                "the run wrote, or leave this folder out"
            )
        if first is not None:
            origin = origins_in(folder.parent).get(folder, folder) if first > 1 else folder
            parts.setdefault(origin, []).append(folder)
    if not parts:
        named = ", ".join(map(str, log_dirs))
        raise UserError(f"no step has been logged in {named} yet; try again after the first step")
    root = os.path.commonpath([origin.parent for origin in parts])
    return [_read_run(sorted(folders, key=_number), root) for folders in parts.values()]


def read_records(path: Path, notices: list[str], key: str) -> Iterator[dict[str, Any] | None]:
    """Yield the object on each line of a log file, or None if it is damaged.

    A line is damaged unless it has a number or null at `key`. Damage is added to `notices`. A last
    line that is cut short is no damage: the run is writing it, or was killed.
    """
    damaged = []
    with path.open(encoding="utf-8-sig", errors="replace") as lines:
        for number, line in enumerate(lines, 1):
            if line.isspace():
                continue
            try:
                record = json.loads(line)
            except ValueError:
                record = None
            if isinstance(record, dict) and isinstance(record.get(key, ""), int | float | None):
                yield record
            elif line.endswith("\n"):
                damaged.append(number)
                yield None
    if damaged:
        notices.append(
            f"{path.parent.name}/{path.name} has lines that cannot be read, and were left out: "
            f"{len(damaged)} in all, the first being line {damaged[0]}."
        )


def finite(value: Any) -> float | None:
    """Return `value` if it is a finite number, and otherwise None."""
    return value if isinstance(value, int | float) and math.isfinite(value) else None


def _log_folders(log_dir: Path) -> list[Path]:
    folder = expanded(log_dir).resolve()
    if (folder / _METRICS).is_file():
        return [folder]
    if not (found := _runs_in(folder)):
        fault = f"holds no {_METRICS}" if folder.is_dir() else "is not a folder"
        raise UserError(
            f"{log_dir} {fault}; name a run's log folder, such as logs/exp_001, or the "
            "logger.log_dir that holds such folders"
        )
    return found


def _runs_in(folder: Path) -> list[Path]:
    return sorted((path.parent for path in folder.glob(f"*/{_METRICS}")), key=_number)


def _number(folder: Path) -> tuple[int, str]:
    """Return a sort key that puts `exp_1000` after `exp_999`, and other names first."""
    match = re.fullmatch(r"exp_(\d+)", folder.name)
    return int(match[1]) if match else -1, folder.name


def _origins_in(log_dir: Path) -> dict[Path, Path]:
    """Map each folder in `log_dir` that saved checkpoints to the folder in which its run began.

    A folder that starts after step 1 was resumed. It continues the latest folder before it that
    saved to the same `checkpointing.checkpoint_dir`.
    """
    origins = {}
    latest_origins: dict[str, Path] = {}
    for folder in _runs_in(log_dir):
        config, first = _read_config(folder, []), _first_step(folder, [])
        if config.get("checkpointing.enabled") and first is not None:
            checkpoints = str(config.get("checkpointing.checkpoint_dir"))
            if first <= 1 or checkpoints not in latest_origins:
                latest_origins[checkpoints] = folder
            origins[folder] = latest_origins[checkpoints]
    return origins


def _first_step(folder: Path, notices: list[str]) -> int | None:
    return next((step.number for step in _read_steps(folder, notices)), None)


def _read_config(folder: Path, notices: list[str]) -> dict[str, Any]:
    try:
        config = yaml.safe_load(read_text(folder / "config.yaml")) or {}
    except (UserError, yaml.YAMLError):
        notices.append(f"{folder.name}/config.yaml is missing or damaged, and was left out.")
        return {}
    # The page is made to be shared, and an older version may have saved a secret.
    return {".".join(key): value for key, value in entries(without_secrets(config))}


def _read_steps(folder: Path, notices: list[str]) -> Iterator[Step]:
    for record in read_records(folder / _METRICS, notices, "step"):
        if record and (number := finite(record.pop("step"))) is not None:
            metrics = {
                name: finite(value)
                for name, value in record.items()
                if isinstance(value, int | float | None)
            }
            yield Step(int(number), metrics, folder)


def _read_run(folders: list[Path], root: str) -> Run:
    name = " + ".join([os.path.relpath(folders[0], root), *(later.name for later in folders[1:])])
    run = Run(name, folders)
    run.config = _read_config(folders[-1], run.notices)
    replaced = 0
    for folder in folders:
        for step in _read_steps(folder, run.notices):
            while run.steps and run.steps[-1].number >= step.number:
                run.steps.pop()
                replaced += 1
            run.steps.append(step)
    if replaced:
        run.notices.append(
            "The run went back to a checkpoint, so the steps that it had logged since then are "
            f"left out: {replaced} in all. To see them, report on their log folder alone."
        )
    return run
