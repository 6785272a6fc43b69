"""This module starts one scorer actor for each environment, and calls it from the controller."""

from collections.abc import Iterable, Sequence

from nemo_rl.cluster.actors import Actor, Pending, results
from nemo_rl.cluster.base import Cluster
from nemo_rl.config.data import EnvConfig
from nemo_rl.data.prompts import Prompt
from nemo_rl.environments.rewards import RewardSpec
from nemo_rl.environments.scorer import Scorer
from nemo_rl.environments.types import Score

_VARIABLES = {
    "OMP_NUM_THREADS": "1",
    # As an actor exits, Ray 2.61 would kill its child processes. Those are the keepers of
    # `workers.py`, which must first kill the programs that the reward started.
    "RAY_kill_child_processes_on_worker_exit": "0",
}


class Environments:
    """This starts a scorer for each named environment, and routes replies by their `env_name`."""

    def __init__(self, cluster: Cluster, config: EnvConfig, names: Iterable[str]) -> None:
        self._actors: dict[str, Actor[Scorer]] = {}
        self._building: list[Pending[None]] = []
        self._config = config
        for name in names:
            spec = RewardSpec.of(name, config)
            actor = cluster.spawn(
                f"{name} environment",
                Scorer.__module__,
                env=_VARIABLES,
                threads=2 * spec.scoring.num_workers,
            )
            self._actors[name] = actor
            self._building.append(actor.build(Scorer, spec, cluster.nodes[0].cores))

    def wait_until_ready(self) -> None:
        """Block until every reward has loaded, or raise the error of one that cannot."""
        results(self._building)

    def may_answer(self, prompt: Prompt) -> bool:
        """Say whether the prompt's environment may follow a reply with an observation."""
        return prompt.env_name in self._config.own

    def score(
        self, prompt: Prompt, responses: Sequence[str], state: bytes | None = None
    ) -> Pending[list[Score]]:
        """Start to score replies to `prompt`. After the first turn, pass the last `Score.state`."""
        actor = self._actors[prompt.env_name]
        return actor.call(Scorer.score, prompt.text, responses, prompt.answer, state)
