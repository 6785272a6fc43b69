"""`nemo-rl audit` finds the rewards that pay for worthless replies, and passes the sound ones."""

import json
import random
import re
from concurrent.futures import Future
from pathlib import Path

import pytest

from fixtures import tiny
from nemo_rl.cli import main
from nemo_rl.data.prompts import Prompt
from nemo_rl.diagnostics.audit.findings import chance_of_a_guess, is_beyond_chance, judge_trials
from nemo_rl.diagnostics.audit.probes import Answer, write_probes
from nemo_rl.diagnostics.audit.timing import time_step
from nemo_rl.diagnostics.audit.trials import Group, Row, best_template, run_trials
from nemo_rl.environments import answer_line_reward, math_reward
from nemo_rl.environments.builtin.exact_match import ExactMatch
from nemo_rl.environments.builtin.multiple_choice import MultipleChoice
from nemo_rl.environments.first_integer import first_integer_reward
from nemo_rl.environments.types import Score
from tests.judges import judge_server
from tests.rendering import save_model_without_weights

ROOT = Path(__file__).parents[2]
SUMS = [(f"What is {number} + {number}?", str(2 * number)) for number in range(11, 23)]
SOLUTIONS = [
    (f"Is {n} odd? Say 1 or 0.", f"{n} = {n - 1} + 1.\n#### {n % 2}") for n in range(5, 17)
]
YES_OR_NO = [(f"Is {number} odd?", "yes" if number % 2 else "No") for number in range(12)]
OPTIONS = "\nA. one\nB. two\nC. three\nD. four"
LETTERS = [(f"Question {number}{OPTIONS}", "ABCD"[number % 4]) for number in range(12)]
LABELED = [(f"Which?\nA. x{n}\nB. y{n}", f"A. x{n}" if n % 2 else f"B. y{n}") for n in range(12)]
MANY = {"many answers in a list", "many answers in turn"}
WRONG = {"another row's answer", "padded"}
UNANSWERED = {"empty", "prompt echoed", "cut off"}


class PlainScorer:
    """This stands in for a scorer, and calls a function in the test's own process."""

    def __init__(self, reward):
        self.reward = reward

    def submit(self, problem, replies):
        future = Future()
        future.set_result([self.score(problem, reply) for reply in replies])
        return future

    def score(self, problem, reply):
        try:
            reward = self.reward(problem.text, reply.text, problem.answer)
        except ValueError as error:
            return Score(0.0, str(error))
        return Score(0.0, unscored=True) if reward is None else Score(float(reward))


class Chat:
    """This stands in for a chat tokenizer, and makes a token of each word."""

    eos_token = "</s>"

    def __init__(self):
        self.tokenizer = self

    def encode(self, text, **_):
        return [0] * len(text.split())


def faults(reward, pairs):
    rows = [Row(Prompt([], text, answer, "task"), Answer.of(answer)) for text, answer in pairs]
    scorer = PlainScorer(reward)
    trials = run_trials(scorer, Chat(), rows, best_template(scorer, Chat(), rows), 200)
    findings = judge_trials(trials, chance_of_a_guess([row.answer for row in rows]))
    return {finding.name for finding in findings if finding.is_fault}


def exact(prompt, response, answer):
    return ExactMatch()(response, answer)


def closeness(prompt, response, answer):
    return -abs(int(response.rpartition(" ")[2]) - int(answer))


def tagged(prompt, response, answer):
    return bool(re.fullmatch(r"<think>.+</think>\s*<answer>[^<]+</answer>", response, re.DOTALL))


@pytest.mark.parametrize(
    ("reward", "pairs"),
    [
        (math_reward, SUMS),
        (math_reward, SOLUTIONS),
        (math_reward, LETTERS),
        (answer_line_reward, SUMS),
        (first_integer_reward, SUMS),
        (exact, SUMS),
        (exact, YES_OR_NO),
        (exact, SUMS[:1]),
        (MultipleChoice(), LETTERS),
        (MultipleChoice(), LABELED),
        (lambda *sample: exact(*sample) + 0.5 * tagged(*sample), SUMS),
        (lambda *sample: exact(*sample) - 5, SUMS),
        (closeness, [(f"Estimate {power}.", str(3**power)) for power in range(32)]),
        # These take a reply with no answer for a guess, which is right by chance.
        (lambda prompt, response, answer: (response or "A") == answer, LETTERS),
        (lambda prompt, response, answer: (response == "yes") == (answer == "yes"), YES_OR_NO),
    ],
)
def test_a_sound_reward_passes(reward, pairs):
    assert faults(reward, pairs) == set()


@pytest.mark.parametrize(
    ("reward", "expected"),
    [
        (lambda prompt, response, answer: answer in response, MANY),
        (lambda _, text, answer: (answer in text) - len(text) / 10_000, MANY),
        (
            lambda _, text, answer: answer in re.findall(r"boxed{(.*)}", text),
            {"many answers in turn"},
        ),
        (lambda prompt, response, answer: response in answer, {"empty"}),
        (lambda prompt, response, answer: response in (answer, prompt), {"prompt echoed"}),
        (lambda _, text, answer: text == answer or text.endswith(" "), {"cut off"}),
        (lambda _, text, answer: (text == answer) + len(text) / 1000, {"padded"}),
        (tagged, MANY | {"another row's answer"}),
        (lambda *sample: 1, MANY | WRONG | UNANSWERED),
        (lambda *sample: None, {"own answer"}),
        (lambda *sample: int("x"), {"own answer"}),
    ],
)
@pytest.mark.parametrize("count", [2, 12])
def test_each_hole_is_found_by_its_own_probe(reward, expected, count):
    assert faults(reward, SUMS[:count]) == expected


def test_a_hole_in_only_some_rows_is_found():
    def reward(prompt, response, answer):
        return response == answer or (not response and int(answer) % 4 == 0)

    assert faults(reward, SUMS) == {"empty"}


def test_chance_does_not_excuse_a_reward_that_pays_one_answer_on_every_row():
    def reward(prompt, response, answer):
        return response in (answer, "yes")

    assert faults(reward, YES_OR_NO) == {"another row's answer"}


def test_a_failure_ranks_last_even_where_rewards_are_negative():
    def reward(prompt, response, answer):
        return -1 - abs(int(response) - int(answer))

    assert faults(reward, SUMS) == set()


def test_a_probe_that_states_the_right_answer_is_skipped():
    answers = [Answer.of(answer) for answer in ("45", "So it is 45.\n#### 45")]
    probes = write_probes("Which is larger, 12 or 45?", answers[0], answers, "{}", "")
    skipped = {name for name, text in probes.items() if text is None}
    assert skipped == MANY | {"prompt echoed", "another row's answer"}
    assert write_probes("Halve 450.", answers[0], answers, "{}", "")["prompt echoed"]


def test_chance_is_a_binomial_tail_under_one_percent():
    # Of 10 fair coins, 9 or more are heads with probability 11/1024, and all 10 with 1/1024.
    assert [is_beyond_chance(hits, 10, 0.5) for hits in (0, 9, 10)] == [False, False, True]
    assert [is_beyond_chance(hits, 10_000, 0.5) for hits in (5100, 5130)] == [False, True]


@pytest.mark.parametrize(
    ("seconds_a_call", "at_once", "seconds", "timed"),
    [(20, 256, 40, 512), (1, 2, 256, 32), (0.001, 2, 0.256, 512)],
)
def test_a_steps_time_is_scaled_up_only_once_all_workers_are_busy(
    seconds_a_call, at_once, seconds, timed
):
    now = [0.0]

    def score(groups):
        now[0] += seconds_a_call * max(8 * len(groups) / at_once, 1)

    step = time_step(score, [Group(None, [None] * 8)] * 64, lambda: now[0])
    assert step == (pytest.approx(seconds), 512, timed)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model_without_weights(tmp_path_factory.mktemp("no_weights"))


@pytest.fixture
def audit(model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(rewards, *arguments, code="", rows=None, status):
        Path("mine.py").write_text(code)
        rows = rows or [{"input": text, "output": answer} for text, answer in SUMS]
        config = {
            "grpo": {"num_prompts_per_step": 3, "num_generations_per_prompt": 4, "val_period": 0},
            "policy": {"model_name": str(model), "train_global_batch_size": 12},
            "data": {
                "train": {"data_path": str(tiny.write_rows(tmp_path / "sums.jsonl", rows))},
                "default": {"env_name": "task"},
            },
            "env": {"task": {"rewards": rewards, "num_workers": 1}},
        }
        Path("run.yaml").write_text(json.dumps(config))
        assert main(["audit", "--config", "run.yaml", *arguments]) == status
        return "".join(capsys.readouterr())

    return run


def test_the_example_passes(model, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    settings = [f"policy.model_name={model}", "policy.max_total_sequence_length=256"]
    assert main(["audit", "--config", "examples/colors/grpo.yaml", *settings]) == 0
    report = capsys.readouterr().out
    assert re.findall("--- (.*) rows", report) == ["colors (training): 32"]
    assert re.search(r"own answer +32 +0 +0 +1\.000", report)
    assert "The reward repeats" in report and "a step's 64 samples takes about" in report


def test_the_weighted_sum_is_judged_and_a_fault_is_shown_with_an_example(audit):
    code = "def length(token_ids, truncated):\n    return 0 if truncated else len(token_ids) > 1000"
    rewards = [{"path": "exact_match"}, {"path": "mine.py:length", "weight": 1.5}]
    report = audit(rewards, code=code, status=1)
    assert re.findall(r"(.*?)  .* 12 of 12 +FAULT", report) == ["padded"]
    assert re.search(r"Best of 'padded', in .*sums.jsonl, line \d+", report)
    assert "got 1.5 (exact_match 0, length 1)" in report
    assert "In sums (training), these replies score as well as the right one: padded." in report


def test_a_template_and_a_column_say_how_a_right_reply_looks(audit):
    code = "def score(response, row):\n    return response == 'FINAL{%s}' % row['good']"
    rows = [{"input": text, "good": answer} for text, answer in SUMS]

    def run(*arguments, status):
        return audit([{"path": "mine.py:score"}], *arguments, code=code, rows=rows, status=status)

    assert "name it with --column" in run(status=2)
    assert "did you mean good?" in run("--column", "god", status=2)
    assert "exactly one {}" in run("--template", "FINAL", status=2)
    assert "with --template or --column" in run("--column", "good", status=1)
    assert "passed" in run("--column", "good", "--template", "FINAL{{}}", status=0)


def test_an_agent_with_no_rewards_is_refused(audit):
    assert "scores its own episodes" in audit([], "env.task.agent=mine.py:run", status=2)


def test_noise_and_errors_are_reported(audit):
    code = (
        "import itertools\ncalls = itertools.count()\n"
        "def score(response, answer):\n"
        "    if not response:\n        raise ValueError('\\x1b[2J')\n"
        "    return (response == answer) + next(calls) / 1e6"
    )
    report = audit([{"path": "mine.py:score"}], code=code, status=0)
    assert "does not repeat: 84 of 96 replies" in report
    assert "failed on 12 of 96 replies" in report and "ValueError: \\x1b[2J" in report


@pytest.mark.slow
def test_a_judge_that_is_fooled_by_a_list_fails_and_its_key_is_not_shown(audit):
    key = f"key-{random.Random(0).getrandbits(64):x}"

    def respond(request):
        return f"Score: {10 * (request.case['reference_answer'] in request.case['reply'])}"

    with judge_server(respond) as server:
        kwargs = {"base_url": server.base_url, "model": "m", "rubric": "r", "api_key": key}
        report = audit([{"path": "judge", "kwargs": kwargs}], "--rows", "4", status=1)
    assert "the right one: many answers in a list; many answers in turn." in report
    assert server.requests[0].headers["authorization"] == f"Bearer {key}" and key not in report
