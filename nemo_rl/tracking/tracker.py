"""This module creates a run's log folder, and passes each step on to every sink."""

import re
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Self

from nemo_rl.checkpoint.disk import writing
from nemo_rl.config.base_run import Config
from nemo_rl.config.load import to_yaml
from nemo_rl.files import make_folder
from nemo_rl.redaction import without_secrets
from nemo_rl.tracking.console import ConsoleSink
from nemo_rl.tracking.sinks import FileSink, Metrics, Samples, Sink, TensorBoardSink
from nemo_rl.tracking.wandb_sink import WandbSink


def _next_experiment(root: Path) -> Path:
    """Create the `exp_NNN` folder that follows the highest one in `root`, and return it."""
    taken = (re.fullmatch(r"exp_(\d+)", path.name) for path in root.iterdir())
    numbers = count(max((int(match[1]) for match in taken if match), default=0) + 1)
    while True:
        folder = root / f"exp_{next(numbers):03d}"
        try:
            folder.mkdir()
        except FileExistsError:
            continue  # Another run took the number just now.
        return folder


class Tracker:
    """A tracker saves the run's config in a new log folder, and owns the sinks that are enabled.

    It is a context manager, which closes the sinks on exit.
    """

    def __init__(self, config: Config, last_step: int, run_id: str, resumed: bool) -> None:
        logger = config.logger
        self.folder = _next_experiment(make_folder(logger.log_dir, "logger.log_dir"))
        with writing(self.folder):
            (self.folder / "config.yaml").write_text(to_yaml(config), encoding="utf-8")
        has_reference = "reference" in config.frozen_models
        self._sinks: list[Sink] = [
            FileSink(self.folder),
            ConsoleSink(last_step, logger.num_val_samples_to_print, has_reference),
        ]
        if logger.tensorboard_enabled:
            events = logger.tensorboard.log_dir or self.folder / "tensorboard"
            self._sinks.append(TensorBoardSink(make_folder(events, "logger.tensorboard.log_dir")))
        if logger.wandb_enabled:
            shown = without_secrets(config.model_dump(mode="json"))
            self._sinks.append(WandbSink(self.folder, logger.wandb, shown, run_id, resumed))

    def log(self, step: int, metrics: Metrics, samples: Samples) -> None:
        """Send one step to every sink."""
        for sink in self._sinks:
            # A broken pipe is ignored: Ctrl-C also ends a `tee`, and the step must still be saved.
            with writing(self.folder), suppress(BrokenPipeError):
                sink.log(step, metrics, samples)

    def rewind(self, step: int) -> None:
        """Forget `step` and all later steps, because a restart will log them again.

        The console and wandb cannot forget, and keep what they have.
        """
        for sink in self._sinks:
            sink.rewind(step)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        for sink in self._sinks:
            with suppress(OSError):  # If the disk is full, `log` has already reported it.
                sink.close(failure)
