"""This sink sends metrics and samples to Weights & Biases.

It calls wandb from a thread of its own, because `wandb.init` waits for the server and training must
not. It also starts wandb a second time if wandb's helper process, wandb-core, dies. Slurm sends
SIGTERM to every process of a job, and wandb-core 0.32 then exits, and loses the steps that it has
not yet uploaded. Starting wandb-core with the signal blocked or ignored does not help, since it is
written in Go, whose runtime undoes both.
"""

import inspect
import json
import logging
import math
import os
import sys
import threading
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from nemo_rl.errors import UserError, did_you_mean
from nemo_rl.redaction import redact_assignments, without_secrets
from nemo_rl.tracking.sinks import Metrics, Samples

log = logging.getLogger(__name__)

_Rows = list[dict[str, Any]]
_Step = tuple[int, Metrics, Mapping[str, _Rows]]

_TABLE_ROWS = 16
# If wandb is restarted, it is sent this many recent steps again, as it may not have uploaded them.
_STEPS_KEPT = 64
_REFUSAL_SECONDS = 10  # wandb reports a bad setting or a missing login within this time.
_UPLOAD_SECONDS = 60


def _import_wandb() -> Any:
    # On import, wandb hooks the current streams to upload what is written to them. It must get the
    # real streams, which only ever see text that has been redacted.
    with redirect_stdout(sys.__stdout__), redirect_stderr(sys.__stderr__):
        import wandb
    return wandb


@contextmanager
def _wandb_session() -> Iterator[Any]:
    """Prepare this process for wandb, and yield the module.

    This turns wandb's error reports off unless WANDB_ERROR_REPORTING is set, and redacts
    `sys.argv`, which wandb uploads. Both changes are undone on exit. wandb-core is then stopped
    too, unless WANDB_SERVICE shows that it was already running for the program that called us.
    """
    with ExitStack() as cleanup:
        if "WANDB_ERROR_REPORTING" not in os.environ:
            os.environ["WANDB_ERROR_REPORTING"] = "false"  # The reports go to a third party.
            cleanup.callback(os.environ.pop, "WANDB_ERROR_REPORTING", None)
        cleanup.callback(setattr, sys, "argv", sys.argv)
        sys.argv = [*sys.argv[:1], *map(redact_assignments, sys.argv[1:])]  # wandb uploads it.
        wandb = _import_wandb()
        if "WANDB_SERVICE" not in os.environ:  # If it is set, our caller owns wandb-core.
            cleanup.callback(_tear_down, wandb)
        yield wandb


def _tear_down(wandb: Any) -> None:
    """Stop wandb-core. If it has died already, wandb raises an error or calls `sys.exit`."""
    with suppress(Exception, SystemExit):
        wandb.teardown()


class WandbSink:
    """This sink queues each step, and its thread passes the steps on to one wandb run.

    Of a step's training samples, and of its validation samples, it sends at most `_TABLE_ROWS`
    evenly spaced ones.
    """

    def __init__(
        self, folder: Path, options: Mapping[str, Any], config: Any, run_id: str, resumed: bool
    ) -> None:
        """Start wandb, and refuse the settings or the login if it rejects them promptly.

        `options` is `logger.wandb`, and `config` is the run's config without its secrets.
        """
        self._options: dict[str, Any] = {
            "dir": folder,
            "config": config,
            "id": os.environ.get("WANDB_RUN_ID") or run_id,
        }
        if resumed:
            self._options["resume"] = "allow"
        self._options |= options
        if "config" in options:  # The user's config replaces ours, so it is redacted like ours.
            key = ("logger", "wandb", "config")
            self._options["config"] = without_secrets(options["config"], key)
        self._queue: SimpleQueue[_Step | None] = SimpleQueue()  # None means that the run is over.
        self._recent: deque[_Step] = deque(maxlen=_STEPS_KEPT)
        self._run_failed = False
        self._refusal: Exception | None = None
        self._past_start = threading.Event()

        with ExitStack() as session:
            self._wandb = session.enter_context(_wandb_session())
            known = inspect.signature(self._wandb.init).parameters
            if unknown := sorted(options.keys() - known):
                hint = did_you_mean(unknown[0], known)
                raise UserError(f"unknown key logger.wandb.{unknown[0]}; {hint}")
            self._thread = threading.Thread(
                target=self._serve, args=(session.pop_all(),), name="wandb", daemon=True
            )
        self._thread.start()
        if self._past_start.wait(_REFUSAL_SECONDS) and self._refusal:
            self._thread.join()
            raise UserError(
                f"wandb did not start: {self._refusal}\nLog in, or set logger.wandb.mode=offline"
            )
        self._past_start.set()

    def log(self, step: int, metrics: Metrics, samples: Samples) -> None:
        if self._thread.is_alive():
            shown = {kind: _table_rows(sample_log.records) for kind, sample_log in samples.items()}
            self._queue.put((step, metrics, shown))

    def rewind(self, step: int) -> None:
        """Do nothing: wandb cannot take a step back, so it keeps the step's first values."""

    def close(self, failure: type[BaseException] | None) -> None:
        self._run_failed = failure is not None
        self._queue.put(None)
        if failure is not KeyboardInterrupt:
            self._thread.join()

    def _serve(self, session: ExitStack) -> None:
        with session:
            for outcome in ("starts once more", "gets no more steps"):
                try:
                    return self._upload()
                except Exception as error:
                    log.warning("wandb failed, and %s: %r", outcome, error)
                    self._options["resume"] = "allow"
                    _tear_down(self._wandb)

    def _upload(self) -> None:
        """Start a wandb run, send it the recent and new steps that it lacks, and finish it."""
        run = self._start_run()
        self._past_start.set()
        if run is None:
            return
        try:
            next_step = run.step if run.resumed else 0
            for step, metrics, samples in self._steps_to_send():
                if step >= next_step:
                    run.log({**metrics, **self._tables(samples)}, step=step, commit=True)
                    next_step = step + 1
            run.finish(exit_code=int(self._run_failed))
        except Exception:
            # If wandb-core is dead, wandb 0.32's `finish` and `teardown` both fail before they
            # unhook the console, and every later print would log an error. Nothing public unhooks.
            run._console_stop()
            raise

    def _steps_to_send(self) -> Iterator[_Step]:
        """Yield the recent steps again, and then new steps as they come.

        There are recent steps only when wandb has been started again after a failure, which may
        have lost them.
        """
        yield from list(self._recent)
        for step in iter(self._queue.get, None):
            self._recent.append(step)
            yield step
        self._queue.put(None)  # If `finish` fails, the second start must also see the end.

    def _start_run(self) -> Any:
        """Start a wandb run and return it. If wandb fails to start online, the run is offline.

        The exception is that wandb rejects the user's settings or login while `__init__` is still
        waiting for it. This then returns None, and `__init__` raises the error.
        """
        wandb = self._wandb
        try:
            settings = {"finish_timeout": _UPLOAD_SECONDS, **(self._options.get("settings") or {})}
            self._options["settings"] = settings
            return wandb.init(**self._options)
        except Exception as error:
            is_users_mistake = isinstance(error, wandb.errors.UsageError | ValueError | TypeError)
            if is_users_mistake and not self._past_start.is_set():
                self._refusal = error
                return None
            log.warning("wandb did not start, so it logs offline, for `wandb sync`: %r", error)
        _tear_down(wandb)
        return wandb.init(**self._options | {"mode": "offline"})

    def _tables(self, samples: Mapping[str, _Rows]) -> dict[str, Any]:
        return {f"rollouts/{kind}": self._table(rows) for kind, rows in samples.items()}

    def _table(self, rows: _Rows) -> Any:
        # Samples of two environments may have different rewards, and so different columns.
        columns = list(dict.fromkeys(name for row in rows for name in row))
        data = [[row.get(name) for name in columns] for row in rows]
        return self._wandb.Table(columns=columns, data=data)


def _table_rows(records: Sequence[dict[str, Any]]) -> _Rows:
    return list(map(_table_row, records[:: math.ceil(len(records) / _TABLE_ROWS)]))


def _table_row(record: dict[str, Any]) -> dict[str, Any]:
    """Flatten a sample's record, because a wandb column holds values of only one type.

    The answer, which may be anything, becomes text, and a list becomes JSON. Each entry of a map
    gets a column of its own, such as `rewards/format`.
    """
    row: dict[str, Any] = {}
    for name, value in (record | {"answer": str(record["answer"])}).items():
        if isinstance(value, dict):
            row |= {f"{name}/{key}": entry for key, entry in value.items()}
        elif isinstance(value, list):
            row[name] = json.dumps(value, ensure_ascii=False)
        else:
            row[name] = value
    return row
