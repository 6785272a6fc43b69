"""On a CPU, vLLM cannot report the experts of a model with latent attention."""

import pytest

from fixtures import tiny
from tests.functional.launching import IN_PROCESS, grpo

REPLAY = "policy.router_replay.enabled=true"


@pytest.mark.slow
def test_router_replay_is_refused_with_vllm_and_runs_with_transformers(tmp_path):
    config = tiny.write_config(tmp_path, tiny.save_model(tmp_path / "model", "deepseek_v3"))
    refused = grpo(config, REPLAY, "policy.generation.backend=vllm", status=2)
    assert "vLLM cannot report the experts of a model with latent attention" in refused.stderr
    assert "Traceback" not in refused.stderr
    grpo(config, REPLAY, "policy.generation.backend=transformers", IN_PROCESS)
