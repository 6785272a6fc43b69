"""These tests check the calculator example's tool and its config."""

import runpy

import pytest

from nemo_rl.config.load import load_config
from nemo_rl.environments.math.rewards import math_reward
from nemo_rl.environments.spec import EnvironmentSpec
from nemo_rl.environments.tools.functions import load_functions
from tests.functional.command import ROOT


@pytest.mark.parametrize(
    ("expression", "told"),
    [
        (" 12 * (30 + 4)", "408"),
        ("0.1 + 0.2", "0.3"),
        ("-1 / 4", "-0.25"),
        ("1 / 0", "Error"),
        ("9 ** 9 ** 9", "Error"),
        ("abs(1)", "Error"),
        ("1e999", "Error"),
        ("1 +\0", "Error"),
        ("1+" * 999 + "1", "Error"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_the_calculator_knows_only_arithmetic(expression, told):
    calculate = runpy.run_path(str(ROOT / "examples/calculator.py"))["calculate"]
    assert calculate(expression).partition(":")[0] == told


def test_the_config_finds_the_tool_and_rewards_the_last_number(monkeypatch):
    monkeypatch.chdir(ROOT)
    config = load_config("examples/calculator.yaml")
    spec = EnvironmentSpec.of("calculator", config.env)
    (tool,) = load_functions(spec.tools.functions)
    assert tool.parameters["required"] == ["expression"] and config.idle_keys == []
    assert [reward.target.path for reward in spec.rewards] == ["math"]
    replies = ["30 x 40 is 1,200.", "1200 or 7", "none", "<think>1200", "<think>1200</think>"]
    assert [math_reward("", reply, "1,200") for reply in replies] == [1, 0, 0, 0, 0]
