"""The places that metrics go to."""

import inspect
import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from nemo_rl.errors import UserError, did_you_mean

Metrics = Mapping[str, float]
Samples = Mapping[str, Sequence[Mapping[str, Any]]]
"""For `train` and `val`, a record of each rollout."""

_TABLE_ROWS = 16


class Sink(Protocol):
    def log(self, step: int, metrics: Metrics, samples: Samples) -> None: ...

    def close(self, failed: bool) -> None: ...


def _json_line(record: Mapping[str, Any]) -> str:
    """JSON has no NaN, so a value that is not finite is written as null."""
    finite = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in record.items()
    }
    return json.dumps(finite, ensure_ascii=False, default=str) + "\n"


class FileSink:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._metrics = (folder / "metrics.jsonl").open("w", encoding="utf-8")

    def log(self, step: int, metrics: Metrics, samples: Samples) -> None:
        for kind, records in samples.items():
            path = self._folder / f"{kind}_data_step{step}.jsonl"
            path.write_text("".join(map(_json_line, records)), "utf-8", "backslashreplace")
        self._metrics.write(_json_line({"step": step, **metrics}))
        self._metrics.flush()

    def close(self, failed: bool) -> None:
        self._metrics.close()


class TensorBoardSink:
    def __init__(self, folder: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(folder))

    def log(self, step: int, metrics: Metrics, samples: Samples) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def close(self, failed: bool) -> None:
        self._writer.close()


class WandbSink:
    def __init__(self, folder: Path, options: Mapping[str, Any], config: dict[str, Any]) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # It goes to a third party.
        import wandb

        known = inspect.signature(wandb.init).parameters
        for key in options.keys() - known:
            raise UserError(f"unknown key logger.wandb.{key}; {did_you_mean(key, known)}")
        try:
            self._run = wandb.init(**{"dir": folder, "config": config, **options})
        except (wandb.Error, ValueError, TypeError) as error:
            raise UserError(
                f"wandb did not start: {error}\nLog in, or set logger.wandb.mode=offline"
            ) from error
        self._table = wandb.Table

    def log(self, step: int, metrics: Metrics, samples: Samples) -> None:
        tables = {}
        for kind, records in samples.items():
            shown = records[:: math.ceil(len(records) / _TABLE_ROWS)]
            # A column holds one type, and answers may be lists or maps.
            rows = [list({**record, "answer": str(record["answer"])}.values()) for record in shown]
            tables[f"rollouts/{kind}"] = self._table(columns=list(records[0]), data=rows)
        self._run.log({**metrics, **tables}, step=step, commit=True)

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))
