"""A session answers the calls that an agent makes with one episode's key."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

from nemo_rl.errors import UserError
from nemo_rl.rollouts.endpoint import MODEL
from nemo_rl.rollouts.endpoint.errors import ApiError, context_length_exceeded
from nemo_rl.rollouts.endpoint.requests import ChatRequest
from nemo_rl.rollouts.episode import Completion, ContextFull, Episode, TurnLimit

log = logging.getLogger(__name__)

_CONSEQUENCES = {
    "sampling_overrides": "The run's own sampling settings are used",
    "model_overrides": "The policy answers, and is trained on its answer",
    "unmet_tool_choices": "The policy samples freely, and its reply has no such call",
}


def warner() -> Callable[[str, str], None]:
    """Return a function that warns, once for each, of what a call asked for and did not get."""

    @cache
    def warn(count: str, asked: str) -> None:
        consequence = _CONSEQUENCES[count]
        log.warning("An agent asked for %s. %s. `%s` counts such calls.", asked, consequence, count)

    return warn


class Session:
    """The session holds an episode's key, and knows for how long its agent has been silent."""

    def __init__(self, episode: Episode, warn: Callable[[str, str], None]) -> None:
        self.api_key = f"sk-{secrets.token_hex(24)}"
        self.failure: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        """This gets any error that is not the agent's fault, and so must stop the run."""
        self.lacks_room = False
        """It is true if a call has been refused for a full context, and none answered since."""
        self._episode = episode
        self._warn = warn
        self._last_answer = time.monotonic()
        self._sampling = 0
        self._running: set[asyncio.Task[list[Completion] | ApiError]] = set()
        self._abandoned: list[tuple[ChatRequest, asyncio.Task[list[Completion] | ApiError]]] = []
        episode.counts.update(dict.fromkeys(_CONSEQUENCES, 0))

    @property
    def silent_seconds(self) -> float | None:
        """This is the time since the policy's last reply, or None while it is sampling one."""
        return None if self._sampling else time.monotonic() - self._last_answer

    async def complete(self, request: ChatRequest) -> list[Completion]:
        """Return the replies to a request, or raise ApiError.

        A client that tires of waiting hangs up, which cancels this, and sends its request again. It
        then gets the replies that were begun for it, so none is trained on that it never saw.
        """
        task = next((task for earlier, task in self._abandoned if earlier == request), None)
        if task:
            self._abandoned.remove((request, task))
        else:
            task = asyncio.create_task(self._outcome(request))
            self._running.add(task)
            task.add_done_callback(self._running.discard)
        try:
            outcome = await asyncio.shield(task)
        except asyncio.CancelledError:
            self._abandoned.append((request, task))
            raise
        if isinstance(outcome, ApiError):
            raise outcome
        return outcome

    async def finish(self) -> None:
        """Wait for the calls that the agent has left unanswered, and raise any `failure`."""
        while self._running and not self.failure.done():
            awaited: list[asyncio.Future[Any]] = [*self._running, self.failure]
            await asyncio.wait(awaited, return_when=asyncio.FIRST_COMPLETED)
        if self.failure.done():
            raise self.failure.result()

    async def _outcome(self, request: ChatRequest) -> list[Completion] | ApiError:
        """Return an error in place of raising it, since nobody may be waiting any more."""
        try:
            return await self._replies(request)
        except ApiError as error:
            return error
        except ContextFull as error:
            self.lacks_room = True
            return context_length_exceeded(error.tokens, error.limit)
        except TurnLimit as error:
            return ApiError(str(error), "max_turns_exceeded")
        except UserError as error:
            return ApiError(str(error), "invalid_value")
        except Exception as error:
            if not self.failure.done():
                self.failure.set_result(error)
            return ApiError("The policy has failed, and the run is stopping.", status=500)

    async def _replies(self, request: ChatRequest) -> list[Completion]:
        episode = self._episode
        if request.n > episode.turns_left > 0:
            message = f"n={request.n} is more than the episode's {episode.turns_left} turns left"
            raise ApiError(f"{message}; env.NAME.max_turns sets that", "max_turns_exceeded", "n")
        messages, variables = request.chat()

        async def reply() -> Completion:
            self._sampling += 1
            try:
                completion = await episode.reply(
                    messages, variables=variables, max_tokens=request.token_limit, stop=request.stop
                )
            finally:
                self._sampling -= 1
            self._last_answer, self.lacks_room = time.monotonic(), False
            return completion if request.parallel_tool_calls else _with_one_call(completion)

        completions = await asyncio.gather(*(reply() for _ in range(request.n)))
        if names := request.overridden_by(episode.sampling):
            self._count("sampling_overrides", f"its own {', '.join(names)}")
        if request.model != MODEL:
            self._count("model_overrides", f"a model other than `{MODEL}`")
        for completion in completions:
            calls = completion.message.get("tool_calls", ())
            if not request.is_met_by([call["function"]["name"] for call in calls]):
                self._count("unmet_tool_choices", "a tool call, with tool_choice")
        return completions

    def _count(self, count: str, asked: str) -> None:
        self._episode.counts[count] += 1
        self._warn(count, asked)


def _with_one_call(completion: Completion) -> Completion:
    """Show the agent only the first tool call, as vLLM's server would. All are still trained on."""
    calls = completion.message.get("tool_calls")
    if not calls:
        return completion
    return replace(completion, message=completion.message | {"tool_calls": calls[:1]})
