"""This module loads the user's agent, calls it, and reads its result."""

import asyncio
import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

from nemo_rl.environments.arguments import accepted_names, required_names
from nemo_rl.environments.failures import score_of_exception
from nemo_rl.environments.rewards import read_result
from nemo_rl.environments.spec import Target
from nemo_rl.environments.types import Score
from nemo_rl.errors import UserError


class AgentCall(NamedTuple):
    """These are the arguments that an agent can ask for by name."""

    base_url: str
    api_key: str
    model: str
    row: Mapping[str, Any]


class AgentFunction:
    """Building this imports the agent, and raises UserError if it could not be called.

    If the target is a class, it is built with the kwargs, and the instance is the agent.
    """

    def __init__(self, target: Target) -> None:
        self._kwargs = target.kwargs
        with target.imported("function", "a function(base_url, api_key, model, row)") as function:
            if inspect.isclass(function):
                function, self._kwargs = function(**target.kwargs), {}
            if not callable(function):
                raise UserError(f"this {type(function).__name__} cannot be called; name a function")
            if taken := [name for name in AgentCall._fields if name in self._kwargs]:
                raise UserError(f"kwargs cannot set {taken[0]}, which each episode supplies")
            signature = inspect.signature(function)
            if unknown := required_names(signature, [*AgentCall._fields, *self._kwargs]):
                raise UserError(
                    f"nothing supplies its argument `{unknown[0]}`. An agent can ask for "
                    f"{', '.join(AgentCall._fields)}, and for its kwargs"
                )
            self._names = accepted_names(signature, AgentCall._fields)
            signature.bind(**dict.fromkeys(self._names), **self._kwargs)
        self._function = function

    def __call__(self, call: AgentCall) -> Score:
        """Run the agent to its end. Whatever it raises becomes a failed score."""
        arguments = {name: getattr(call, name) for name in self._names}
        try:
            result = self._function(**arguments, **self._kwargs)
            if inspect.isawaitable(result):
                # `asyncio.run` would go on to wait for the tasks and threads that the agent left.
                loop = asyncio.new_event_loop()
                asyncio.set_event_loop(loop)
                result = loop.run_until_complete(result)
            return read_result(result, {}, lambda reward: reward is None, "the agent returned")
        except BaseException as error:  # A program's `main` often ends with `sys.exit`.
            return score_of_exception(error)
