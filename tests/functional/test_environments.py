"""These tests run environments in real Ray actors, and check that they leave no process behind."""

import asyncio
from contextlib import suppress

import numpy as np
import psutil
import pytest

from nemo_rl.cluster.actors import ActorFailed, coroutine_result, results, watching_actors
from nemo_rl.cluster.placement import open_cluster
from nemo_rl.config.common_sections import ClusterConfig
from nemo_rl.config.env import EnvConfig
from nemo_rl.data.prompts import Prompt
from nemo_rl.environments.group import Environments
from nemo_rl.environments.types import Score
from tests.scoring import replies

STARTS_A_PROGRAM = """
import subprocess

def reward(prompt, response, answer):
    return subprocess.Popen(["sleep", "120"], start_new_session=True).pid
"""
HOLDS_A_SESSION = """
import asyncio
from pathlib import Path
from nemo_rl.environments import End

class Session:
    def __init__(self, prompt):
        self.file = Path(prompt)
        self.file.touch()

    async def step(self, reply):
        await asyncio.sleep(float(reply))
        return End(1)

    def close(self):
        self.file.unlink()
"""


def test_the_verifier_works_in_an_actor_and_ends_with_the_run(tmp_path):
    """One reply freezes the verifier. Another is still being judged when the run ends."""
    (tmp_path / "mine.py").write_text(STARTS_A_PROGRAM)
    config = EnvConfig(python={"reward": f"{tmp_path}/mine.py:reward", "num_workers": 1})
    prompt, frozen = Prompt(np.zeros(1), "", "1/2", "math"), r"\boxed{9^{9^{9^9}}}"
    others = set(psutil.Process().children(recursive=True))
    with open_cluster(ClusterConfig(), "cpu") as cluster:
        environments = Environments(cluster, config, ["math", "python"])
        environments.wait_until_ready([])
        (score,) = environments.score(Prompt(np.zeros(1), "", "", "python"), replies([""])).result()
        program = psutil.Process(int(score.reward))
        environments._actors["python"].kill()  # A restart does the same.
        assert psutil.wait_procs([program], timeout=20)[1] == []
        scores = environments.score(
            prompt, replies([r"\boxed{0.5}", frozen, r"\boxed{2}", "0.5"])
        ).result()
        assert scores == [Score(1), Score(0, "no result within 5 s"), Score(0), Score(1)]
        environments.score(prompt, replies([frozen]))
        environments.score(prompt, replies(["1"])).result()
        started = set(psutil.Process().children(recursive=True)) - others
    _, alive = psutil.wait_procs(started, timeout=20)
    running = [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]
    assert [process.cmdline() for process in running] == []


@pytest.mark.slow
@pytest.mark.parametrize("fails", [False, True], ids=["finished", "failed"])
def test_a_scorer_with_few_threads_serves_all_and_closes_the_rest_at_the_end(tmp_path, fails):
    """The actor has four threads. More conversations than that wait for a process, or hang."""
    (tmp_path / "mine.py").write_text(HOLDS_A_SESSION)
    settings = {"class_path": f"{tmp_path}/mine.py:Session", "num_workers": 1, "concurrency": 2}
    prompts = [Prompt(np.zeros(1), f"{tmp_path}/{n}.open", "", "mine") for n in range(8)]

    async def converse_alone(number):
        await environments.open(prompts[number], number, alone=True)
        score = await environments.step(prompts[number], number, "0")
        await environments.close(prompts[number], number)
        return score

    async def converse_all():
        return await asyncio.gather(*map(converse_alone, range(8)))

    with open_cluster(ClusterConfig(), "cpu") as cluster:
        with suppress(ActorFailed), watching_actors(60):
            environments = Environments(cluster, EnvConfig(mine=settings), ["mine"])
            environments.wait_until_ready([])
            assert coroutine_result(cluster.loop.start(converse_all())) == [Score(1)] * 8
            results([environments.open(prompt, n) for n, prompt in enumerate(prompts)])
            left_open = list(tmp_path.glob("*.open"))
            for number, prompt in enumerate(prompts):
                environments.step(prompt, number, "600")
            if fails:
                raise ActorFailed("the trainer died")
        assert len(left_open) == 8 and list(tmp_path.glob("*.open")) == []
