"""This module speaks OpenEnv's protocol, in which each WebSocket is a session of its own."""

import asyncio
import json
import time
from contextlib import suppress
from typing import Any, Self

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed

_MOST_MESSAGE_BYTES = 100 * 2**20  # OpenEnv's own client has this limit.
_LONGEST_PAUSE = 1.0


class ServerError(Exception):
    """The server answered with an error."""

    def __init__(self, data: dict[str, Any]) -> None:
        code = data.get("code")
        self.limit: int | None = data["max_sessions"] if code == "CAPACITY_REACHED" else None
        """If the error is that the server is full, it holds this many sessions."""
        self.session_goes_on = code in ("INVALID_JSON", "VALIDATION_ERROR", "EXECUTION_ERROR")
        problems = [
            f"{'.'.join(map(str, error['loc']))}: {error['msg']}"
            for error in data.get("errors", [])
        ]
        super().__init__("; ".join(problems) or data.get("message"))


class Session:
    """A session holds one instance of the server's environment."""

    def __init__(self, socket: ClientConnection) -> None:
        self._socket = socket
        self._is_waiting = False

    @classmethod
    async def open(cls, url: str) -> Self:
        """Connect to the server at `url`. If it is full, the first request says so."""
        # A server that is busy with a long step may not answer a ping.
        address = f"ws{url.removeprefix('http')}/ws"
        return cls(await connect(address, max_size=_MOST_MESSAGE_BYTES, ping_interval=None))

    async def request(self, kind: str, data: dict[str, Any] | None = None) -> dict[str, Any]:
        """Send a message, and return the data of the answer or raise ServerError."""
        message = json.dumps({"type": kind} if data is None else {"type": kind, "data": data})
        self._is_waiting = True
        with suppress(ConnectionClosed):  # A server that refuses a session says why, and hangs up.
            await self._socket.send(message)
        answer = json.loads(await self._socket.recv())
        self._is_waiting = False
        if answer["type"] == "error":
            raise ServerError(answer["data"])
        return dict(answer["data"])

    async def close(self) -> None:
        """End the session. Unless a request is unanswered, wait until the server has room again."""
        try:
            if not self._is_waiting:
                with suppress(ConnectionClosed):
                    await self._socket.send(json.dumps({"type": "close"}))
                await self._socket.wait_closed()
        finally:
            await self._socket.close()


async def begin_session(
    url: str, kind: str, data: dict[str, Any], patience: float
) -> tuple[Session, dict[str, Any]]:
    """Return a new session and the answer to its first request, once the server has room.

    After `patience` seconds, this raises the ServerError that says that the server is full.
    """
    deadline, pause = time.monotonic() + patience, 0.02
    while True:
        session = await Session.open(url)
        try:
            return session, await session.request(kind, data)
        except BaseException as error:
            await session.close()
            is_full = isinstance(error, ServerError) and error.limit is not None
            if not is_full or time.monotonic() + pause > deadline:
                raise
        await asyncio.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
