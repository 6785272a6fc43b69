"""This module asks an OpenEnv server what it accepts, once, before any model loads."""

import asyncio
from collections.abc import Collection
from typing import Any, NamedTuple

import httpx
from websockets.exceptions import WebSocketException

from nemo_rl.cluster.event_loop import background_loop
from nemo_rl.config.ecosystem import OpenEnvConfig
from nemo_rl.environments.openenv.session import ServerError, Session, begin_session
from nemo_rl.environments.openenv.texts import ActionFormat, action_fields
from nemo_rl.errors import UserError, did_you_mean

_MCP_ACTIONS = ("Action", "CallToolAction", "ListToolsAction")
"""A server takes MCP's actions if its action class is one of these."""
_SESSIONS_AT_ONCE = 16


class Survey(NamedTuple):
    """This is what a run must know of a server."""

    actions: ActionFormat
    capacity: int
    """The server holds this many sessions, or more if this is all that the run wants."""


def survey(key: str, config: OpenEnvConfig, wanted: int, seconds: float) -> Survey:
    """Learn the server's actions, and whether it holds `wanted` sessions, or raise UserError.

    `key` names `config` in errors, and each exchange may take `seconds`.
    """
    with background_loop() as loop:  # The caller's thread may be running a loop, as in a notebook.
        return loop.start(_survey(key, config, wanted, seconds)).result()


async def _survey(key: str, config: OpenEnvConfig, wanted: int, seconds: float) -> Survey:
    try:
        async with httpx.AsyncClient(timeout=seconds) as client:
            response = await client.get(f"{config.url}/schema")
        schemas = response.raise_for_status().json()
        actions = _format_of(key, config, schemas) or await _format_of_tools(config.url, seconds)
        return Survey(actions, await _capacity(config.url, wanted, seconds))
    except ServerError as error:
        raise UserError(f"{key}.url={config.url} answered with an error: {error}") from None
    except (httpx.HTTPError, WebSocketException, OSError, ValueError, KeyError, TypeError) as error:
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise UserError(
            f"{key}.url={config.url} does not answer at /schema and /ws as an OpenEnv server does "
            f"({cause}); start the server, or correct the address"
        ) from None


def _format_of(key: str, config: OpenEnvConfig, schemas: dict[str, Any]) -> ActionFormat | None:
    """Check the fields that the config names, and return the format, or None if it is MCP's."""
    action = schemas["action"]
    observations = (schemas["observation"], schemas.get("reset_observation") or {})
    observed = {name for schema in observations for name in schema.get("properties", {})}
    for name in config.observation_fields or []:
        _check_field(f"{key}.observation_fields", name, observed - {"reward", "done"})
    if config.action_field:
        _check_field(f"{key}.action_field", config.action_field, action_fields(action))
        if others := sorted(set(action.get("required", [])) - {config.action_field}):
            raise UserError(
                f"{key}.action_field={config.action_field} is not enough for an action, which also "
                f"needs {', '.join(others)}; set it to null, so that the model writes JSON"
            )
        return ActionFormat(text_field=config.action_field)
    own_fields = action_fields(action).keys() - {"type", "tool_name", "arguments"}
    is_mcp = action.get("title") in _MCP_ACTIONS and not own_fields
    return None if is_mcp else ActionFormat.of_schema(action)


def _check_field(key: str, name: str, fields: Collection[str]) -> None:
    if name not in fields:
        raise UserError(f"{key}: the server has no field {name}; {did_you_mean(name, fields)}")


async def _format_of_tools(url: str, seconds: float) -> ActionFormat:
    async with asyncio.timeout(2 * seconds):
        session, result = await begin_session(url, "step", {"type": "list_tools"}, seconds)
        await session.close()
    return ActionFormat.of_tools(result["observation"]["tools"])


async def _capacity(url: str, wanted: int, seconds: float) -> int:
    """Open up to `wanted` sessions, since a server tells its limit only when it refuses one."""
    sessions: list[Session] = []

    async def limit_if_refused() -> int | None:
        sessions.append(session := await Session.open(url))
        try:
            await session.request("state")
        except ServerError as error:
            if error.limit is None and not error.session_goes_on:
                raise
            return error.limit
        return None

    try:
        while len(sessions) < wanted:
            count = min(_SESSIONS_AT_ONCE, wanted - len(sessions))
            async with asyncio.timeout(seconds):
                limits = await asyncio.gather(*(limit_if_refused() for _ in range(count)))
            if any(limits):
                return min(wanted, *filter(None, limits))
        return wanted
    finally:
        async with asyncio.timeout(seconds):
            await asyncio.gather(*(session.close() for session in sessions))
