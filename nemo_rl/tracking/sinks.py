"""This module defines what a sink is, and the sinks for files and for TensorBoard."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np

from nemo_rl.files import as_json_text
from nemo_rl.redaction import without_known_secrets
from nemo_rl.tracking.token_log import TokenLog, save_token_logs


@dataclass(frozen=True)
class SampleLog:
    """These are a step's training or validation samples, ready to be written.

    Making one is the slow part of logging. It needs nothing from the update, so a step can do it
    while the workers train.
    """

    records: list[dict[str, Any]]
    """There is one for each sample, without its `tokens` and with the run's secrets hidden."""
    json_lines: bytes
    tokens: list[TokenLog]

    @classmethod
    def of(cls, records: Sequence[Mapping[str, Any]]) -> Self:
        # An observation can hold a tool's error, which may quote the API key that the tool got.
        shown = without_known_secrets(list(map(without_tokens, records)))
        json_lines = "".join(map(json_line, shown)).encode("utf-8", "backslashreplace")
        tokens = [record["tokens"] for record in records if "tokens" in record]
        return cls(shown, json_lines, tokens)

    @classmethod
    def in_group_order(cls, logs: Sequence[Self]) -> Self:
        """Join logs that have different groups of one step, and sort the samples by `group`."""
        samples = [
            sample
            for log in logs
            for sample in zip(log.records, log.json_lines.splitlines(True), log.tokens, strict=True)
        ]
        samples.sort(key=lambda sample: sample[0]["group"])
        records, lines, tokens = zip(*samples, strict=True)
        return cls(list(records), b"".join(lines), list(tokens))

    def with_trainer_logprobs(self, logprobs: np.ndarray) -> Self:
        """Give each sample its part of `logprobs` [sampled tokens], which covers all in order."""
        ends = np.cumsum([len(log.text_lengths) for log in self.tokens])
        parts = zip(self.tokens, np.split(logprobs, ends[:-1]), strict=True)
        return replace(self, tokens=[replace(log, trainer_logprobs=part) for log, part in parts])


Metrics = Mapping[str, float]
Samples = Mapping[str, SampleLog]
"""This maps `train` or `val` to those samples. A step may have both keys, or none."""


class Sink(Protocol):
    """A sink is one place that a run's metrics and samples go to."""

    def log(self, step: int, metrics: Metrics, samples: Samples) -> None: ...

    def rewind(self, step: int) -> None:
        """Forget `step` and all later steps if possible, because a restart will log them again."""

    def close(self, failure: type[BaseException] | None) -> None:
        """Finish the log. `failure` is the type of the error that ended the run, if one did."""


def without_tokens(record: Mapping[str, Any]) -> dict[str, Any]:
    """Return a sample's record without its `TokenLog`, which only a file of its own can hold."""
    return {name: value for name, value in record.items() if name != "tokens"}


def json_line(record: Mapping[str, Any]) -> str:
    """Return `record` as a line of JSON, without `tokens`. A float that is not finite is null."""
    return as_json_text(without_tokens(record), ensure_ascii=False) + "\n"


def sample_files(folder: Path, kind: str, step: int | str) -> tuple[Path, Path]:
    """Return the files for a step's `train` or `val` samples: their records, and their tokens."""
    return folder / f"{kind}_data_step{step}.jsonl", folder / f"{kind}_tokens_step{step}.npz"


class FileSink:
    """This sink appends each step to `metrics.jsonl`, and writes its samples to files beside it.

    The samples are written first, so a step that has its line also has whole files of samples.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._metrics = folder / "metrics.jsonl"
        self._metrics.touch()

    def log(self, step: int, metrics: Metrics, samples: Samples) -> None:
        for kind, sample_log in samples.items():
            records_file, tokens_file = sample_files(self._folder, kind, step)
            records_file.write_bytes(sample_log.json_lines)
            if sample_log.tokens:
                save_token_logs(tokens_file, sample_log.tokens)
        size = self._metrics.stat().st_size
        try:
            with self._metrics.open("a", encoding="utf-8") as file:
                file.write(json_line({"step": step, **metrics}))
        except OSError:
            os.truncate(self._metrics, size)  # A full disk must not leave half a line.
            raise

    def rewind(self, step: int) -> None:
        with self._metrics.open("rb") as lines:
            size = sum(len(line) for line in lines if json.loads(line)["step"] < step)
        os.truncate(self._metrics, size)
        for pattern in sample_files(self._folder, "*", "*"):
            for path in self._folder.glob(pattern.name):
                if int(path.stem.rpartition("step")[2]) >= step:
                    path.unlink()

    def close(self, failure: type[BaseException] | None) -> None:
        """Do nothing: no file stays open between steps."""


class TensorBoardSink:
    """This sink writes the metrics, but no samples, as TensorBoard events."""

    def __init__(self, folder: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._open = partial(SummaryWriter, str(folder))
        self._writer = self._open()

    def log(self, step: int, metrics: Metrics, samples: Samples) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def rewind(self, step: int) -> None:
        self._writer.close()
        self._writer = self._open(purge_step=step)

    def close(self, failure: type[BaseException] | None) -> None:
        self._writer.close()
