"""This module defines the agent that `env.NAME.verifiers` runs."""

import json
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nemo_rl.config.ecosystem import VerifiersConfig
from nemo_rl.tasksets.process import Program


class TasksetError(Exception):
    """An episode of the taskset has failed."""


class TasksetAgent:
    """Building this starts the program, which all the episodes that are then forked will share.

    The policy gets `max_turns` replies, and the program is restarted if it freezes for `seconds`.
    """

    def __init__(
        self, config: VerifiersConfig, folder: Path, max_turns: int, seconds: float
    ) -> None:
        self._channel, theirs = socket.socketpair()
        with theirs:
            self._program = Program(
                config, folder, channel=theirs.fileno(), max_turns=max_turns, seconds=seconds
            )
        self._program.receive()

    def __call__(self, base_url: str, api_key: str, model: str, row: Mapping[str, Any]) -> Any:
        """Play the row's task. If this process is killed, the program sees it and stops too."""
        request = {"task": row["task"], "base_url": base_url, "api_key": api_key, "model": model}
        connection, theirs = socket.socketpair()
        try:
            with connection, connection.makefile() as answers:
                with theirs:
                    socket.send_fds(self._channel, [b"."], [theirs.fileno()])
                connection.sendall(f"{json.dumps(request)}\n".encode())
                answer = json.loads(answers.readline())
        except (ConnectionError, json.JSONDecodeError):
            raise TasksetError("the taskset's Python crashed or froze during the episode") from None
        if "error" in answer:
            raise TasksetError(answer["error"])
        return answer["result"]

    def close(self) -> None:
        """Have the program stop, and wait for it. In a run, its keeper kills it instead."""
        self._channel.close()
        self._program.wait()
