"""A local run contacts the model hub and nothing else.

The default tier watches Ray and vLLM in the launch of test_families.py.
"""

import sys

import pytest

from tests.functional import behind_a_hub
from tests.functional.command import NEMO_RL, run
from tests.functional.launching import IN_PROCESS, grpo, slow
from tests.functional.wandb_log import QUIET_WANDB
from tests.functional.watching import Watch, require_a_watch


@pytest.fixture
def watch(tmp_path, model_folder):
    require_a_watch()
    return Watch(tmp_path, model_folder)


@pytest.mark.parametrize(
    "setting",
    [
        pytest.param(IN_PROCESS, id="in-process"),
        slow("policy.generation.backend=vllm", id="vllm"),
        slow("policy.generation.backend=transformers", id="transformers"),
    ],
)
def test_a_run_contacts_only_the_hub(watch, config_file, setting):
    grpo(
        config_file,
        "policy.model_name=tiny/model",
        setting,
        "logger={wandb_enabled: true, tensorboard_enabled: true}",
        QUIET_WANDB,
        command=(*watch.words, *NEMO_RL),
    )
    assert ("127.0.0.1", behind_a_hub.PORT) in watch.destinations()
    assert watch.outside() == set()


def test_the_watch_sees_an_attempt_to_go_elsewhere(watch, tmp_path):
    dial = "import socket; socket.socket().connect_ex(('127.0.0.2', 80))"
    run(*watch.words, sys.executable, "-c", dial, cwd=tmp_path)
    assert watch.outside() == {("127.0.0.2", 80)}
