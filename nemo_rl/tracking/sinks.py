"""The places that metrics go to."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Protocol

Metrics = Mapping[str, float]
Samples = Mapping[str, Sequence[Mapping[str, Any]]]
"""For `train` and `val`, a record of each rollout."""


class Sink(Protocol):
    def log(self, step: int, metrics: Metrics, samples: Samples) -> None: ...

    def rewind(self, step: int) -> None:
        """`step` and all later ones will be logged again."""

    def close(self, failure: type[BaseException] | None) -> None: ...


def _json_line(record: Mapping[str, Any]) -> str:
    """JSON has no NaN, so a value that is not finite is written as null."""
    finite = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in record.items()
    }
    return json.dumps(finite, ensure_ascii=False, default=str) + "\n"


class FileSink:
    def __init__(self, folder: Path) -> None:
        self._folder, self._metrics = folder, folder / "metrics.jsonl"
        self._metrics.touch()

    def log(self, step: int, metrics: Metrics, samples: Samples) -> None:
        for kind, records in samples.items():
            path = self._folder / f"{kind}_data_step{step}.jsonl"
            path.write_text("".join(map(_json_line, records)), "utf-8", "backslashreplace")
        size = self._metrics.stat().st_size
        try:
            with self._metrics.open("a", encoding="utf-8") as file:
                file.write(_json_line({"step": step, **metrics}))
        except OSError:
            os.truncate(self._metrics, size)  # A full disk leaves no half line.
            raise

    def rewind(self, step: int) -> None:
        with self._metrics.open("rb") as lines:
            size = sum(len(line) for line in lines if json.loads(line)["step"] < step)
        os.truncate(self._metrics, size)
        for path in self._folder.glob("*_data_step*.jsonl"):
            if int(path.stem.rpartition("step")[2]) >= step:
                path.unlink()

    def close(self, failure: type[BaseException] | None) -> None:
        """No file is left open."""


class TensorBoardSink:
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
