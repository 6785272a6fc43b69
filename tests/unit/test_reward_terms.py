"""An environment's `rewards` are checked at the start, weighted, summed and logged."""

import logging
from types import SimpleNamespace

import pytest
import torch

from fixtures import tiny
from nemo_rl.config.load import load_config
from nemo_rl.config.policy import TokenizerConfig
from nemo_rl.data.chat.tokenizer import ChatTokenizer
from nemo_rl.data.prompts import Prompt, PromptLimits, load_prompts
from nemo_rl.environments.arguments import Needs
from nemo_rl.environments.row_checks import check_rows
from nemo_rl.environments.spec import Target
from nemo_rl.environments.types import Score
from nemo_rl.errors import UserError
from nemo_rl.rollouts.metrics import mean_reward, rollout_metrics, term_metrics, validation_metrics
from nemo_rl.rollouts.tracebacks import TracebackLog
from nemo_rl.rollouts.types import Rollout
from tests.scoring import open_scorer, score

REWARDS = """
async def first(response):
    return eval(response)[0]

def second(completions, scale):
    values = [eval(completion)[1] for completion in completions]
    return [value and {"reward": scale * value, "size": len(values)} for value in values]
"""
OWN = ("env.python.reward=null", "data.default.env_name=task")


def test_the_reward_is_the_weighted_sum_of_the_terms_that_apply(tmp_path):
    (tmp_path / "mine.py").write_text(REWARDS)
    rewards = [
        {"path": f"{tmp_path}/mine.py:first", "weight": -0.5},
        {"path": f"{tmp_path}/mine.py:second", "name": "b", "per": "group", "kwargs": {"scale": 3}},
    ]
    with open_scorer("task", rewards=rewards) as scorer:
        scores = score(scorer, "", ["2, 1", "2, None", "None, None", "0, None", "'no', 1"], "")
    error = "first: the reward function returned 'no', not a finite number"
    assert scores == [
        Score(2, terms={"first": 2, "b": 3}, extras={"b/size": 5}),
        Score(-1, terms={"first": 2, "b": None}),
        Score(0, terms={"first": None, "b": None}, unscored=True),
        Score(0, terms={"first": 0, "b": None}),
        Score(0, error, terms={"first": None, "b": 3}, extras={"b/size": 5}),
    ]
    assert term_metrics("train", [SimpleNamespace(score=it) for it in scores]) == {
        "train/reward/first": 4 / 3,
        "train/reward/b": 3,
        "train/reward/b/size": 5,
        "train/unscored_samples": 1,
    }


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("task.rewards=[{path: maths}]", "env.task.rewards.0.path=maths.*did you mean math"),
        (
            "task.rewards=[{path: math, wieght: 1}]",
            "env.task.rewards.0.wieght.*did you mean weight",
        ),
        ("task.rewards=[{path: math, per: batch}]", "'sample' or 'group'"),
        ("task.rewards=[{path: math, name: a/b}]", "a slash divides"),
        ("task.rewards=[{path: 'a.py:f'}, {path: 'b.py:f'}]", "logged as train/reward/f"),
        (
            "task={class_path: 'a.py:A', rewards: [{path: 'a.py:environment'}]}",
            "reward/environment",
        ),
        ("task.rewards=[]", "nothing scores its replies"),
        ("task={kwargs: {a: 1}, rewards: [{path: math}]}", "move it into an entry of rewards"),
        ("python.rewards=[{path: math}]", "list them under a name of your own"),
    ],
)
def test_a_mistake_in_the_list_is_explained(config_file, setting, cause):
    with pytest.raises(UserError, match=cause):
        load_config(config_file, [*OWN, f"env.{setting}"])


@pytest.fixture
def prompts_of(config_file, model_folder):
    chat = ChatTokenizer(model_folder, TokenizerConfig())

    def loaded(rows, *overrides):
        tiny.write_rows(config_file.with_name("train.jsonl"), rows)
        config = load_config(config_file, [*OWN, "env.task.rewards=[{path: math}]", *overrides])
        return load_prompts(config.data, chat, PromptLimits.of(config, tiny.VOCAB))[0]

    return loaded


def test_a_prompt_has_every_column_of_its_source_and_its_messages(prompts_of, tmp_path):
    (tmp_path / "system.txt").write_text("hi")
    asked = [{"role": "user", "content": "b"}]
    rows = [{"input": "a", "output": 1, "tests": [{"n": 2}]}, {"input": asked, "level": 3}]
    first, second = prompts_of(rows, f"data.default.system_prompt_file={tmp_path}/system.txt")
    assert first.row == rows[0] | {"level": None}
    assert second.row == rows[1] | {"output": None, "tests": None}
    assert second.messages == [{"role": "system", "content": "hi"}, *asked]
    assert [(it.answer, it.is_conversational) for it in (first, second)] == [
        ("1", False),
        (None, True),
    ]
    assert first.source == "train"


@pytest.mark.parametrize(
    ("answers", "path", "needs", "cause"),
    [
        ([None, None], "a.py:f", Needs(columns=["level"]), None),
        ([None, "1"], "a.py:f", Needs(answer=True), None),
        (["1", "1"], "a.py:f", Needs(columns=["solution"]), "takes `solution`.*only 'input'"),
        ([None, None], "a.py:f", Needs(answer=True), "needs an answer.*line 1.*output_key"),
        (["1", None], "math", Needs(answer=True), "needs an answer.*line 2"),
    ],
)
def test_rows_must_have_what_their_rewards_ask_for(prompts_of, answers, path, needs, cause):
    rows = [{"input": "a", "level": 1, "output": answer} for answer in answers]
    (source,) = prompts_of(rows).sources
    if cause is None:
        check_rows(source, [(Target("key", path), needs)])
        assert len(source.numbers) == 2
    else:
        with pytest.raises(UserError, match=f"key={path} {cause}"):
            check_rows(source, [(Target("key", path), needs)])


def test_each_traceback_is_shown_once_whatever_its_message(caplog):
    tracebacks = TracebackLog()
    prompt = SimpleNamespace(where="rows.jsonl, line 4", row={"level": 3})
    with caplog.at_level(logging.WARNING):
        for line, message in [(1, "a"), (1, "b"), (2, "c")]:
            traceback = f'Traceback:\n  File "mine.py", line {line}, in f\nKeyError: {message}'
            tracebacks.show_if_new(traceback, prompt)
    first, second = caplog.messages
    assert "KeyError: a" in first and "KeyError: c" in second
    assert "rows.jsonl, line 4" in first and "{'level': 3}" in first


@pytest.mark.parametrize(("scores", "mean"), [((-4.0, -2.0), -3.5), ((4.0, 2.0), 1.5)])
def test_failures_do_not_raise_a_mean_of_negative_rewards(scores, mean):
    """These metrics rank checkpoints. The second group has only failures."""
    prompt, failed = Prompt([], "", None, "task"), [Score(0.0, "too long")] * 2
    rollouts = [Rollout(prompt, [], "", it, False, 0) for it in (*map(Score, scores), *failed)]
    assert validation_metrics([rollouts[:2], rollouts[2:]])["validation/accuracy"] == mean
    assert rollout_metrics(rollouts, torch.tensor([scores, (0, 0)]))["train/reward"] == mean
    assert mean_reward(rollouts) == mean
