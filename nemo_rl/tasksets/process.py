"""This module starts `program.py` in the taskset's Python, and reads what it writes."""

import json
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any

from nemo_rl.config.ecosystem import VerifiersConfig
from nemo_rl.errors import UserError
from nemo_rl.files import expanded

_PROGRAM = Path(__file__).with_name("program.py")


class Program:
    """This is one process of the program, which lists the tasks, or with `playing` plays them.

    A relative `config.python` starts at `folder`.
    """

    def __init__(self, config: VerifiersConfig, folder: Path, **playing: Any) -> None:
        try:
            # `-P` keeps the modules beside the program from hiding those of the taskset.
            self._process = subprocess.Popen(
                [folder / expanded(config.python), "-P", _PROGRAM],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                pass_fds=[playing["channel"]] if playing else [],
                cwd=folder,
                text=True,
            )
        except OSError as error:
            raise UserError(
                f"python={config.python} cannot be run ({error.strerror}); name the bin/python of "
                "the virtual environment that has verifiers"
            ) from None
        assert self._process.stdin
        with suppress(BrokenPipeError), self._process.stdin as pipe:  # `receive` would say why.
            json.dump(config.model_dump(mode="json") | playing, pipe)

    def receive(self) -> dict[str, Any]:
        """Wait for the next message. Raise UserError if the program has ended, or has to."""
        assert self._process.stdout
        if not (line := self._process.stdout.readline()):
            raise UserError(f"the taskset's Python ended with status {self._process.wait()}")
        try:
            message: dict[str, Any] = json.loads(line)
        except ValueError:
            raise UserError(f"the taskset's Python printed {line[:200]!r} as it started") from None
        if "error" in message:
            raise UserError(message["error"])
        return message

    def wait(self) -> None:
        with self._process:
            self._process.wait()

    def close(self) -> None:
        with self._process:
            self._process.kill()
