"""This test scores replies in real Ray actors, and checks that they leave no process behind."""

import numpy as np
import psutil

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
