"""The environment actors of a run."""

from collections.abc import Iterable, Sequence

from nemo_rl.cluster.actors import Actor, Pending, results
from nemo_rl.cluster.placement import Cluster
from nemo_rl.config.data import EnvConfig
from nemo_rl.data.prompts import Prompt
from nemo_rl.environments.rewards import RewardSpec
from nemo_rl.environments.scorer import Score, Scorer

_VARIABLES = {
    "OMP_NUM_THREADS": "1",
    # As an actor exits, Ray 2.61 would kill its children before they have killed their own.
    "RAY_kill_child_processes_on_worker_exit": "0",
}


class Environments:
    def __init__(self, cluster: Cluster, config: EnvConfig, names: Iterable[str]) -> None:
        self._actors: dict[str, Actor[Scorer]] = {}
        self._building, self._config = [], config
        for name in names:
            spec = RewardSpec.of(name, config)
            actor = self._actors[name] = cluster.spawn(
                f"{name} environment",
                Scorer.__module__,
                env=_VARIABLES,
                threads=2 * spec.scoring.num_workers,
            )
            self._building.append(actor.build(Scorer, spec, cluster.nodes[0].cores))

    def wait_until_ready(self) -> None:
        results(self._building)

    def may_answer(self, prompt: Prompt) -> bool:
        """Whether its environment can give an observation."""
        return prompt.env_name in self._config.own

    def score(
        self, prompt: Prompt, responses: Sequence[str], state: bytes | None = None
    ) -> Pending[list[Score]]:
        actor = self._actors[prompt.env_name]
        return actor.call(Scorer.score, prompt.text, responses, prompt.answer, state)
