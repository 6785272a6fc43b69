"""This module places the instances of an environment class in processes, and calls them there.

An instance stays in one process, which it shares with others. If that process dies or has to be
killed, the conversation whose code was running fails, and the rest are lost: they must start again.
A process in which a call has timed out gets no new instances, and is killed once its last one has
closed. That ends any thread or program that the call left running.
"""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any, Literal

from nemo_rl.environments.arguments import Needs
from nemo_rl.environments.keeper import WorkerDied
from nemo_rl.environments.spec import EnvironmentSpec, Target
from nemo_rl.environments.turns import Traits, load_turns
from nemo_rl.environments.types import Problem, Score
from nemo_rl.environments.worker import Worker, WorkerEnded
from nemo_rl.redaction import redact

log = logging.getLogger(__name__)

FinishReason = Literal["max_turns", "max_length"]

_CLOSING_SECONDS = 30
_MOST_WARNINGS = 10


@dataclass(eq=False)
class _Process:
    """This is a worker, with the conversations that are open in it."""

    worker: Worker
    is_shared: bool
    conversations: set["_Conversation"] = field(default_factory=set)
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    """A class with no `async` method holds this during a call."""


@dataclass(eq=False)
class _Conversation:
    number: int
    """All its calls have this number, so the tasks that they leave running are known as its own."""
    process: _Process
    method: str | None = None
    """This method has been sent to the worker, and has not returned."""
    is_closed: bool = False
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)


class Instances:
    """This runs the conversations of one class in `size` processes, on one running event loop.

    A call to a class with an `async` method holds `in_flight` while it runs.
    """

    def __init__(
        self, target: Target, spec: EnvironmentSpec, size: int, in_flight: asyncio.Semaphore
    ) -> None:
        self._target = target
        self._spec = spec
        self._size = size
        self._in_flight = in_flight
        self._alone = asyncio.Semaphore(spec.scoring.num_workers)
        self._numbers = count(1)
        self._open: dict[int, tuple[_Conversation, AsyncExitStack]] = {}
        self._warnings: set[str] = set()
        self._is_shut = False
        self._processes: list[_Process] = []
        self._replenish()

    async def wait_until_loaded(self) -> Needs:
        """Return the class's needs, or raise UserError or WorkerDied. Await this first."""
        loaded = await self._processes[0].worker.wait_until_loaded()
        traits: Traits = loaded.description
        self.traits = traits
        self._is_async = loaded.is_async
        # With a plain class, each reply that `judge` gets can then have a process to itself.
        width = self._spec.concurrency if self._is_async else self._size
        if self.traits.has_limited_sessions:
            width = min(width, self._spec.most_open)
        self._judging = asyncio.Semaphore(width)
        return traits.needs

    async def open(self, problem: Problem, key: int, alone: bool) -> Score:
        """Build and reset an instance, which the other methods know by `key`."""
        assert key not in self._open, f"conversation {key} is open already"
        closing = AsyncExitStack()
        conversation = await closing.enter_async_context(self._conversation(alone))
        self._open[key] = conversation, closing
        return await self._begin(conversation, problem)

    async def step(self, key: int, reply: str) -> Score:
        return await self._call(self._open[key][0], "step", reply)

    async def finish(self, key: int, reason: FinishReason) -> Score:
        return await self._finish(self._open[key][0], reason)

    async def close(self, key: int) -> None:
        if key in self._open:
            await self._open.pop(key)[1].aclose()

    async def judge(self, problem: Problem, reply: str) -> Score:
        """Return what a new instance gives `reply` as its conversation's only turn."""
        async with self._judging:
            for alone in (False, False, True):
                async with self._conversation(alone) as conversation:
                    score = await self._only_turn(conversation, problem, reply)
                if not score.is_lost:
                    break
        return score

    async def shut_down(self) -> None:
        """End the calls that are running, close every instance, and then kill the processes.

        The calls that this ends, and all later ones, are cancelled. They must not get a score.
        """
        self._is_shut = True
        left = [it for process in self._processes for it in process.conversations]
        if left and "close" in self.traits.methods:
            for conversation in left:
                if conversation.method not in (None, "close"):
                    conversation.process.worker.cut_short(conversation.number)
            closing = [asyncio.create_task(self._close(conversation)) for conversation in left]
            await asyncio.wait(closing, timeout=_CLOSING_SECONDS)
        for process in self._processes:
            process.worker.kill()
        for process in self._processes:
            process.worker.join()

    @asynccontextmanager
    async def _conversation(self, alone: bool) -> AsyncIterator[_Conversation]:
        """Give a new conversation its process, and close its instance at the end."""
        async with self._alone if alone else nullcontext():
            if self._is_shut:
                raise asyncio.CancelledError
            process = self._start_process(is_shared=False) if alone else self._emptiest()
            conversation = _Conversation(next(self._numbers), process)
            process.conversations.add(conversation)
            try:
                yield conversation
            finally:
                if not self._is_shut:
                    await self._close(conversation)

    def _start_process(self, is_shared: bool) -> _Process:
        load, seconds = partial(load_turns, self._target), self._spec.scoring.timeout_seconds
        process = _Process(Worker(load, seconds, lambda: None, interrupts=True), is_shared)
        self._processes.append(process)
        return process

    def _replenish(self) -> list[_Process]:
        """Replace the processes that take no new conversations, and return those that do."""
        self._processes = [process for process in self._processes if not process.worker.failure]
        usable = [it for it in self._processes if it.is_shared and it.worker.is_sound]
        missing = self._size - len(usable)
        return usable + [self._start_process(is_shared=True) for _ in range(missing)]

    def _emptiest(self) -> _Process:
        return min(self._replenish(), key=lambda it: (len(it.conversations), not it.worker.loaded))

    async def _begin(self, conversation: _Conversation, problem: Problem) -> Score:
        score = await self._call(conversation, "open", problem.text, problem.answer, problem.row)
        if score.error or "reset" not in self.traits.methods:
            return score
        return await self._call(conversation, "reset")

    async def _finish(self, conversation: _Conversation, reason: FinishReason) -> Score:
        if "finish" not in self.traits.methods:
            return Score(0.0)
        return await self._call(conversation, "finish", reason)

    async def _only_turn(self, conversation: _Conversation, problem: Problem, reply: str) -> Score:
        scores = [await self._begin(conversation, problem)]
        if not scores[-1].error:
            scores.append(await self._call(conversation, "step", reply))
            if scores[-1].observations:
                scores.append(await self._finish(conversation, "max_turns"))
        return scores[-1] if scores[-1].error else Score(sum(score.reward for score in scores))

    async def _close(self, conversation: _Conversation) -> None:
        process, worker = conversation.process, conversation.process.worker
        was_alive = not worker.failure
        score = await self._call(conversation, "close")
        if was_alive and score.error and not score.is_lost:
            self._warn(score)
        process.conversations.discard(conversation)
        if not (process.conversations or (process.is_shared and worker.is_sound)):
            worker.kill()
            await worker.wait_until_ended()

    def _warn(self, score: Score) -> None:
        """Report that `close` failed. The conversation keeps its reward."""
        assert score.error
        if score.error not in self._warnings and len(self._warnings) < _MOST_WARNINGS:
            self._warnings.add(score.error)
            log.warning(
                "%s: close failed: %s", self._target, redact(score.traceback or score.error)
            )

    async def _call(self, conversation: _Conversation, method: str, *args: Any) -> Score:
        """Call a method of the conversation's instance, as soon as it is the call's turn."""
        process = conversation.process
        async with conversation.turn, self._in_flight if self._is_async else process.turn:
            if method == "close":
                was_closed, conversation.is_closed = conversation.is_closed, True
                return Score(0.0) if was_closed else await self._send(conversation, method, args)
            if not (self._is_shut or conversation.is_closed):
                score = await self._send(conversation, method, args)
                if not self._is_shut:
                    return score
        raise asyncio.CancelledError

    async def _send(self, conversation: _Conversation, method: str, args: tuple[Any, ...]) -> Score:
        worker, number = conversation.process.worker, conversation.number
        if worker.failure:
            return self._after_death(conversation)
        conversation.method = method
        try:
            score: Score = await worker.send(number, (number, method, args))
        except TimeoutError as error:
            return Score(0.0, self._described(error))
        except WorkerEnded:
            return self._after_death(conversation)
        finally:
            conversation.method = None
        return score

    def _after_death(self, conversation: _Conversation) -> Score:
        worker = conversation.process.worker
        assert worker.failure
        cause = self._described(worker.failure)
        is_suspect = worker.suspect == conversation.number
        if is_suspect or not conversation.process.is_shared or not worker.loaded:
            return Score(0.0, cause)
        return Score(0.0, f"the conversation was lost with its process: {cause}", is_lost=True)

    def _described(self, failure: Exception) -> str:
        if isinstance(failure, TimeoutError):
            return f"no result within {self._spec.scoring.timeout_seconds:g} s"
        if isinstance(failure, WorkerDied):
            return f"the environment's process ended with status {failure}"
        return str(failure)  # The class loaded in the first process, but not in this one.
