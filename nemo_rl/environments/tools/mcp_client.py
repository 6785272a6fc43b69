"""This module takes tools from an MCP server, through the official SDK.

It runs in a worker process, which holds one connection for its whole life. If the connection is
lost, the worker ends, so that its pool connects again and repeats the calls that were open. A
server that was started here is killed with the worker.
"""

import asyncio
import json
import os
import threading
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

import httpx2
from jsonschema.validators import validator_for
from mcp import Client, StdioServerParameters, types
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from referencing import Registry

from nemo_rl.config.mcp import McpServerConfig
from nemo_rl.environments.failures import excerpt
from nemo_rl.environments.tools.types import Arguments, Tool, ToolResult
from nemo_rl.errors import UserError, did_you_mean


def load_server(key: str, config: McpServerConfig, folder: Path) -> list[Tool]:
    """Connect to the server at the config's `key`, and return its tools.

    A worker loads before it has an event loop, so the connection gets a thread of its own.
    """
    listed: Future[list[Tool]] = Future()
    connection = _hold_connection(config, folder, listed)
    threading.Thread(target=asyncio.run, args=(connection,), daemon=True).start()
    try:
        tools = {tool.name: tool for tool in listed.result(config.startup_timeout_seconds)}
    except TimeoutError:
        raise UserError(
            f"{key} did not list its tools within {config.startup_timeout_seconds:g} s; check that "
            "it is an MCP server, or raise its startup_timeout_seconds"
        ) from None
    except Exception as error:
        cause = excerpt(f"{type(error).__name__}: {error}")
        check = "its url and headers" if config.url else "that its command starts an MCP server"
        raise UserError(f"{key} did not list its tools ({cause}); check {check}") from None
    if not tools:
        raise UserError(f"{key} has no tools; remove it")
    if unknown := [name for name in config.tools if name not in tools]:
        raise UserError(f"{key} has no tool {unknown[0]!r}; {did_you_mean(unknown[0], tools)}")
    return [tools[name] for name in config.tools or tools]


async def _hold_connection(
    config: McpServerConfig, folder: Path, listed: Future[list[Tool]]
) -> None:
    try:
        async with _connected(config, folder) as client:
            listed.set_result([_tool_of(client, entry) async for entry in _listing(client)])
            await asyncio.Event().wait()
    except Exception as error:
        if listed.done():
            os._exit(1)
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        listed.set_exception(error)


@asynccontextmanager
async def _connected(config: McpServerConfig, folder: Path) -> AsyncIterator[Client]:
    if config.url is None:
        command = StdioServerParameters(
            command=str(config.command), args=config.args, env=config.env_vars, cwd=folder
        )
        async with Client(command) as client:
            yield client
        return
    # The pool limits the time and the number of calls.
    limits = httpx2.Limits(max_connections=None)
    async with (
        httpx2.AsyncClient(headers=config.headers, timeout=None, limits=limits) as http,
        Client(streamable_http_client(config.url, http_client=http)) as client,
    ):
        yield client


async def _listing(client: Client) -> AsyncIterator[types.Tool]:
    cursor = None
    while True:
        page = await client.list_tools(cursor=cursor)
        for entry in page.tools:
            yield entry
        if not (cursor := page.next_cursor):
            return


def _tool_of(client: Client, entry: types.Tool) -> Tool:
    # With its default registry, jsonschema would fetch any URL that a schema refers to.
    validator = validator_for(entry.input_schema)(entry.input_schema, registry=Registry())
    call = partial(_call, client, asyncio.get_running_loop(), entry.name, validator)
    return Tool(entry.name, entry.description or "", entry.input_schema, call)


async def _call(
    client: Client, loop: asyncio.AbstractEventLoop, name: str, validator: Any, arguments: Arguments
) -> ToolResult:
    if faults := [(list(each.path), each.message) for each in validator.iter_errors(arguments)]:
        return ToolResult.of_bad_arguments(faults)
    try:
        request = asyncio.run_coroutine_threadsafe(client.call_tool(name, arguments), loop)
        result = await asyncio.wrap_future(request)
    except (ConnectionClosedError, SessionNotFoundError):
        os._exit(1)
    except MCPError as error:
        return ToolResult.of_error(str(error))
    text = "\n".join(map(_text_of, result.content))
    if not result.content and result.structured_content is not None:
        text = json.dumps(result.structured_content, ensure_ascii=False)
    return ToolResult(text, "error" if result.is_error else None)


def _text_of(block: types.ContentBlock) -> str:
    match block:
        case types.TextContent(text=text):
            return text
        case types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
            return text
        case types.ResourceLink(uri=uri):
            return str(uri)
    return f"[The result has a part of the type {block.type}, which cannot be shown.]"
