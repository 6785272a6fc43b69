"""This module is the HTTP server that agents call. It runs on the event loop of the rollouts."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from aiohttp import web
from aiohttp.typedefs import Handler

from nemo_rl.files import allow_many_open_files
from nemo_rl.rollouts.endpoint import MODEL
from nemo_rl.rollouts.endpoint.errors import ApiError, unknown_key
from nemo_rl.rollouts.endpoint.requests import read_request
from nemo_rl.rollouts.endpoint.responses import chat_completion, event_stream
from nemo_rl.rollouts.endpoint.session import Session, warner
from nemo_rl.rollouts.episode import Episode

MAX_BODY_BYTES = 8 * 2**20
_BACKLOG = 4096  # Every episode may connect at the same moment.
_MODEL_CARD = {"id": MODEL, "object": "model", "created": 0, "owned_by": "nemo-rl"}


class Endpoint:
    """The endpoint listens on a free port of `host`, from now until its event loop is closed."""

    def __init__(self, host: str) -> None:
        allow_many_open_files()
        is_ipv6 = ":" in host
        family = socket.AF_INET6 if is_ipv6 else socket.AF_INET
        listener = socket.create_server((host, 0), family=family, backlog=_BACKLOG)
        port = listener.getsockname()[1]
        self.base_url = f"http://[{host}]:{port}/v1" if is_ipv6 else f"http://{host}:{port}/v1"
        self._sessions: dict[str, Session] = {}
        self._warn = warner()
        self._serving = asyncio.create_task(self._serve(listener))

    @contextmanager
    def session(self, episode: Episode) -> Iterator[Session]:
        """Give an episode a key, which is accepted only inside the `with`."""
        session = Session(episode, self._warn)
        self._sessions[session.api_key] = session
        try:
            yield session
        finally:
            del self._sessions[session.api_key]

    async def _serve(self, listener: socket.socket) -> None:
        app = web.Application(middlewares=[self._guard], client_max_size=MAX_BODY_BYTES)
        app.router.add_post("/v1/chat/completions", self._chat_completions)
        app.router.add_get("/v1/models", _models)
        app.router.add_get(f"/v1/models/{MODEL}", _model)
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=1)
        with listener:
            await runner.setup()
            try:
                await web.SockSite(runner, listener, backlog=_BACKLOG).start()
                await asyncio.Future()
            finally:
                await runner.cleanup()

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Refuse an unknown key before reading the body, and give every error OpenAI's shape."""
        try:
            self._session_of(request)
            return await handler(request)
        except web.HTTPRequestEntityTooLarge:
            message = f"the request is larger than {MAX_BODY_BYTES // 2**20} MiB; shorten it"
            error = ApiError(message, "request_too_large", status=413)
        except (web.HTTPNotFound, web.HTTPMethodNotAllowed):
            message = (
                f"{request.method} {request.raw_path:.100} is not served; have the agent use the "
                "Chat Completions API, which is POST /v1/chat/completions"
            )
            error = ApiError(message, "unknown_url", status=404)
        except ApiError as refusal:
            error = refusal
        headers = {"x-should-retry": "false"}
        return web.json_response(error.body, status=error.status, headers=headers)

    def _session_of(self, request: web.Request) -> Session:
        scheme, _, key = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer" or key not in self._sessions:
            raise unknown_key()
        return self._sessions[key]

    async def _chat_completions(self, request: web.Request) -> web.Response:
        """Answer a call. A stream starts once its reply is whole, so any error has a status."""
        asked = read_request(await request.read())
        session = self._session_of(request)  # The episode may have ended while the body arrived.
        answer = chat_completion(await session.complete(asked))
        if not asked.stream:
            return web.json_response(answer)
        events = event_stream(answer, bool(asked.stream_options.include_usage))
        return web.Response(text=events, content_type="text/event-stream")


async def _models(_: web.Request) -> web.Response:
    return web.json_response({"object": "list", "data": [_MODEL_CARD]})


async def _model(_: web.Request) -> web.Response:
    return web.json_response(_MODEL_CARD)
