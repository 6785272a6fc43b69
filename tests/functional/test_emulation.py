"""This test checks that vLLM takes the settings that put its workers on one card."""

import json
import sys

import pytest

from tests.functional.command import run


@pytest.mark.slow
def test_vllms_config_puts_each_worker_on_the_card_with_nccls_all_reduce(tmp_path, model_folder):
    program = (sys.executable, "-m", "tests.functional.emulated_vllm", model_folder)
    done = run(*program, cwd=tmp_path, env={"VLLM_TARGET_DEVICE": "torch_cpu"})
    assert json.loads(done.stdout.splitlines()[-1]) == {
        "worker": "EmulatedWorker",
        "cards": [0, 0],
        "memory": 0.15,
        "all-reduces": [False] * 4,
    }
