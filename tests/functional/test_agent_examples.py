"""These tests train SmolLM2 inside the agents of examples/agents, on the CPU."""

import pytest

from tests.agent_examples import AGENTS, assert_learns, warm_up
from tests.functional.command import ROOT

ON_THE_CPU = ("cluster.device=cpu", "cluster.in_process=true")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return warm_up(tmp_path_factory.mktemp("agents"), *ON_THE_CPU)


@pytest.mark.parametrize("name", [*AGENTS, "shop"])
def test_an_agent_has_no_line_that_knows_of_this_project(name):
    assert "nemo" not in (ROOT / f"examples/agents/{name}.py").read_text().lower()


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("agent", AGENTS)
def test_a_model_that_often_guesses_learns_to_call_the_agents_tool(folder, agent):
    # The quick start, which has one turn, reaches 1.00003.
    assert_learns(folder, agent, *ON_THE_CPU, most_error=1.00003)
