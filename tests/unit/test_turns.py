"""Environments keep their state over several turns."""

import pytest

from nemo_rl.config.load import load_config, to_yaml
from nemo_rl.environments.spec import Target
from nemo_rl.environments.turns import EnvironmentClass
from nemo_rl.environments.types import Problem, Score
from nemo_rl.errors import UserError
from tests.scoring import open_scorer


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
        ("mine.py", {}, "write path/to/file.py:Class"),
        ("mine.py:Guess", {"costs": 1}, "unexpected keyword argument 'costs'"),
        ("fractions:Fraction", {}, "has no attribute 'step'"),
    ],
)
def test_a_class_that_cannot_serve_is_refused(tmp_path, monkeypatch, target, kwargs, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(
        "class Guess:\n"
        "    def __init__(self, prompt, answer, cost=0): pass\n"
        "    def step(self, reply): pass\n"
    )
    with pytest.raises(UserError, match=f"env.mine.class_path.*{cause}"):
        load(target, **kwargs)


def test_the_resolved_config_keeps_a_users_environment(config_file):
    mine = "env={_override_: true, mine: {class_path: 'a.py:A', kwargs: {b: 1}}}"
    config = load_config(config_file, [mine, "data.default.env_name=mine"])
    config_file.write_text(to_yaml(config))
    assert load_config(config_file).env.own["mine"].kwargs == {"b": 1}
