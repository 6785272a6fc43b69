"""The rewards pay right answers, and no failure of a reward stops the scorer."""

import multiprocessing
import runpy
import signal

import pytest

from nemo_rl.cluster.signals import keep_signals_blocked
from nemo_rl.environments import answer_line_reward, math_reward
from nemo_rl.environments.first_integer import first_integer_reward
from nemo_rl.environments.rewards import load_reward
from nemo_rl.environments.spec import RewardSpec, Target
from nemo_rl.environments.types import Score
from nemo_rl.errors import UserError
from tests.functional.command import ROOT
from tests.scoring import open_scorer, score


@pytest.mark.parametrize(
    ("answer", "response", "reward"),
    [
        ("1/2", r"so \boxed{0.5}", 1),
        (r"1-\sqrt{2}", r"\boxed{1}", 0),
        (r"1-\sqrt{2}", r"\boxed{-\sqrt{2}+1}", 1),
        (r"$\frac{3}{4}$", r"\boxed{3/4}", 1),
        ("1,000", r"\boxed{1000}", 1),
        ("72", "48 + 24 = 72, so she sold 72", 1),
        ("72", r"It is not 72 but \boxed{71}", 0),
        ("72", "", 0),
        ("6", r"The final answer is $5$. I hope. \boxed{5}, no, \boxed{6}, or \boxed{7", 1),
        ("1e-05", r"\boxed{0.00001}", 1),
        ("1e-05", r"\boxed{e-5}", 0),
        (r"\{1,2\}", r"\boxed{\{2, 1\}}", 1),
    ],
)
def test_final_answers_are_compared_as_math(answer, response, reward):
    assert math_reward("", response, answer) == reward


@pytest.mark.parametrize(
    ("response", "reward"),
    [
        ("Answer: 3\nNo.\nAnswer: $1/2$.", 1),
        ("**Answer:** 0.5", 1),
        ("**Answer**: 0.5", 1),
        (r"Answer: \boxed{\frac12}", 1),
        (r"Answer: 0.5-\sqrt{2}", 0),
        (r"\boxed{0.5}", 0),
    ],
)
def test_the_last_answer_line_counts(response, reward):
    assert answer_line_reward("", response, "1/2") == reward


def test_only_the_first_integer_counts():
    replies = ["42 or 17", "17 or 42", "421", "-42", "none"]
    assert [first_integer_reward("", reply, "42") for reply in replies] == [1, 0, 0, 0, 0]


def test_the_example_reward_does_not_take_a_longer_number_for_the_answer():
    reward = runpy.run_path(str(ROOT / "examples/custom_reward.py"))["bare_answer"]
    replies = ["42", "<think>7</think> 42", "42, not 7", "421", "42.5", "<think>42"]
    assert [reward("", reply, "42") for reply in replies] == [1, 1, 0.5, 0, 0, 0]


def test_a_reply_that_freezes_the_verifier_is_killed_and_the_rest_are_scored():
    others = set(multiprocessing.active_children())
    with open_scorer("math", timeout_seconds=3) as scorer:
        (first_process,) = set(multiprocessing.active_children()) - others
        scores = score(scorer, "", [r"\boxed{4}", r"\boxed{9^{9^{9^9}}}", r"\boxed{4}"], "4")
        assert scores == [Score(1), Score(0, "no result within 3 s"), Score(1)]
        assert not first_process.is_alive()


def test_a_users_reward_can_fail_in_any_way_without_taking_others_along(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "outcomes.py").write_text(
        "OUTCOMES = {'ok': True, 'nan': float('nan'), 'text': '1'}"
    )
    (tmp_path / "mine.py").write_text(
        "import os\nfrom outcomes import OUTCOMES\n"
        "def reward(prompt, response, answer):\n"
        "    assert (prompt, answer) == ('p', [1])\n"
        "    return os._exit(3) if response == 'exit' else OUTCOMES[response]\n"
    )
    with open_scorer("python", reward="mine.py:reward") as scorer:
        scores = score(scorer, "p", ["nan", "text", "other", "exit", "ok"], [1])
    assert [score.reward for score in scores] == [0, 0, 0, 0, 1]
    assert [score.error for score in scores] == [
        "the reward function returned nan, not a finite number",
        "the reward function returned '1', not a finite number",
        "KeyError: 'other'",
        "the reward's process ended with status 3",
        None,
    ]


def test_a_reward_is_found_in_a_module_whose_name_is_no_identifier(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my-rewards").mkdir()
    (tmp_path / "my-rewards/01_short.py").write_text("def score(*texts): return 0.5")
    with open_scorer("python", reward="my-rewards.01_short:score") as scorer:
        assert score(scorer, "", [""], "") == [Score(0.5)]


def test_a_reward_outlasts_sigterm_and_what_it_starts_does_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(
        "import multiprocessing, signal, subprocess, time\n"
        "def reward(prompt, response, answer):\n"
        "    signal.raise_signal(signal.SIGTERM)\n"
        "    program = subprocess.Popen(['sleep', '9'])\n"
        "    fork = multiprocessing.get_context('fork').Process(target=time.sleep, args=[9])\n"
        "    fork.start(), time.sleep(1), fork.terminate(), program.terminate(), fork.join()\n"
        "    return fork.exitcode + program.wait()\n"
    )
    keep_signals_blocked()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # As in an actor.
    try:
        with open_scorer("python", reward="mine.py:reward") as scorer:
            assert score(scorer, "", [""], "") == [Score(-2 * signal.SIGTERM)]
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("mine.py", "write path/to/file.py:function"),
        ("gone.py:reward", "No such file"),
        ("math:reward", "has no attribute 'reward'"),
        ("math:sqrt", "nothing supplies its argument `x`"),
        ("math:pi", "this float cannot be called"),
    ],
)
def test_a_reward_that_cannot_be_called_is_refused(target, cause):
    with pytest.raises(UserError, match=cause):
        load_reward(RewardSpec(Target("env.python.reward", target)))
