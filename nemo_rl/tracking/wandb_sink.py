"""Weights & Biases, from a thread of its own, so that training never waits for its server."""

import inspect
import logging
import math
import os
import sys
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from nemo_rl.errors import UserError, did_you_mean
from nemo_rl.redaction import redact_assignments, without_secrets
from nemo_rl.tracking.sinks import Metrics, Samples

log = logging.getLogger(__name__)

_Entry = tuple[int, Metrics, Samples]

_TABLE_ROWS = 16
_STEPS_KEPT = 64
_REFUSAL_SECONDS = 10  # A bad setting or a missing login shows within this.
_UPLOAD_SECONDS = 60


def _import_wandb() -> Any:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # It goes to a third party.
    # It uploads the command line, and what is written to the streams that it finds on import.
    sys.argv[1:] = map(redact_assignments, sys.argv[1:])
    with redirect_stdout(sys.__stdout__), redirect_stderr(sys.__stderr__):
        import wandb
    return wandb


class WandbSink:
    def __init__(
        self, folder: Path, options: Mapping[str, Any], config: Any, run_id: str, resumed: bool
    ) -> None:
        self._wandb = _import_wandb()
        known = inspect.signature(self._wandb.init).parameters
        for key in options.keys() - known:
            raise UserError(f"unknown key logger.wandb.{key}; {did_you_mean(key, known)}")
        ours = {"dir": folder, "config": config, "id": os.environ.get("WANDB_RUN_ID") or run_id}
        self._options: dict[str, Any] = (
            ours | ({"resume": "allow"} if resumed else {}) | dict(options)
        )
        if "config" in options:  # It takes the place of ours, and is uploaded as ours would be.
            place = ("logger", "wandb", "config")
            self._options["config"] = without_secrets(options["config"], place)
        self._steps: SimpleQueue[_Entry | None] = SimpleQueue()
        self._recent: deque[_Entry] = deque(maxlen=_STEPS_KEPT)
        self._failed = False
        self._refusal: Exception | None = None
        self._has_begun = threading.Event()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()
        if self._has_begun.wait(_REFUSAL_SECONDS) and self._refusal:
            raise UserError(
                f"wandb did not start: {self._refusal}\nLog in, or set logger.wandb.mode=offline"
            )
        self._has_begun.set()

    def log(self, step: int, metrics: Metrics, samples: Samples) -> None:
        if self._thread.is_alive():
            shown = {kind: it[:: math.ceil(len(it) / _TABLE_ROWS)] for kind, it in samples.items()}
            self._steps.put((step, metrics, shown))

    def rewind(self, step: int) -> None:
        """wandb cannot take a step back, so it keeps what it was first told."""

    def close(self, failure: type[BaseException] | None) -> None:
        self._failed = failure is not None
        self._steps.put(None)
        if failure is not KeyboardInterrupt:
            self._thread.join()

    def _serve(self) -> None:
        # Slurm's SIGTERM also ends wandb's own process, with the steps that it had not yet sent.
        for outcome in ("starts once more", "gets no more steps"):
            try:
                return self._upload()
            except Exception as error:
                log.warning("wandb failed, and %s: %r", outcome, error)
                self._options["resume"] = "allow"
                with suppress(Exception):
                    self._wandb.teardown()

    def _upload(self) -> None:
        run = self._begin()
        self._has_begun.set()
        if run is None:
            return
        next_step = run.step if run.resumed else 0
        for step, metrics, samples in self._unsent():
            if step >= next_step:
                tables = {f"rollouts/{kind}": self._table(it) for kind, it in samples.items()}
                run.log({**metrics, **tables}, step=step, commit=True)
                next_step = step + 1
        run.finish(exit_code=int(self._failed))

    def _unsent(self) -> Iterator[_Entry]:
        yield from [*self._recent]
        for entry in iter(self._steps.get, None):
            self._recent.append(entry)
            yield entry
        self._steps.put(None)

    def _begin(self) -> Any:
        wandb = self._wandb
        try:
            settings = {"finish_timeout": _UPLOAD_SECONDS, **(self._options.get("settings") or {})}
            self._options["settings"] = settings
            return wandb.init(**self._options)
        except Exception as error:
            mistakes = wandb.errors.UsageError, ValueError, TypeError
            if isinstance(error, mistakes) and not self._has_begun.is_set():
                self._refusal = error
                return None
            log.warning("wandb did not start, so it logs offline, for `wandb sync`: %r", error)
        wandb.teardown()
        return wandb.init(**self._options | {"mode": "offline"})

    def _table(self, records: Any) -> Any:
        # A column holds one type, and answers may be lists or maps.
        rows = [list({**record, "answer": str(record["answer"])}.values()) for record in records]
        return self._wandb.Table(columns=list(records[0]), data=rows)
