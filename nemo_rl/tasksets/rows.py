"""This module reads a taskset's tasks as the rows of a source."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from nemo_rl.config.ecosystem import VerifiersConfig
from nemo_rl.errors import UserError
from nemo_rl.tasksets.process import Program


def task_rows(key: str, config: VerifiersConfig) -> Iterator[dict[str, Any]]:
    """Yield a row for each task, with its data in the column `task`. `key` names `config`."""
    try:
        with closing(Program(config, Path.cwd())) as program:
            while "task" in (message := program.receive()):
                yield message
    except UserError as error:
        raise UserError(f"{key}: {error}") from None
