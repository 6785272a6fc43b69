"""A reward gets the arguments that it asks for, and its result is read as documented."""

import sys
from dataclasses import replace

import pytest

from nemo_rl.config.env import RewardConfig
from nemo_rl.data.chat.reasoning import reasoning_of
from nemo_rl.environments.rewards import load_reward
from nemo_rl.environments.spec import RewardSpec, Target
from nemo_rl.environments.types import Problem, Reply, Score, TrainerState
from nemo_rl.errors import UserError

QUESTION = {"role": "user", "content": "P"}
PROBLEM = Problem("P", "A", [QUESTION], {"prompt": "P", "level": 3}, False, TrainerState(4, 9))
REPLY = replace(Reply.of_text("<think>T</think>R", [5, 6], True), raw_text="R</s>")
SAID = {"role": "assistant", "content": REPLY.text}
EVERYTHING = {
    "prompt": "P",
    "response": REPLY.text,
    "answer": "A",
    "row": PROBLEM.row,
    "messages": [QUESTION, SAID],
    "reasoning": "T",
    "raw_response": "R</s>",
    "token_ids": [5, 6],
    "truncated": True,
}


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Load `f` in this process, as an entry of `rewards` or as `env.python.reward`."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def loaded(source, is_python=False, **entry):
        (tmp_path / "mine.py").write_text(source)
        path = f"{tmp_path}/mine.py:f"
        if is_python:
            return load_reward(RewardSpec(Target("env.python.reward", path)))[0]
        return load_reward(RewardSpec.of("env.a.rewards.0", RewardConfig(path=path, **entry)))[0]

    yield loaded
    sys.modules.pop("user_reward", None)


def given(load, parameters, problem=PROBLEM, replies=(REPLY,), **settings):
    """Return the arguments that a function with these parameters is called with."""
    load(f"seen = {{}}\ndef f({parameters}): seen.update(locals())", **settings)(problem, replies)
    return sys.modules["user_reward"].seen


@pytest.mark.parametrize("is_python", [False, True])
@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ("**rest", {"rest": EVERYTHING}),
        (", ".join(reversed(EVERYTHING)), EVERYTHING),
        ("response, row", {"response": REPLY.text, "row": PROBLEM.row}),
        ("response, answer, scale=2", {"response": REPLY.text, "answer": "A", "scale": 2}),
        ("q, r, a", {"q": "P", "r": REPLY.text, "a": "A"}),
        ("prompt, r, a, *, truncated", {"prompt": "P", "r": REPLY.text, "a": "A", "truncated": 1}),
        ("*args", {"args": ("P", REPLY.text, "A")}),
        ("*args, **kwargs", {"args": ("P", REPLY.text, "A"), "kwargs": {}}),
    ],
)
def test_a_function_gets_what_it_names(load, is_python, parameters, expected):
    assert given(load, parameters, is_python=is_python) == expected


@pytest.mark.parametrize(
    "parameters",
    [
        "prompt, response, truth=None",
        "task, answer, truth",
        "prompt, answer, truth=None",
        "question, answer, response",
        "messages, completion, truth",
        "prompt, raw_response, truth",
        "question, reply, row",
        "prompts, completions, answers",
    ],
)
def test_the_python_reward_may_call_its_three_arguments_anything(load, parameters):
    seen = given(load, parameters, is_python=True)
    assert [seen[name.split("=")[0]] for name in parameters.split(", ")] == ["P", REPLY.text, "A"]


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        ("prompt, answer, response", "could be the reply"),
        ("response, answer, level", "nothing supplies its argument `level`"),
        ("prompts, completions, answer, **_", "with per: group"),
    ],
)
def test_a_python_reward_is_refused_rather_than_given_the_wrong_texts(load, parameters, cause):
    with pytest.raises(UserError, match=cause):
        given(load, parameters, is_python=True)


@pytest.mark.parametrize("is_python", [False, True])
@pytest.mark.parametrize("parameters", ["*args", "p, r, a"])
def test_a_decorator_that_takes_no_keywords_gets_the_usual_three(load, is_python, parameters):
    source = (
        "import functools\n"
        "def g(prompt, response, answer): return (prompt, answer) == ('P', 'A')\n"
        f"@functools.wraps(g)\ndef f({parameters}): return g({parameters})"
    )
    assert load(source, is_python)(PROBLEM, [REPLY]) == [Score(1)]


def test_a_setting_in_third_place_is_not_taken_for_the_answer(load):
    assert given(load, "prompt, response, limit=7")["limit"] == 7
    assert given(load, "prompt, response, limit", kwargs={"limit": 8})["limit"] == 8


def test_a_call_that_changes_its_kwargs_changes_only_its_own(load):
    reward = load("def f(hints): return hints.pop()", kwargs={"hints": [1, 2]})
    assert [reward(PROBLEM, [REPLY]) for _ in range(2)] == [[Score(2)]] * 2


def test_a_class_is_built_once_with_the_kwargs(load):
    source = (
        "class f:\n"
        "    def __init__(self, start): self.count = start\n"
        "    def __call__(self, response): self.count += 1; return self.count\n"
    )
    reward = load(source, kwargs={"start": 10})
    assert [reward(PROBLEM, [REPLY])[0].reward for _ in range(2)] == [11, 12]


def test_an_async_function_behind_a_plain_wrapper_is_awaited(load):
    reward = load("async def g(): return 0.5\ndef f(response): return g()")
    assert reward(PROBLEM, [REPLY]) == [Score(0.5)]


@pytest.mark.parametrize(
    ("source", "entry", "cause"),
    [
        ("def f(response, level): ...", {}, "nothing supplies its argument `level`.*ask for `row`"),
        ("def f(response, answer, level): ...", {}, "nothing supplies its argument `level`"),
        ("def f(response): ...", {"kwargs": {"limt": 1}}, "unexpected keyword argument 'limt'"),
        ("def f(prompts, completions, answer, **_): ...", {}, "with per: group"),
        ("def f(prompt, response, answer): ...", {"per": "group"}, "remove per: group"),
        ("def f(completions): ...", {"per": "group", "kwargs": {"n": 1}}, "unexpected keyword"),
        ("class f:\n def __init__(self, n): ...", {}, "missing 1 required positional argument"),
        ("class f: ...", {}, "cannot be called"),
    ],
)
def test_a_function_that_cannot_be_called_is_refused_by_its_key(load, source, entry, cause):
    with pytest.raises(UserError, match=rf"env\.a\.rewards\.0\.path=.*mine\.py:f.*{cause}"):
        load(source, **entry)


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        ("None", Score(0, unscored=True)),
        ("{'reward': None, 'n': 2}", Score(0, extras={"n": 2}, unscored=True)),
        (
            "{'reward': 0.5, 'ok': True, 'why': '7', 'gone': None, 'bad': float('inf')}",
            Score(0.5, extras={"ok": 1}, notes={"why": "7", "bad": "inf"}),
        ),
        ("{'score': 1}", "a map with no `reward`, only the keys ['score']"),
        ("{'reward': '1'}", "'1', not a finite number"),
        ("float('nan')", "nan, not a finite number"),
        ("{'reward': 1, **dict.fromkeys(range(101), 0)}", "101 values to log; at most 100"),
    ],
)
def test_a_result_is_a_number_a_map_or_none(load, result, expected):
    if isinstance(expected, str):
        expected = Score(0, f"the reward function returned {expected}")
    assert load(f"def f(): return {result}")(PROBLEM, [REPLY]) == [expected]


@pytest.mark.parametrize("result", ["None", "{'reward': None}"])
def test_none_from_the_python_reward_is_an_error(load, result):
    (score,) = load(f"def f(): return {result}", is_python=True)(PROBLEM, [REPLY])
    assert score == Score(0, "the reward function returned None, not a finite number")


def test_a_traceback_starts_in_the_users_code_and_keeps_its_cause(load):
    source = "def f(row):\n try: row['gone']\n except KeyError as e: raise ValueError('no') from e"
    (score,) = load(source)(PROBLEM, [REPLY])
    assert score.error == "ValueError: no" and "KeyError: 'gone'" in score.traceback
    assert 'mine.py", line 3, in f' in score.traceback and "nemo_rl" not in score.traceback


def test_a_group_function_gets_lists_as_trl_gives_them(load):
    replies = [REPLY, Reply.of_text("S", [7])]
    seen = given(load, "completions, **rest", replies=replies, per="group")
    assert seen["completions"] == [REPLY.text, "S"]
    assert callable(seen["rest"].pop("log_metric")) and callable(seen["rest"].pop("log_extra"))
    assert seen["rest"] == {
        "prompts": ["P", "P"],
        "completion_ids": [[5, 6], [7]],
        "level": [3, 3],
        "trainer_state": TrainerState(global_step=4, max_steps=9),
    }


def test_a_group_function_gets_messages_if_the_row_has_them(load):
    problem = replace(PROBLEM, is_conversational=True)
    seen = given(load, "prompts, completions", problem, per="group")
    assert seen == {"prompts": [[QUESTION]], "completions": [[SAID]]}


def test_a_group_function_returns_a_result_for_each_sample_and_may_log(load):
    source = (
        "def f(log_metric, log_extra):\n"
        "    log_metric('m', 2), log_extra('x', 'abcde')\n"
        "    return [1, None, float('nan'), {'reward': 3, 'k': 4}, 'no']\n"
    )
    scores = load(source, per="group")(PROBLEM, [REPLY] * 5)
    assert [score.reward for score in scores] == [1, 0, 0, 3, 0]
    assert [score.unscored for score in scores] == [False, True, True, False, False]
    assert [bool(score.error) for score in scores] == [False] * 4 + [True]
    assert (scores[3].extras, scores[3].notes) == ({"m": 2, "k": 4}, {"x": "d"})


@pytest.mark.parametrize("result", ["[1]", "[1, 2, 3]", "1", "None", "'12'", "{0: 1, 1: 1}"])
def test_a_group_result_of_the_wrong_shape_fails_the_group(load, result):
    scores = load(f"def f(): return {result}", per="group")(PROBLEM, [REPLY] * 2)
    error = f"the reward function returned {result}, not a list of 2 rewards"
    assert scores == [Score(0, error)] * 2


@pytest.mark.parametrize(
    ("response", "reasoning"),
    [
        ("7", ""),
        ("<think>\n6\n</think>7", "6"),
        ("6</think>7", "6"),
        ("so <think>6", "6"),
        ("<think>5</think>6[THINK]7[/THINK]8", "5\n7"),
    ],
)
def test_reasoning_is_the_text_of_the_blocks(response, reasoning):
    assert reasoning_of(response) == reasoning
