"""A toolbox routes the model's calls to one environment's tools, which run in worker pools.

The functions share one pool. Each MCP server has a pool of one worker, so that a server that is
started from a command runs only once.
"""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

from nemo_rl.config.mcp import McpServerConfig
from nemo_rl.environments.keeper import WorkerDied
from nemo_rl.environments.pool import WorkerPool
from nemo_rl.environments.spec import ToolsSpec
from nemo_rl.environments.tools.functions import load_functions
from nemo_rl.environments.tools.types import Arguments, Schema, Tool, ToolResult
from nemo_rl.errors import UserError


class Toolbox:
    """This must be built and used on one running event loop. No call to it fails with an exception.

    `in_flight` limits how many calls run at a time, and each may take `seconds`.
    """

    def __init__(
        self, spec: ToolsSpec, size: int, seconds: float, in_flight: asyncio.Semaphore
    ) -> None:
        self.schemas: list[Schema] = []
        self._seconds = seconds
        self._in_flight = in_flight
        self._pools: dict[str, WorkerPool] = {}
        """Each is under the config key that names its tools."""
        self._key_of_tool: dict[str, str] = {}

        def add_pool(key: str, load: Callable[[], list[Tool]], workers: int) -> None:
            serve = partial(_load_tools, load, spec.max_result_characters)
            self._pools[key] = WorkerPool(serve, workers, seconds)

        if spec.functions:
            add_pool(f"{spec.key}.tools", partial(load_functions, spec.functions), size)
        for name, server in spec.servers.items():
            key = f"{spec.key}.mcp_servers.{name}"
            add_pool(key, partial(_load_server, key, server, spec.folder), 1)

    async def wait_until_loaded(self) -> None:
        """Fill in `schemas`, or raise UserError. Await this before the first call."""
        for key, pool in self._pools.items():
            try:
                schemas = await pool.wait_until_loaded()
            except WorkerDied as status:
                raise UserError(f"loading {key} ended its process with status {status}") from None
            for schema in schemas:
                if (name := schema["function"]["name"]) in self._key_of_tool:
                    places = " and ".join(dict.fromkeys([self._key_of_tool[name], key]))
                    raise UserError(
                        f"two tools in {places} are named {name!r}, and the model calls a tool by "
                        "its name; rename one, or leave it out"
                    )
                self._key_of_tool[name] = key
            self.schemas += schemas

    async def call(self, name: str, arguments: Arguments) -> ToolResult:
        """Return what the model is to be told of its call."""
        if name not in self._key_of_tool:
            known = ", ".join(self._key_of_tool)
            text = f"Error: there is no tool named {name[:100]!r}. The tools are: {known}"
            return ToolResult(text, "unknown")
        try:
            async with self._in_flight:
                result: ToolResult = await self._pools[self._key_of_tool[name]].call(
                    name, arguments
                )
                return result
        except TimeoutError:
            return ToolResult.of_error(f"the tool gave no result within {self._seconds:g} s")
        except WorkerDied as status:
            return ToolResult.of_error(f"the tool's process ended with status {status}")
        except UserError as error:  # The tools loaded in the first process, but not in this one.
            return ToolResult.of_error("the tool is not available", str(error))

    def close(self) -> None:
        """Kill the workers, and every server or other program that they started."""
        for pool in self._pools.values():
            pool.close()


def _load_server(key: str, config: McpServerConfig, folder: Path) -> list[Tool]:
    # The SDK takes a second to import, which only this worker should spend.
    from nemo_rl.environments.tools.mcp_client import load_server

    return load_server(key, config, folder)


def _load_tools(
    load: Callable[[], list[Tool]], limit: int
) -> tuple[Callable[..., Awaitable[ToolResult]], list[Schema]]:
    """In a worker, return the function that answers calls, and the schemas of the tools."""
    tools = load()
    by_name = {tool.name: tool for tool in tools}

    async def answer(name: str, arguments: Arguments) -> ToolResult:
        try:
            result = await by_name[name].call(arguments)
        except BaseException as error:  # A tool that runs the model's code may meet `sys.exit`.
            result = ToolResult.of_exception(error)
        text = result.text[:limit]
        if len(result.text) > limit:
            text += f"\n[{len(result.text) - limit:,} more characters were cut.]"
        # This makes a plain `str` of a subclass, and replaces any half of a surrogate pair.
        return result._replace(text=text.encode(errors="replace").decode())

    return answer, [tool.schema for tool in tools]
