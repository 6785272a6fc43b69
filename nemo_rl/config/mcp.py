"""This module defines an entry of `env.NAME.mcp_servers`."""

from typing import Self

from pydantic import model_validator

from nemo_rl.config.section import Name, Positive, Section, Variables


class McpServerConfig(Section):
    """An MCP server gives the model tools. It is started from `command`, or reached at `url`."""

    command: Name | None = None
    """This program is started in the current folder, and speaks MCP on its standard streams."""
    args: list[str] = []
    """These are the arguments of `command`."""
    env_vars: Variables = {}
    """The program gets these environment variables, and of the run's own only `HOME`, `LOGNAME`,
    `PATH`, `SHELL`, `TERM` and `USER`.
    """
    url: Name | None = None
    """This is the address of a running server that speaks streamable HTTP."""
    headers: Variables = {}
    """These headers are sent with each request to `url`."""
    tools: list[Name] = []
    """The model gets only these of the server's tools. With an empty list, it gets them all."""
    startup_timeout_seconds: Positive = 60.0
    """The server has this long to start and to list its tools."""

    @model_validator(mode="after")
    def _has_one_transport(self) -> Self:
        if (self.command is None) == (self.url is None):
            raise ValueError("give either a command that starts the server, or its url")
        if self.url and not self.url.startswith(("http://", "https://")):
            raise ValueError("url must start with http:// or https://")
        needed = {"args": "command", "env_vars": "command", "headers": "url"}
        for key, transport in needed.items():
            if getattr(self, key) and not getattr(self, transport):
                raise ValueError(f"{key} is for a server with a {transport}; remove it")
        return self
