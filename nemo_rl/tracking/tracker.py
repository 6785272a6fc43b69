"""A run's log folder, and all of its sinks behind one call."""

import re
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Self

from nemo_rl.checkpoint.disk import writing
from nemo_rl.config.load import to_yaml
from nemo_rl.config.schema import Config
from nemo_rl.files import make_folder
from nemo_rl.redaction import without_known_secrets, without_secrets
from nemo_rl.tracking.console import ConsoleSink
from nemo_rl.tracking.sinks import FileSink, Metrics, Samples, Sink, TensorBoardSink
from nemo_rl.tracking.wandb_sink import WandbSink


def _next_experiment(root: Path) -> Path:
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
    def __init__(self, config: Config, last_step: int, run_id: str, resumed: bool) -> None:
        logger = config.logger
        self.folder = _next_experiment(make_folder(logger.log_dir, "logger.log_dir"))
        with writing(self.folder):
            (self.folder / "config.yaml").write_text(to_yaml(config), encoding="utf-8")
        self._sinks: list[Sink] = [
            FileSink(self.folder),
            ConsoleSink(last_step, logger.num_val_samples_to_print),
        ]
        if logger.tensorboard_enabled:
            events = logger.tensorboard.log_dir or self.folder / "tensorboard"
            self._sinks.append(TensorBoardSink(make_folder(events, "logger.tensorboard.log_dir")))
        if logger.wandb_enabled:
            shown = without_secrets(config.model_dump(mode="json"))
            self._sinks.append(WandbSink(self.folder, logger.wandb, shown, run_id, resumed))

    def log(self, step: int, metrics: Metrics, samples: Samples) -> None:
        # A tool's error, and so an observation, can quote the key that the tool was given.
        samples = without_known_secrets({kind: list(records) for kind, records in samples.items()})
        for sink in self._sinks:
            # Ctrl-C also ends a `tee` that we print to, and the step must still be saved.
            with writing(self.folder), suppress(BrokenPipeError):
                sink.log(step, metrics, samples)

    def rewind(self, step: int) -> None:
        for sink in self._sinks:
            sink.rewind(step)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        for sink in self._sinks:
            with suppress(OSError):  # `log` has reported a full disk.
                sink.close(failure)
