"""This module picks what drives an episode, and runs the episode to its end."""

import asyncio
from collections.abc import Callable
from contextlib import nullcontext

from nemo_rl.data.prompts import Prompt
from nemo_rl.environments.group import Environments
from nemo_rl.rollouts.agent import Agents
from nemo_rl.rollouts.conversation import Ending, call_tools, talk_to_class
from nemo_rl.rollouts.episode import Episode
from nemo_rl.rollouts.tracebacks import TracebackLog

_TRIES_IN_SHARED_PROCESSES = 2
_NEVER_ASKED = "the episode ended without asking the policy for a reply"


class Drivers:
    """An episode is driven by its environment's class, a loop over its tools, or its agent."""

    def __init__(self, environments: Environments, tracebacks: TracebackLog) -> None:
        self._environments = environments
        self._tracebacks = tracebacks
        self._agents = Agents(environments)
        self._places: dict[str, asyncio.Semaphore] = {}
        """This limits the open conversations of each environment that has a limit."""

    async def run(self, prompt: Prompt, start: Callable[[], Episode]) -> tuple[Episode, Ending]:
        """Run the episode that `start` gives, and return it with its ending.

        If another conversation kills the process that holds its instance, it is started again. An
        episode with no turn has failed, and is unscored, since the policy had no part in that.
        """
        if most := self._environments.most_open(prompt):
            self._places.setdefault(prompt.env_name, asyncio.Semaphore(most))
        restarts = 0
        async with self._places.get(prompt.env_name, nullcontext()):
            while True:
                episode = start()
                ending = await self._drive(episode, alone=restarts >= _TRIES_IN_SHARED_PROCESSES)
                await episode.finish_replies()
                if not ending.score.is_lost:
                    break
                restarts += 1
        episode.counts["episode_restarts"] = restarts
        score = ending.score
        self._tracebacks.show_if_new(score.traceback, prompt, "The environment")
        if not episode.turns:
            score = score._replace(reward=0.0, error=score.error or _NEVER_ASKED, unscored=True)
        return episode, ending._replace(score=score)

    async def _drive(self, episode: Episode, alone: bool) -> Ending:
        if episode.settings.environment.kind == "agent":
            return await self._agents.run(episode)
        if episode.settings.environment.kind == "tools":
            return await call_tools(episode, self._environments, self._tracebacks)
        return await talk_to_class(episode, self._environments, alone)
