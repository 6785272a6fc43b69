"""This module runs an episode that the user's agent drives, through the endpoint."""

import asyncio
from functools import cached_property
from typing import Any

from nemo_rl.cluster.actors import note_progress
from nemo_rl.environments.group import Environments
from nemo_rl.environments.types import Score
from nemo_rl.redaction import HIDDEN
from nemo_rl.rollouts.conversation import Ending
from nemo_rl.rollouts.endpoint import MODEL
from nemo_rl.rollouts.endpoint.server import Endpoint
from nemo_rl.rollouts.endpoint.session import Session
from nemo_rl.rollouts.episode import Episode

_CHECK_SECONDS = 0.5


class Agents:
    """This runs the episodes of all a run's agents. The first of them starts the endpoint."""

    def __init__(self, environments: Environments) -> None:
        self._environments = environments

    @cached_property
    def _endpoint(self) -> Endpoint:
        return Endpoint(self._environments.controller_address)

    async def run(self, episode: Episode) -> Ending:
        """Run the agent until it ends or is overdue, and return once it has left no process.

        A fault of the agent gives a failed score. A fault of the engines or the scorer is raised.
        """
        environments, prompt = self._environments, episode.prompt
        seconds = episode.settings.environment.timeout_seconds
        with self._endpoint.session(episode) as session:
            key = session.api_key
            running = asyncio.ensure_future(
                environments.run_agent(prompt, self._endpoint.base_url, key, MODEL)
            )
            # If another error ends the run first, asyncio would log this one for every episode.
            running.add_done_callback(lambda task: task.cancelled() or task.exception())
            is_overdue = await _is_overdue(running, session, seconds)
        while not running.done():
            # The scorer's threads take calls in no fixed order, so one request may come too early.
            await environments.stop_agent(prompt, key)
            await asyncio.wait([running], timeout=_CHECK_SECONDS)
        score = _without(key, running.result())
        await session.finish()
        if is_overdue:
            score = Score(
                0.0,
                f"the agent neither ended nor got a reply within {seconds:g} s; if it is only "
                f"slow, raise env.{prompt.env_name}.timeout_seconds or lower its concurrency",
            )
        return Ending(score, session.lacks_room)


async def _is_overdue(running: asyncio.Future[Score], session: Session, seconds: float) -> bool:
    """Wait for the agent to end or the policy to fail, unless the agent is silent for `seconds`."""
    while not (running.done() or session.failure.done()):
        if (silent := session.silent_seconds) is not None:
            if silent >= seconds:
                return True
            note_progress()  # The agent is at work, and has a time limit of its own.
        either: list[asyncio.Future[Any]] = [running, session.failure]
        await asyncio.wait(either, timeout=_CHECK_SECONDS, return_when=asyncio.FIRST_COMPLETED)
    return False


def _without(key: str, score: Score) -> Score:
    """Hide the episode's key, which an error may quote as part of a command line."""

    def hidden(text: str) -> str:
        return text.replace(key, HIDDEN)

    return score._replace(
        error=score.error and hidden(score.error),
        traceback=score.traceback and hidden(score.traceback),
        notes={name: hidden(note) for name, note in score.notes.items()},
    )
