"""These tests train SmolLM2 inside the agents of examples/agents, with real vLLM."""

import pytest
import torch

from tests.agent_examples import AGENTS, assert_learns, warm_up

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    if not torch.cuda.is_available():  # This fixture is set up before the one in conftest.py.
        pytest.skip("needs a GPU")
    return warm_up(tmp_path_factory.mktemp("agents"))


@pytest.mark.parametrize("agent", AGENTS)
def test_a_model_that_often_guesses_learns_to_call_the_agents_tool(folder, agent):
    # Weights in bfloat16 follow small updates late. The quick start, with one turn, reaches 1.046.
    longer = "grpo.max_num_steps=30"
    assert_learns(folder, agent, "policy.generation.backend=vllm", longer, most_error=1.046)
