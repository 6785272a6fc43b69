"""This module starts `program.py` in the taskset's Python, and exchanges messages with it."""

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
    """This is one process of the program. A relative `config.python` starts at `folder`."""

    def __init__(self, command: str, config: VerifiersConfig, folder: Path) -> None:
        python = folder / expanded(config.python)
        try:
            # `-P` keeps the modules beside the program from hiding those of the taskset.
            self._process = subprocess.Popen(
                [python, "-P", _PROGRAM, command],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                cwd=folder,
                text=True,
            )
        except OSError as error:
            raise UserError(
                f"python={config.python} cannot be run ({error.strerror}); name the bin/python of "
                "the virtual environment that has verifiers"
            ) from None
        self.send(config.model_dump(mode="json"))

    def send(self, message: dict[str, Any]) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):  # If it has ended, `receive` says so.
            print(json.dumps(message), file=self._process.stdin, flush=True)

    def receive(self) -> dict[str, Any]:
        """Wait for the next message. Raise UserError if the program has ended, or has to."""
        assert self._process.stdout
        if not (line := self._process.stdout.readline()):
            raise UserError(f"the taskset's Python ended with status {self._process.wait()}")
        try:
            message: dict[str, Any] = json.loads(line)
        except ValueError:
            raise UserError(f"the taskset's Python printed {line[:200]!r} as it started") from None
        if message.keys() == {"error"}:
            raise UserError(message["error"])
        return message

    def close(self) -> None:
        with suppress(BrokenPipeError), self._process:
            self._process.kill()
