"""This module starts one scorer actor for each environment, and calls it from the controller."""

from collections.abc import Iterable, Sequence

from nemo_rl.cluster.actors import Actor, Pending, results
from nemo_rl.cluster.base import Cluster
from nemo_rl.config.env import EnvConfig
from nemo_rl.data.prompts import Prompt
from nemo_rl.data.sources.source import Source
from nemo_rl.environments.arguments import Needs
from nemo_rl.environments.row_checks import check_rows
from nemo_rl.environments.scorer import Scorer
from nemo_rl.environments.spec import EnvironmentSpec, Target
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
        for name, spec in self._specs.items():
            actor = cluster.spawn(
                f"{name} environment",
                Scorer.__module__,
                env=_VARIABLES,
                # A thread waits for one group, which may be only one call to a reward.
                threads=2 * spec.scoring.num_workers + spec.concurrency,
            )
            self._actors[name] = actor
            self._building.append(actor.build(Scorer, spec, cluster.nodes[0].cores))

    def wait_until_ready(self, sources: Iterable[Source[Prompt]]) -> None:
        """Block until every reward has loaded.

        This raises UserError if one cannot load, or cannot be called on the rows of `sources`.
        """
        results(self._building)
        needs = results([actor.call(Scorer.needs) for actor in self._actors.values()])
        self._needs = dict(zip(self._actors, needs, strict=True))
        for source in sources:
            check_rows(source, self._needs.get(source.config.environment, []))

    def may_answer(self, prompt: Prompt) -> bool:
        """Say whether the prompt's environment may follow a reply with an observation."""
        return self._specs[prompt.env_name].environment_class is not None

    def has_rewards(self, prompt: Prompt) -> bool:
        """Say whether the prompt's environment has any reward function."""
        return bool(self._specs[prompt.env_name].rewards)

    def reads_raw_text(self, prompt: Prompt) -> bool:
        """Say whether any of the prompt's rewards asks for `raw_response`."""
        return any(needs.raw_response for _, needs in self._needs[prompt.env_name])

    def step(self, prompt: Prompt, response: str, state: bytes | None) -> Pending[Score]:
        """Start one turn of a conversation. After the first turn, pass the last `Score.state`."""
        problem = Problem(prompt.text, prompt.answer)
        return self._actors[prompt.env_name].call(Scorer.step, problem, response, state)

    def score(
        self, prompt: Prompt, replies: Sequence[Reply], earned: Sequence[Score] | None = None
    ) -> Pending[list[Score]]:
        """Start to score a group. `earned` is what each conversation got from its `step`s."""
        problem = Problem.of(prompt, self.trainer_state)
        return self._actors[prompt.env_name].call(Scorer.score, problem, replies, earned)
