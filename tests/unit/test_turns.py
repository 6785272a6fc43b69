"""Environments keep their state over several turns."""

import runpy

import pytest

from nemo_rl.config.load import load_config, to_yaml
from nemo_rl.environments.spec import EnvironmentSpec, Target
from nemo_rl.environments.turns import EnvironmentClass
from nemo_rl.environments.types import Problem, Score
from nemo_rl.errors import UserError
from tests.functional.command import ROOT
from tests.scoring import open_scorer

CALCULATOR = ROOT / "examples/calculator.py"


def load(target, **kwargs):
    return EnvironmentClass(Target("env.mine.class_path", target, kwargs))


def test_each_conversation_has_its_own_state_and_its_own_failures(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import threading\nfrom nemo_rl.environments import End, Observation\n"
        "class Echo:\n"
        "    def __init__(self, prompt, answer, glue):\n"
        "        self.said, self.glue = prompt + answer, glue\n"
        "    def step(self, reply):\n"
        "        self.said += self.glue + reply\n"
        "        self.lock = threading.Lock() if reply == 'lock' else None\n"
        "        odd = {'end': End(2), 'number': 1.0, 'inf': End(1e999), 'int': Observation(4)}\n"
        "        return odd.get(reply, Observation(self.said, 0.5))\n"
    )
    settings = {"class_path": f"{tmp_path}/mine.py:Echo", "kwargs": {"glue": "+"}}
    with open_scorer("mine", cores=2, **settings) as scorer:
        for number in range(5):
            assert scorer.open(Problem("p", "a"), number) == Score(0)
        first, second, *failed = map(scorer.step, range(5), ["x", "y", "number", "inf", "int"])
        locked, again, end = [scorer.step(0, reply) for reply in ("lock", "z", "end")]
    texts = [score.observations[0].text for score in (first, second, locked, again)]
    assert texts == ["pa+x", "pa+y", "pa+x+lock", "pa+x+lock+z"]
    assert (again.reward, end) == (0.5, Score(2))
    causes = ["not an Observation or an End", "not a finite number", "'int'"]
    for score, cause in zip(failed, causes, strict=True):
        assert score.reward == 0 and not score.observations and cause in score.error


def test_a_conversation_that_changes_its_kwargs_changes_only_its_own(tmp_path):
    (tmp_path / "mine.py").write_text(
        "class Hints:\n"
        "    def __init__(self, prompt, answer, game):\n"
        "        self.hints = game['hints']\n"
        "    def step(self, reply):\n"
        "        return self.hints.pop(0)\n"
    )
    start = load(f"{tmp_path}/mine.py:Hints", game={"hints": ["a", "b"]})
    assert [start("p", "a").step("") for _ in range(2)] == ["a", "a"]


@pytest.mark.parametrize(
    ("target", "kwargs", "cause"),
    [
        (f"{CALCULATOR}", {}, "write path/to/file.py:Class"),
        (f"{CALCULATOR}:Calculator", {"max_call": 1}, "unexpected keyword argument 'max_call'"),
        ("fractions:Fraction", {}, "has no attribute 'step'"),
    ],
)
def test_a_class_that_cannot_serve_is_refused(target, kwargs, cause):
    with pytest.raises(UserError, match=f"env.mine.class_path.*{cause}"):
        load(target, **kwargs)


def test_the_resolved_config_keeps_a_users_environment(config_file):
    mine = "env={_override_: true, mine: {class_path: 'a.py:A', kwargs: {b: 1}}}"
    config = load_config(config_file, [mine, "data.default.env_name=mine"])
    config_file.write_text(to_yaml(config))
    assert load_config(config_file).env.own["mine"].kwargs == {"b": 1}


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
    calculator = runpy.run_path(str(CALCULATOR))["Calculator"]("", "1")
    assert calculator.step(f"so <calc>{expression}</calc>").text.partition(":")[0] == told


def test_the_calculator_rewards_the_last_number_and_limits_its_calls():
    calculator = runpy.run_path(str(CALCULATOR))["Calculator"]("", "1200", max_calls=1)
    replies = ["30 x 40 is 1,200.", "1200 or 7", "none", "<think>1200", "<think>1200</think>"]
    assert [calculator.step(reply).reward for reply in replies] == [1, 0, 0, 0, 0]
    outcomes = [type(calculator.step("<calc>1200</calc>")).__name__ for _ in range(2)]
    assert outcomes == ["Observation", "End"]


def test_the_calculators_config_finds_its_class(monkeypatch):
    monkeypatch.chdir(ROOT)
    config = load_config("examples/calculator.yaml")
    calculator = EnvironmentClass(EnvironmentSpec.of("calculator", config.env).environment_class)(
        "", "1,200"
    )
    assert calculator.step("1200").reward == 1 and config.idle_keys == []
