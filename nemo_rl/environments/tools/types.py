"""This module defines a tool, and what a call to one gives back."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

from nemo_rl.environments.failures import score_of_exception

Arguments = dict[str, Any]
Schema = dict[str, Any]
"""This describes a tool in OpenAI's form, which is the one that chat templates take."""


class ToolResult(NamedTuple):
    """This is the outcome of one call. The model is shown `text`, whether or not it failed."""

    text: str
    failure: Literal["unknown", "arguments", "error"] | None = None
    """There is no such tool, the arguments do not suit its schema, or the tool itself failed."""
    traceback: str | None = None
    """If the error is an exception of the user's code, this is its traceback."""

    @classmethod
    def of_error(cls, message: str, traceback: str | None = None) -> Self:
        return cls(f"Error: {message}", "error", traceback)

    @classmethod
    def of_exception(cls, error: BaseException) -> Self:
        score = score_of_exception(error)
        return cls.of_error(str(score.error), score.traceback)

    @classmethod
    def of_bad_arguments(cls, faults: Sequence[tuple[Sequence[str | int], str]]) -> Self:
        """Return the result for `faults`, each the path to an argument and what is wrong there."""
        parts = [f"{'.'.join(map(str, path))}: {why}" if path else why for path, why in faults]
        return cls(f"Error: invalid arguments. {'; '.join(parts)}", "arguments")


@dataclass(frozen=True)
class Tool:
    """This is a loaded tool, in the worker process that runs it."""

    name: str
    description: str
    parameters: dict[str, Any]
    """This is the JSON schema of the arguments."""
    call: Callable[[Arguments], Awaitable[ToolResult]]

    @property
    def schema(self) -> Schema:
        fields = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": fields}
