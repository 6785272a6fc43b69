"""This module defines the scorer, the actor that runs the code of one environment.

Its class, tools, agent and rewards each run in child processes that can be killed, so that no reply
can freeze a run. Only a reward model runs in the scorer's own process. A scorer needs no cluster:
it also works as a plain object.
"""

import asyncio
import atexit
import math
import threading
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any, TypeVar

from nemo_rl.cluster.event_loop import background_loop
from nemo_rl.config.env import CLASS_TERM
from nemo_rl.environments.agents.function import AgentCall
from nemo_rl.environments.agents.runner import AgentRunner
from nemo_rl.environments.arguments import Needs
from nemo_rl.environments.instances import FinishReason, Instances
from nemo_rl.environments.keeper import WorkerDied
from nemo_rl.environments.pool import WorkerPool
from nemo_rl.environments.rewards import load_reward
from nemo_rl.environments.spec import EnvironmentSpec, RewardSpec, Target
from nemo_rl.environments.tools.toolbox import Toolbox
from nemo_rl.environments.tools.types import Arguments, Schema, ToolResult
from nemo_rl.environments.turns import Traits
from nemo_rl.environments.types import Problem, Reply, Score
from nemo_rl.errors import UserError

R = TypeVar("R")


class Scorer:
    """The scorer judges one environment's replies. Any thread may call it. A failed call scores 0.

    Building it raises UserError if any of the user's code cannot be loaded or called. Any reward
    models are loaded onto `device`.
    """

    def __init__(self, spec: EnvironmentSpec, cores: int, device: str = "cpu") -> None:
        self._spec = spec
        self._models = _load_reward_models(spec, device)
        self._pools: dict[str, WorkerPool] = {}
        """There is one for each reward that is not a model, by its target's key."""
        self._instances: Instances | None = None
        self._toolbox: Toolbox | None = None
        self._agent: AgentRunner | None = None
        self._needs: list[tuple[Target, Needs]] = []
        self._in_flight = asyncio.Semaphore(spec.concurrency)
        self._lock = threading.Lock()
        self._cleanup = ExitStack()
        # Models score one group at a time, since their memory is planned for only one batch.
        self._model_thread = ThreadPoolExecutor(1)
        self._cleanup.callback(self._model_thread.shutdown, cancel_futures=True)
        self._loop = self._cleanup.enter_context(background_loop())
        self._cleanup.callback(lambda: self._loop.start(self._close_pools()).result())
        try:
            self._start(self._load(min(spec.scoring.num_workers, cores))).result()
        except BaseException:
            self.close()
            raise
        atexit.register(self.close)  # multiprocessing would wait for the keepers for ever.

    def needs(self) -> list[tuple[Target, Needs]]:
        """Return what the class and each reward need of the rows and the replies."""
        return self._needs

    def traits(self) -> Traits | None:
        """Return what the class is like, if there is one."""
        return self._instances.traits if self._instances else None

    def open(self, problem: Problem, conversation: int, alone: bool = False) -> Score:
        """Build an instance of the class for a conversation, and return what `reset` gives."""
        assert self._instances
        return self._start(self._instances.open(problem, conversation, alone)).result()

    def step(self, conversation: int, reply: str) -> Score:
        """Run one turn of an open conversation."""
        assert self._instances
        return self._start(self._instances.step(conversation, reply)).result()

    def finish(self, conversation: int, reason: FinishReason) -> Score:
        """Return the last reward of a conversation that has run out of turns or room."""
        assert self._instances
        return self._start(self._instances.finish(conversation, reason)).result()

    def close_conversation(self, conversation: int) -> None:
        """Close a conversation's instance, if it is open."""
        assert self._instances
        self._start(self._instances.close(conversation)).result()

    def close_all_conversations(self) -> None:
        """Close every open instance, since the run is ending. No more can be opened."""
        assert self._instances
        self._start(self._instances.shut_down()).result()

    def tool_schemas(self) -> list[Schema]:
        """Return what the model is told of each tool."""
        return self._toolbox.schemas if self._toolbox else []

    def call_tool(self, name: str, arguments: Arguments) -> ToolResult:
        """Return the result of one of the model's tool calls."""
        assert self._toolbox
        return self._start(self._toolbox.call(name, arguments)).result()

    def run_agent(self, call: AgentCall) -> Score:
        """Run one episode of the agent, until it ends or `stop_agent` kills it."""
        assert self._agent
        return self._agent.run(call)

    def stop_agent(self, api_key: str) -> None:
        """Start to kill the episode that has this key, if it is running."""
        assert self._agent
        self._agent.stop(api_key)

    def score(
        self, problem: Problem, replies: Sequence[Reply], earned: Sequence[Score] | None = None
    ) -> list[Score]:
        """Do what `submit` does, and wait for the scores."""
        return self.submit(problem, replies, earned).result()

    def submit(
        self, problem: Problem, replies: Sequence[Reply], earned: Sequence[Score] | None = None
    ) -> Future[list[Score]]:
        """Start to give a group's samples their final scores.

        `earned` holds what the class or the agent gave each sample. Without it, any class is asked
        to judge each reply as the only turn.
        """
        return self._start(self._score(problem, replies, earned))

    def close(self) -> None:
        """Close the open conversations, and then kill the child processes and their programs."""
        atexit.unregister(self.close)
        with self._lock:
            self._cleanup.close()

    def _start(self, coroutine: Coroutine[Any, Any, R]) -> Future[R]:
        with self._lock:  # A coroutine that was started as the loop stopped would never end.
            try:
                return self._loop.start(coroutine)
            except RuntimeError:
                coroutine.close()
                raise

    async def _load(self, size: int) -> None:
        spec = self._spec
        functions = [reward for reward in spec.rewards if not reward.model]
        loads = [(reward.target, partial(load_reward, reward)) for reward in functions]
        for target, load in loads:
            self._pools[target.key] = WorkerPool(load, size, spec.scoring.timeout_seconds)
        loading: list[tuple[Target, WorkerPool | Instances]] = [
            (target, self._pools[target.key]) for target, _ in loads
        ]
        if spec.environment_class:
            self._instances = Instances(spec.environment_class, spec, size, self._in_flight)
            loading.append((spec.environment_class, self._instances))
        if spec.agent:
            self._agent = AgentRunner(spec.agent)
            await asyncio.to_thread(self._agent.wait_until_loaded)
        if spec.tools:
            self._toolbox = Toolbox(spec.tools, size, spec.scoring.timeout_seconds, self._in_flight)
            await self._toolbox.wait_until_loaded()
        for target, pool in loading:
            try:
                self._needs.append((target, await pool.wait_until_loaded()))
            except WorkerDied as status:
                message = f"loading {target.path} ended its process with status {status}"
                raise UserError(message) from None

    async def _close_pools(self) -> None:
        if self._instances:
            await self._instances.shut_down()
        if self._toolbox:
            self._toolbox.close()
        if self._agent:
            self._agent.close()
        for pool in self._pools.values():
            pool.close()

    async def _score(
        self, problem: Problem, replies: Sequence[Reply], earned: Sequence[Score] | None
    ) -> list[Score]:
        rewards = self._spec.rewards
        if earned is None and (instances := self._instances):
            earned = await asyncio.gather(*(instances.judge(problem, it.text) for it in replies))
        if earned is not None and not rewards:
            return list(earned)
        scores = await asyncio.gather(*(self._term(reward, problem, replies) for reward in rewards))
        if rewards[0].name is None:
            return scores[0]
        weights = {str(reward.name): reward.weight for reward in rewards}
        if earned is not None:
            weights[CLASS_TERM] = 1.0
            scores.append(list(earned))
        return [_weighted_sum(weights, terms) for terms in zip(*scores, strict=True)]

    async def _term(
        self, reward: RewardSpec, problem: Problem, replies: Sequence[Reply]
    ) -> list[Score]:
        """Return what one reward gives each of the replies."""

        async def call(part: Sequence[Reply]) -> list[Score]:
            result: Score | list[Score] = await self._call(reward.target, problem, part)
            return [result] * len(part) if isinstance(result, Score) else result

        if model := self._models.get(reward.target.key):
            scoring = self._model_thread.submit(model, problem, replies, self.tool_schemas())
            return await asyncio.wrap_future(scoring)
        if reward.is_per_group:
            return await call(replies)
        return [score for (score,) in await asyncio.gather(*(call([reply]) for reply in replies))]

    async def _call(self, target: Target, *args: Any) -> Any:
        """Return the result of a call in the target's pool, or a failed `Score` if it has none."""
        pool = self._pools[target.key]
        try:
            async with self._in_flight if pool.is_async else nullcontext():
                return await pool.call(*args)
        except TimeoutError:
            return Score(0.0, f"no result within {self._spec.scoring.timeout_seconds:g} s")
        except WorkerDied as status:
            return Score(0.0, f"the reward's process ended with status {status}")
        except UserError as error:  # The reward loaded in the first process, but not in this one.
            return Score(0.0, str(error))


def _load_reward_models(
    spec: EnvironmentSpec, device: str
) -> dict[str, Callable[..., list[Score]]]:
    """Return each `RewardModel` by its target's key. Only a scorer that has one imports torch."""
    models = {}
    for reward in spec.rewards:
        if reward.model:
            with reward.target.imported("class", "a reward model") as model_class:
                models[reward.target.key] = model_class(reward.model, reward.target.folder, device)
    return models


def _weighted_sum(weights: dict[str, float], scores: Sequence[Score]) -> Score:
    """Combine one sample's `scores`, which are in the order of the names in `weights`.

    If any term failed, so does the sample, since a sum without it might be higher than with it.
    """
    named = dict(zip(weights, scores, strict=True))
    terms: dict[str, float | None] = {}
    extras: dict[str, float] = {}
    notes: dict[str, str] = {}
    for name, score in named.items():
        terms[name] = None if score.error or score.unscored else score.reward
        extras |= {f"{name}/{key}": value for key, value in score.extras.items()}
        notes |= {f"{name}/{key}": value for key, value in score.notes.items()}
    total = Score(0.0, terms=terms, extras=extras, notes=notes)
    for name, score in named.items():
        if score.error:
            return total._replace(error=f"{name}: {score.error}", traceback=score.traceback)
    weighted = [weights[name] * value for name, value in terms.items() if value is not None]
    return total._replace(reward=math.fsum(weighted), unscored=not weighted)
