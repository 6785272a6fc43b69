"""This module starts one scorer actor for each environment, and calls it from the controller."""

import asyncio
from collections.abc import Iterable, Sequence

from nemo_rl.cluster.actors import Actor, Pending, call_at_end, results
from nemo_rl.cluster.base import Cluster
from nemo_rl.config.env import EnvConfig
from nemo_rl.data.prompts import Prompt
from nemo_rl.data.sources.source import Source
from nemo_rl.environments.agents.function import AgentCall
from nemo_rl.environments.arguments import Needs
from nemo_rl.environments.instances import FinishReason
from nemo_rl.environments.row_checks import check_rows
from nemo_rl.environments.scorer import Scorer
from nemo_rl.environments.spec import EnvironmentSpec, Target
from nemo_rl.environments.tools.types import Arguments, Schema, ToolResult
from nemo_rl.environments.turns import Traits
from nemo_rl.environments.types import Problem, Reply, Score, TrainerState

_VARIABLES = {
    "OMP_NUM_THREADS": "1",
    # As an actor exits, Ray 2.61 would kill its child processes. Those are the keepers of
    # `keeper.py`, which must first kill the programs that the reward started.
    "RAY_kill_child_processes_on_worker_exit": "0",
}


class Environments:
    """This starts a scorer for each named environment, and routes replies by their `env_name`."""

    def __init__(self, cluster: Cluster, config: EnvConfig, names: Iterable[str]) -> None:
        self.trainer_state = TrainerState()
        """Rewards with `per: group` are told this."""
        self._specs = {name: EnvironmentSpec.of(name, config) for name in names}
        self._actors: dict[str, Actor[Scorer]] = {}
        self._building: list[Pending[None]] = []
        self._needs: dict[str, list[tuple[Target, Needs]]] = {}
        self._traits: dict[str, Traits | None] = {}
        self._tool_schemas: dict[str, list[Schema]] = {}
        self._cluster = cluster
        self._opening_alone = {
            name: asyncio.Semaphore(spec.scoring.num_workers) for name, spec in self._specs.items()
        }
        for name, spec in self._specs.items():
            actor = cluster.spawn(
                f"{name} environment",
                Scorer.__module__,
                gpus=range(1 if any(reward.model for reward in spec.rewards) else 0),
                env=_VARIABLES,
                # A thread waits for one group, which may be only one call to a reward.
                threads=2 * spec.scoring.num_workers + spec.concurrency,
            )
            self._actors[name] = actor
            self._building.append(
                actor.build(Scorer, spec, cluster.nodes[0].cores, cluster.device_type)
            )

    def wait_until_ready(self, sources: Iterable[Source[Prompt]]) -> None:
        """Block until every reward has loaded.

        This raises UserError if one cannot load, or cannot be called on the rows of `sources`.
        """
        results(self._building)
        needs = results([actor.call(Scorer.needs) for actor in self._actors.values()])
        self._needs = dict(zip(self._actors, needs, strict=True))
        traits = results([actor.call(Scorer.traits) for actor in self._actors.values()])
        self._traits = dict(zip(self._actors, traits, strict=True))
        schemas = results([actor.call(Scorer.tool_schemas) for actor in self._actors.values()])
        self._tool_schemas = dict(zip(self._actors, schemas, strict=True))
        for actor, of_class in zip(self._actors.values(), traits, strict=True):
            if of_class and "close" in of_class.methods:
                call_at_end(actor, Scorer.close_all_conversations)
        for source in sources:
            check_rows(source, self._needs.get(source.config.environment, []))

    def has_rewards(self, prompt: Prompt) -> bool:
        """Say whether the prompt's environment has any reward function."""
        return bool(self._specs[prompt.env_name].rewards)

    def reads_raw_text(self, prompt: Prompt) -> bool:
        """Say whether any of the prompt's rewards asks for `raw_response`."""
        return any(needs.raw_response for _, needs in self._needs[prompt.env_name])

    def resets(self, prompt: Prompt) -> bool:
        """Say whether the prompt's environment has a class with `reset`."""
        traits = self._traits[prompt.env_name]
        return traits is not None and "reset" in traits.methods

    def most_open(self, prompt: Prompt) -> int | None:
        """Return how many conversations may be open at once, or None if there is no limit.

        An agent has one, and so has a class that `has_limited_sessions`. The caller of `run_agent`
        or `open` must keep to it.
        """
        traits = self._traits[prompt.env_name]
        is_agent = self._specs[prompt.env_name].agent is not None
        is_limited = is_agent or (traits is not None and traits.has_limited_sessions)
        return self._specs[prompt.env_name].most_open if is_limited else None

    def open(self, prompt: Prompt, conversation: int, alone: bool = False) -> Pending[Score]:
        """Start to build and reset an instance. Whatever comes of it, `close` must follow.

        No other open conversation may have the same number. One that is `alone` gets a process to
        itself, and so is never lost.
        """
        name = prompt.env_name
        actor, problem = self._actors[name], Problem.of(prompt)
        if not alone:
            return actor.call(Scorer.open, problem, conversation)

        async def opened() -> Score:
            # Such a call may wait for another conversation to close. If these calls took all the
            # actor's threads, that conversation could never go on.
            async with self._opening_alone[name]:
                return await actor.call(Scorer.open, problem, conversation, True)

        return Pending(self._cluster.loop.start(opened()), f"{name} environment", "open")

    def step(self, prompt: Prompt, conversation: int, reply: str) -> Pending[Score]:
        """Start one turn of an open conversation."""
        return self._actors[prompt.env_name].call(Scorer.step, conversation, reply)

    def finish(self, prompt: Prompt, conversation: int, reason: FinishReason) -> Pending[Score]:
        """Ask for the last reward of a conversation that has run out of turns or room."""
        return self._actors[prompt.env_name].call(Scorer.finish, conversation, reason)

    def close(self, prompt: Prompt, conversation: int) -> Pending[None]:
        """Start to close a conversation's instance."""
        return self._actors[prompt.env_name].call(Scorer.close_conversation, conversation)

    def tool_schemas(self, prompt: Prompt) -> list[Schema]:
        """Return the tools of the prompt's environment, as a chat template takes them."""
        return self._tool_schemas[prompt.env_name]

    def call_tool(self, prompt: Prompt, name: str, arguments: Arguments) -> Pending[ToolResult]:
        """Start one of the model's tool calls. Every failure of the tool is a result too."""
        return self._actors[prompt.env_name].call(Scorer.call_tool, name, arguments)

    @property
    def controller_address(self) -> str:
        """Agents reach this process at this address. Like all scorers, they run on node 0."""
        return self._cluster.controller_address(node=0)

    def run_agent(self, prompt: Prompt, base_url: str, api_key: str, model: str) -> Pending[Score]:
        """Start an episode of the prompt's agent. It has no time limit; see `stop_agent`."""
        call = AgentCall(base_url, api_key, model, prompt.row)
        return self._actors[prompt.env_name].call(Scorer.run_agent, call)

    def stop_agent(self, prompt: Prompt, api_key: str) -> Pending[None]:
        """Start to kill the episode that has this key, if it is running."""
        return self._actors[prompt.env_name].call(Scorer.stop_agent, api_key)

    def score(
        self, prompt: Prompt, replies: Sequence[Reply], earned: Sequence[Score] | None = None
    ) -> Pending[list[Score]]:
        """Start to score a group. `earned` is what each conversation got from its `step`s."""
        problem = Problem.of(prompt, self.trainer_state)
        return self._actors[prompt.env_name].call(Scorer.score, problem, replies, earned)
