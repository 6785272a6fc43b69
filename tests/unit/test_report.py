"""These tests check what `nemo-rl report` reads from log folders, and what it puts in the page."""

import base64
import gzip
import json
import math
import re
from collections import Counter
from pathlib import Path

import pytest

from nemo_rl.cli import main
from tests.logs import sample, write_run


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def data_of(name):
    """Return the values that the page has packed into its element `name`."""
    packed = re.search(f'id="{name}">(.*?)</script>', Path("report.html").read_text(), re.DOTALL)
    lines = [gzip.decompress(base64.b64decode(line)) for line in packed[1].split("\n")]
    return [json.loads(line, parse_constant=pytest.fail) for line in lines]


def report(*words):
    assert main(["report", *map(str, words)]) == 0
    return data_of("index")[0]


def curves(index, metric="train/reward"):
    return {run["name"]: run["curves"][metric] for run in index["runs"]}


def test_the_parts_of_a_resumed_run_are_joined_and_the_later_of_a_repeated_step_counts():
    write_run(Path("logs/exp_001"), [1, 2, 3, 4])
    write_run(Path("logs/exp_002"), [1, 2], checkpoints="elsewhere")
    write_run(Path("logs/exp_003"), [])
    write_run(Path("logs/exp_004"), [3], lambda _: [sample(0, 9)], lambda _: {"train/reward": 9})
    index = report("logs")
    assert curves(index) == {
        "exp_001 + exp_004": {"steps": [1, 2, 3], "values": [0.1, 0.2, 9]},
        "exp_002": {"steps": [1, 2], "values": [0.1, 0.2]},
    }
    assert "left out: 2 in all" in index["runs"][0]["notices"][0]
    assert [group["rewards"] for group in index["groups"] if group["step"] >= 3] == [[9]]
    assert curves(report("logs/exp_001"))["exp_001"]["steps"] == [1, 2, 3, 4]


def test_a_run_that_started_afresh_is_not_joined_to_the_one_before():
    for number, steps in enumerate(([1, 2], [1, 2], [3]), 1):
        write_run(Path(f"logs/exp_00{number}"), steps)
    assert list(curves(report("logs"))) == ["exp_001", "exp_002 + exp_003"]
    assert list(curves(report("logs/exp_001", "logs/exp_003"))) == ["exp_001", "exp_003"]


def test_runs_of_the_same_folder_name_are_told_apart_and_none_is_read_twice():
    write_run(Path("a/exp_001"), [1])
    write_run(Path("b/exp_001"), [1])
    names = [run["name"] for run in report("a", "b", "a/exp_001")["runs"]]
    assert names == ["a/exp_001", "b/exp_001"]


def test_a_run_killed_in_the_middle_of_a_line_loses_only_that_step():
    metrics = write_run(Path("run"), [1, 2, 3]) / "metrics.jsonl"
    metrics.write_bytes(metrics.read_bytes()[:-9])
    index = report("run")
    assert curves(index)["run"]["steps"] == [1, 2] and index["runs"][0]["notices"] == []
    assert {group["step"] for group in index["groups"]} == {1, 2}


def test_damage_is_named_and_no_sample_gets_the_tokens_of_another(capsys):
    def samples(step):
        return [sample(0, number, logprobs=[-number, 0]) for number in range(3)]

    run = write_run(Path("run"), [1, 2, 3], samples)
    for step, first_line in ((1, b"\0\xff{\n"), (2, b"")):
        path = run / f"train_data_step{step}.jsonl"
        path.write_bytes(first_line + path.read_bytes().partition(b"\n")[2])
    tokens = run / "train_tokens_step3.npz"
    tokens.write_bytes(tokens.read_bytes()[:200])
    report(run)
    logprobs = [
        [shown.get("logprobs") for shown in data_of(f"text-0-train-{step}")[0]["samples"]]
        for step in (1, 2, 3)
    ]
    assert logprobs == [[[-1000, 0], [-2000, 0]], [None] * 2, [None] * 3]
    warnings = capsys.readouterr().err
    assert "train_data_step1.jsonl has lines that cannot be read" in warnings
    assert "train_tokens_step3.npz is damaged" in warnings


def test_numbers_that_are_not_finite_become_null():
    bad = sample(0, math.nan, "abc", logprobs=[-math.inf, -1, -1], gaps=[0, math.nan, -0.25])
    run = write_run(Path("run"), [1], lambda _: [bad], lambda _: {"train/reward": math.nan})
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 2, "train/reward": Infinity}\n')
    index = report(run)
    assert curves(index)["run"] == {"steps": [1, 2], "values": [None, None]}
    assert (index["groups"][0]["rewards"], index["groups"][0]["gap"]) == ([None], 0.25)
    (shown,) = data_of("text-0-train-1")[0]["samples"]
    assert (shown["logprobs"], shown["gaps"]) == ([None, -1000, -1000], [None, None, -250])


def test_samples_of_version_0_1_are_grouped_by_the_configs_group_size():
    def samples(step):
        old = {"prompt": "same", "response": "r", "answer": "1", "environment": "math"}
        return [old | {"reward": reward, "response_tokens": 2} for reward in (0, 1, 1, 1)]

    groups = report(write_run(Path("run"), [1], samples, grpo={"num_generations_per_prompt": 2}))
    found = [(group["source"], group["rewards"]) for group in groups["groups"]]
    assert found == [("math", [0, 1]), ("math", [1, 1])]


def test_a_long_run_keeps_to_the_budget_evenly_and_any_step_can_be_had_whole(capsys):
    run = write_run(Path("run"), range(1, 101))
    groups = report(run, "--text-mb", 0.01, "--steps", "7,50-51")["groups"]
    assert len(groups) == 400
    held = [group for group in groups if "text" in group]
    assert f"the text of {len(held)} of 400 groups" in capsys.readouterr().out
    whole = {step for step, count in Counter(group["step"] for group in held).items() if count == 4}
    assert whole == {7, 50, 51}
    spread = [group for group in held if group["step"] not in whole]
    assert {(group["step"] - 1) // 10 for group in spread} == set(range(10))
    by_source = Counter(group["source"] for group in spread)
    assert spread[0]["step"] == 100 and abs(by_source["sums"] - by_source["words"]) <= 1
    texts = re.findall(r'id="text-0-train-(\d+)">([^<]*)', Path("report.html").read_text())
    assert sum(len(text) for step, text in texts if int(step) not in whole) == pytest.approx(
        10_000, rel=0.06
    )


def test_a_secret_in_a_saved_config_stays_out_of_the_page():
    run = write_run(Path("run"), [1], env={"judge": {"kwargs": {"api_key": "planted-value"}}})
    assert report(run)["runs"][0]["config"]["env.judge.kwargs.api_key"] == "<hidden>"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["absent"], "absent is not a folder"),
        (["empty"], "empty holds no metrics.jsonl"),
        (["starting"], "no step has been logged in starting yet"),
        (["garbled"], "metrics.jsonl is a step in JSON and UTF-8"),
        (["run", "--steps", "9"], "--steps 9 names no logged step; the logs go from step 1 to"),
        (["run", "--output", "run/metrics.jsonl"], "must name an HTML file"),
    ],
)
def test_a_mistake_is_named_and_an_earlier_report_is_kept(capsys, words, message):
    write_run(Path("run"), [1, 2])
    write_run(Path("starting"), [])
    (write_run(Path("garbled"), []) / "metrics.jsonl").write_text("step,reward\n1,0.5\n")
    Path("empty").mkdir()
    Path("report.html").write_text("earlier")
    assert main(["report", *words]) == 2
    assert message in capsys.readouterr().err and Path("report.html").read_text() == "earlier"


@pytest.mark.parametrize("option", ["--steps=5-2", "--steps=x", "--text-mb=-1", "--text-mb=nan"])
def test_a_bad_option_is_refused(capsys, option):
    with pytest.raises(SystemExit):
        main(["report", "run", option])
    assert "expected" in capsys.readouterr().err
