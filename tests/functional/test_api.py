"""A script's own loop, over `nemo_rl.api.open_run`, is right in any order of the verbs."""

import json
import os
import re
import runpy
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context
from functools import partial
from textwrap import indent

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
import yaml

from fixtures import tiny
from nemo_rl.api import RunStopped, UserError, open_run
from nemo_rl.environments import End
from nemo_rl.rollouts.weight_sync import WeightSync
from tests.functional import with_mismatch
from tests.functional.command import ROOT, metrics, run
from tests.functional.jobs import overlapping
from tests.functional.launching import IN_PROCESS, TWO_WORKERS, call_main, grpo, slow
from tests.functional.outputs import assert_same_state, samples, saved_tensors, untimed_lines

EXAMPLE = ROOT / "examples/own_loop.py"
HELD_OUT = "data.train.split_validation_size=0.25"
WARM_UP = (
    "policy.scheduler={name: torch.optim.lr_scheduler.LinearLR, "
    "kwargs: {start_factor: 0.25, total_iters: 3}}"
)


@pytest.fixture
def opened(config_file, monkeypatch):
    """Return a function that opens the tiny run in this process."""
    monkeypatch.chdir(config_file.parent)
    return partial(open_run, config_file, IN_PROCESS)


def train_to_the_end(run):
    with run:
        for _ in run.steps():
            run.train(run.sample())


def by_ratio(logprobs, old_logprobs, generation_logprobs, advantages):
    moved, drift = (logprobs - old_logprobs).abs(), (old_logprobs - generation_logprobs).abs()
    return {"loss": -advantages * (logprobs - old_logprobs).exp(), "moved": moved, "drift": drift}


def test_the_plain_loop_is_the_command_bit_for_bit(opened, config_file, tmp_path):
    settings = (
        "grpo={max_num_steps: 3, val_at_start: true, val_period: 2}",
        "policy={train_global_batch_size: 8, generation: {top_p: 0.9}}",
        HELD_OUT,
        WARM_UP,
    )
    grpo(config_file, IN_PROCESS, *settings, "checkpointing.checkpoint_dir=command")
    train_to_the_end(opened(*settings))
    assert untimed_lines(tmp_path, 2) == untimed_lines(tmp_path, 1)
    assert metrics(tmp_path, 2)[3].keys() == metrics(tmp_path, 1)[3].keys()
    assert samples(tmp_path, 3, 2) == samples(tmp_path, 3, 1)
    assert_same_state(tmp_path / "results/step_3", tmp_path / "command/step_3")


@pytest.mark.parametrize("layout", [pytest.param(IN_PROCESS, id="in-process"), slow(TWO_WORKERS)])
def test_the_example_takes_the_updates_of_the_command(tmp_path, model_folder, monkeypatch, layout):
    """Every row's answer is 1, which a random model now and then gives as its first number."""
    (tmp_path / "rows.jsonl").write_text('{"input": "say 1", "output": "1"}\n' * 48)
    reward = re.search(r"def correct.*\n.*", EXAMPLE.read_text())[0]
    (tmp_path / "reward.py").write_text(f"import re\n{reward}")
    settings = (
        layout,
        f"policy={{model_name: {model_folder}, train_global_batch_size: 32}}",
        "policy={train_micro_batch_size: 32, optimizer: {name: torch.optim.SGD}}",
        "policy.optimizer.kwargs={_override_: true, lr: 0.1}",
        "grpo={max_num_steps: 3, val_at_start: false, val_at_end: false}",
        "grpo={num_generations_per_prompt: 16, num_prompts_per_step: 4}",
        "data={_override_: true, train: {data_path: rows.jsonl}, default: {env_name: python}}",
        "env.python.num_workers=1",
        "cluster.device=cpu",
    )
    same = "grpo.use_leave_one_out_baseline=false", "env.python.reward=reward.py:correct"
    if layout == IN_PROCESS:
        monkeypatch.setattr(sys, "argv", [str(EXAMPLE), *settings])
        call_main(lambda _: runpy.run_path(EXAMPLE, run_name="__main__") and 0, cwd=tmp_path)
    else:
        run(sys.executable, EXAMPLE, *settings, cwd=tmp_path)
    config = tmp_path / "command.yaml"
    config.write_text("defaults: configs/quickstart.yaml")
    grpo(config, *settings, *same)

    ours, theirs = untimed_lines(tmp_path, 1), untimed_lines(tmp_path, 2)
    assert all("own/solved" in line for line in ours) and len(ours) == 3
    assert any(line["train/grad_norm"] > 0.1 for line in ours)
    for own, built_in in zip(ours, theirs, strict=True):
        assert {name: own[name] for name in built_in} == pytest.approx(built_in, rel=1e-4, abs=1e-6)
    folders = (tmp_path / f"results/{name}/step_3" for name in ("own_loop", "quickstart"))
    torch.testing.assert_close(*(saved_tensors(folder / "policy/weights") for folder in folders))


def test_old_logprobs_stay_those_of_the_weights_that_sampled(opened):
    with opened() as run:
        for step in run.steps():
            if step == 1:
                first, second = run.sample(), run.sample()
                before = run.logprobs(first)
                assert run.train(first, by_ratio)["train/loss_fn/moved"] == 0
                moved = (run.logprobs(first) - before).abs().sum() / first.lengths.sum()
                again = run.train(first, by_ratio)
                assert again["train/loss_fn/moved"] == pytest.approx(moved.item(), rel=1e-3)
                assert moved > 0.01 and again["train/loss_fn/drift"] < 1e-4
                torch.testing.assert_close(run.logprobs(first, "reference"), before)
                fresh = run.train(run.sample(), by_ratio)  # The engines must not be stale.
                assert fresh["train/loss_fn/moved"] == 0 and fresh["train/loss_fn/drift"] < 1e-4
            else:
                late = run.train(second, by_ratio)
                assert late["train/loss_fn/moved"] > 0.01 and late["train/loss_fn/drift"] < 1e-4


@pytest.mark.slow
def test_two_draws_of_one_prompt_in_a_step_differ(opened, tmp_path):
    (tmp_path / "train.jsonl").write_text('{"input": "say 1", "output": "1"}\n' * 8)
    with opened() as run:
        next(run.steps())
        first, second = run.sample(), run.sample()
    assert first.prompts == second.prompts == ["say 1"] * 4
    assert first.responses != second.responses


def test_engines_that_sleep_are_woken_to_sample_and_put_to_sleep_to_train(opened, monkeypatch):
    """No engine sleeps on a CPU, so this follows the calls that would wake it or let it sleep."""
    calls = []

    def record(name, method):
        def recorded(sync, timer):
            calls.append(name)
            method(sync, timer)

        monkeypatch.setattr(WeightSync, method.__name__, recorded)

    record("wake", WeightSync.sync_weights)
    record("sleep", WeightSync.release_gpus)
    with opened(HELD_OUT) as run:
        next(run.steps())
        groups = run.sample()
        for verb, expected in [
            (run.sync_weights, []),
            (partial(run.logprobs, groups), ["sleep"]),
            (partial(run.train, groups), []),
            (run.evaluate, ["wake", "sleep"]),
            (run.sample, ["wake"]),
            (partial(run.train, groups), ["sleep"]),
            (run.sync_weights, ["wake"]),
            (run.save, ["sleep"]),
        ]:
            calls.clear()
            verb()
            assert calls == expected, verb


@pytest.mark.slow
def test_a_loop_of_uneven_steps_resumes_bit_for_bit(opened, tmp_path):
    def train(folder, stop_after=None):
        settings = "grpo.max_num_steps=4", WARM_UP, f"checkpointing.checkpoint_dir={folder}"
        with opened(*settings) as run:
            for step in run.steps():
                groups = run.sample()
                for _ in range((2, 0, 1, 2)[step - 1]):
                    run.train(groups)
                if step == stop_after:
                    break

    train("whole")
    train("parts", stop_after=3)
    train("parts")
    assert_same_state(tmp_path / "parts/step_4", tmp_path / "whole/step_4")
    assert untimed_lines(tmp_path, 2) + untimed_lines(tmp_path, 3) == untimed_lines(tmp_path, 1)
    rates = [line.get("train/lr") for line in untimed_lines(tmp_path, 1)]
    assert rates == [pytest.approx(0.75e-3), None, pytest.approx(2.25e-3), pytest.approx(3e-3)]


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["close", "save", "save and go on"])
def test_a_step_that_is_left_before_it_trains_is_taken_again(opened, tmp_path, ending):
    settings = "grpo={max_num_steps: 4, val_period: 2}", HELD_OUT, WARM_UP
    train_to_the_end(opened(*settings, "checkpointing.checkpoint_dir=whole"))
    with opened(*settings) as run:
        for step in run.steps():
            groups = run.sample()
            if step == 3 and ending != "save and go on":
                accuracy = run.evaluate()["validation/accuracy"]
                break
            if step == 3:
                assert run.save().name == "step_2"
            run.train(groups)
        if ending == "save":
            assert run.save().name == "step_2"
    info = json.loads((tmp_path / "results/step_2/training_info.json").read_text())
    assert info["metrics"]["validation/accuracy"] == metrics(tmp_path)[2]["validation/accuracy"]
    if ending != "save and go on":
        assert metrics(tmp_path, 2)[3]["validation/accuracy"] == accuracy
        train_to_the_end(opened(*settings))
    assert_same_state(tmp_path / "results/step_4", tmp_path / "whole/step_4")


def test_arithmetic_in_place_leaves_a_draws_rewards_alone(opened):
    with opened() as run:
        next(run.steps())
        groups = run.sample()
        before = groups.rewards.tolist()
        advantages = groups.rewards
        advantages -= 1
        assert groups.rewards.tolist() == before


def test_columns_reach_the_loss_at_their_own_tokens(opened):
    def checking(logprobs, expected, number, length, scale):
        wrong = (logprobs - expected).abs() + (length - len(logprobs)).abs()
        return {"loss": -scale * logprobs, "wrong": wrong, "number": number}

    with opened("policy.generation.max_new_tokens=20") as run:
        next(run.steps())
        groups, numbers = run.sample(), torch.arange(16).view(4, 4)
        assert len(groups.lengths.unique()) > 1
        columns = {"expected": run.logprobs(groups), "number": numbers, "length": groups.lengths}
        result = run.train(groups, partial(checking, scale=2), **columns)
    assert result["train/loss_fn/wrong"] < 1e-5
    mean = (numbers * groups.lengths).sum() / groups.lengths.sum()
    assert result["train/loss_fn/number"] == pytest.approx(mean.item())


@pytest.mark.slow
def test_the_teachers_logprobs_give_the_advantages_of_opd(opened, tmp_path):
    teacher = f"teacher.model_name={tiny.save_model(tmp_path / 'teacher', seed=1)}"
    settings = teacher, "grpo.adv_estimator.name=opd", "policy.generation.temperature=0.7"
    train_to_the_end(opened(*settings, "checkpointing.checkpoint_dir=built_in"))
    with opened(*settings) as run:
        for _ in run.steps():
            groups = run.sample()
            run.train(groups, advantages=run.logprobs(groups, "teacher") - run.logprobs(groups))
    assert metrics(tmp_path, 2)[2]["train/grad_norm"] > 0.1
    assert_same_state(tmp_path / "results/step_2", tmp_path / "built_in/step_2")


def test_mistakes_are_refused_and_leave_the_run_usable(opened, tmp_path):
    def refused(message, verb, *args, **kwargs):
        with pytest.raises(UserError, match=message):
            verb(*args, **kwargs)

    with opened("loss_fn.reference_policy_kl_penalty=0") as run:
        refused("already has an open run", opened)
        refused("needs a step", run.sample)
        refused("nothing to save", run.save)
        refused("no rows to evaluate", run.evaluate)
        assert next(run.steps()) == 1
        groups, lock = run.sample(), threading.Lock()
        rewards = groups.rewards
        refused("nothing to save", run.save)
        refused("load_reference", run.logprobs, groups, "reference")
        refused("load_reference", run.train, groups, lambda logprobs, reference_logprobs: logprobs)
        refused("sample\\(\\) returned", run.train, [groups])
        refused("did you mean advantages", run.train, groups, advantage=rewards)
        refused(
            "no parameter advantages",
            run.train,
            groups,
            lambda logprobs: logprobs,
            advantages=rewards,
        )
        refused("the function itself", run.train, groups, "loss.py:mine")
        refused("teacher.model_name", run.logprobs, groups, "teacher")
        refused("takes a dict", run.log, 0.5)
        refused("the run itself uses", run.train, groups, old_logprobs=rewards)
        refused("shape \\[4, 4\\]", run.train, groups, advantages=rewards.flatten())
        refused("for a scored sample", run.train, groups, advantages=rewards / 0)
        refused("a single number", run.train, groups, lambda logprobs: logprobs.mean())
        refused("cannot be sent", run.train, groups, lambda logprobs: lock and logprobs)
        refused("single number", run.log, {"own/rewards": rewards})
        assert next(run.steps()) == 1, "a step that has not trained goes on"
        run.train(groups)
        assert run.save() == run.save() == tmp_path / "results/step_1"
        refused("before save", run.train, groups)
        assert next(run.steps()) == 2
    refused("closed", run.sample)
    assert list(metrics(tmp_path)) == [1]


@pytest.mark.slow
def test_only_an_evaluation_of_the_steps_last_weights_is_logged(opened, tmp_path):
    with opened(HELD_OUT) as run:
        for step in run.steps():
            run.evaluate()
            run.train(run.sample())
            if step == 2:
                accuracy = run.evaluate()["validation/accuracy"]
    assert "validation/accuracy" not in metrics(tmp_path)[1]
    assert metrics(tmp_path)[2]["validation/accuracy"] == accuracy


def test_a_closure_is_a_reward_whose_values_identify_the_experiment(opened, tmp_path):
    def paying(amount):
        return lambda prompt, response, answer: amount * len(response)

    with opened(reward=paying(1234.5)) as run:
        next(run.steps())
        groups = run.sample()
        run.train(groups)
    assert groups.rewards.tolist() == [[1234.5 * len(it) for it in row] for row in groups.responses]
    for saved in ("logs/exp_001/config.yaml", "results/step_1/config.yaml"):
        text = (tmp_path / saved).read_text()
        assert yaml.safe_load(text)["env"]["python"]["reward"] == "<script>:lambda"
    with pytest.raises(UserError, match="differs in its reward"):
        opened(reward=paying(2))
    train_to_the_end(opened(reward=paying(1234.5)))
    assert list(metrics(tmp_path, 2)) == [2]
    words = IN_PROCESS, "checkpointing.enabled=false"
    printed = grpo(tmp_path / "logs/exp_001/config.yaml", *words, status=2).stderr
    assert "run that script" in printed


@pytest.mark.slow
def test_keyword_arguments_alone_open_a_run_with_classes_and_functions(config_file, monkeypatch):
    class Pays:
        def __init__(self, prompt, answer):
            pass

        def step(self, reply):
            return End(100)

    monkeypatch.chdir(config_file.parent)
    sections = yaml.safe_load(config_file.read_text())
    terms = [{"path": lambda response, n=n: n, "name": f"n{n}"} for n in (1, 20)]
    sections["env"] = {"task": {"class_path": Pays, "rewards": terms, "num_workers": 1}}
    sections["data"]["default"]["env_name"] = "task"
    sections["policy"]["optimizer"]["kwargs"]["lr"] = np.logspace(-3, -2, 2)[0]
    sections["grpo"]["seed"] = np.arange(2)[1]
    sections["loss_fn"] = {"path": by_ratio}
    with open_run(None, IN_PROCESS, **sections) as run:
        next(run.steps())
        groups = run.sample()
        assert "train/loss_fn/moved" in run.train(groups)
    assert (groups.rewards == 121).all() and (groups.reward_terms["n20"] == 20).all()
    with pytest.raises(UserError, match="a config cannot hold"):
        open_run(loss_fn={"kwargs": {"path": by_ratio}})
    with pytest.raises(UserError, match="in the keyword arguments"):
        open_run(config_file, grpo={"max_steps": 1})


@pytest.mark.parametrize("error", [ZeroDivisionError, slow(KeyboardInterrupt)])
def test_an_error_saves_nothing_and_leaves_nothing_behind(opened, tmp_path, error):
    children, stdout = set(psutil.Process().children()), sys.stdout
    handler = signal.getsignal(signal.SIGINT)
    run = opened()
    next(run.steps())
    run.train(run.sample())
    with pytest.raises(error), run:
        raise error
    left = set(psutil.Process().children()) - children
    assert all("resource_tracker" in " ".join(child.cmdline()) for child in left)
    assert not dist.is_initialized() and not list(tmp_path.glob("results/*step*"))
    assert sys.stdout is stdout and signal.getsignal(signal.SIGINT) is handler


@pytest.mark.slow
def test_a_failure_within_an_update_closes_the_run(opened, tmp_path):
    def fails_late(logprobs, tokens):
        assert tokens.max() < 8, "planted"
        return -logprobs

    with opened() as run:
        next(run.steps())
        with pytest.raises(RunStopped, match="planted"):
            run.train(run.sample(), fails_late)
        with pytest.raises(UserError, match="closed"):
            run.save()
    assert not list(tmp_path.glob("results/*step*"))


@pytest.mark.slow
def test_a_mismatch_stops_the_run_before_it_saves(opened, tmp_path, monkeypatch):
    with_mismatch.plant("stale", monkeypatch)
    with pytest.raises(RunStopped, match="stopped at step 2"):
        train_to_the_end(opened("grpo.max_gen_kl_error=1e-5"))
    assert list(metrics(tmp_path)) == [1, 2] and not list(tmp_path.glob("results/*step*"))


@pytest.mark.slow
def test_ctrl_c_finishes_and_saves_the_step(opened, tmp_path):
    with opened("grpo.max_num_steps=3") as run:
        steps = run.steps()
        next(steps)
        os.kill(os.getpid(), signal.SIGINT)
        run.train(run.sample())
        with pytest.raises(KeyboardInterrupt):
            next(steps)
        assert [folder.name for folder in tmp_path.glob("results/*step*")] == ["step_1"]
        assert list(run.steps()) == [2, 3]


@pytest.mark.slow
def test_a_run_works_off_the_main_thread_and_across_cells(opened, tmp_path):
    def cell(code, *args):
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(Context().run, code, *args).result()

    run = cell(opened)
    cell(next, run.steps())
    cell(run.train, cell(run.sample))
    cell(run.close)
    assert (tmp_path / "results/step_1").exists()


@pytest.mark.slow
def test_a_group_that_only_failed_has_the_lowest_reward(opened):
    with opened("data.shuffle=false", reward=lambda answer: -1 - 13 / int(answer)) as run:
        next(run.steps())
        assert run.sample().rewards[:, 0].tolist() == pytest.approx([-2, -2, -1.5, -4 / 3])


ASYNCHRONOUS = """import sys
from nemo_rl.api import open_run

with open_run(*sys.argv[1:]) as run:
    for _ in run.steps():
        run.train(run.sample())
"""


@pytest.mark.slow
def test_asynchronous_rollouts_are_a_step_old_and_are_probed(config_file, tmp_path):
    (tmp_path / "script.py").write_text(ASYNCHRONOUS)
    run(sys.executable, "script.py", config_file, *overlapping(1), cwd=tmp_path)
    last = metrics(tmp_path)[2]
    assert last["train/max_trajectory_age"] == 1
    assert last["train/gen_kl_error"] < 1e-6 < last["train/stale_kl_error"]


@pytest.mark.slow
def test_the_guides_code_runs(config_file, tmp_path, monkeypatch):
    page = (ROOT / "docs/guides/own-loop.md").read_text()
    loop, weighted = re.findall(r"(?s)```python\n(.*?)```", page)
    tiny_run = f"{str(config_file)!r}, {IN_PROCESS!r}, {HELD_OUT!r}"
    code = loop.replace('"configs/quickstart.yaml"', tiny_run)
    code = code.replace("    print(", indent(weighted, " " * 8) + "    print(")
    monkeypatch.chdir(tmp_path)
    exec(code, {"__name__": "__main__"})
    assert metrics(tmp_path)[2]["train/reward"] < 0 and (tmp_path / "results/short/step_2").exists()


@pytest.mark.slow
def test_a_worker_that_dies_closes_the_run_which_can_then_resume(config_file, tmp_path):
    (tmp_path / "script.py").write_text(DYING)
    done = run(sys.executable, "script.py", config_file, cwd=tmp_path)
    assert "policy 0 died" in done.stdout
    assert list(metrics(tmp_path, 1)) == [1] and list(metrics(tmp_path, 2)) == [2]


DYING = """import os, sys
from nemo_rl.api import RunStopped, open_run

def dies(logprobs):
    return -logprobs if os.getpid() == CONTROLLER else os._exit(1)

CONTROLLER = os.getpid()
run = open_run(sys.argv[1])
try:
    for step in run.steps():
        run.train(run.sample(), dies if step == 2 else None)
        run.save()
except RunStopped as error:
    print(error)
run = open_run(sys.argv[1])  # This one is never closed.
for step in run.steps():
    run.train(run.sample())
"""

SCRIPT = """import sys
from helper import digits
from nemo_rl.api import open_run

print("The script runs.")
WEIGHT = 2
for steps in (1, 2):
    with open_run(*sys.argv[1:], reward=lambda response: WEIGHT * digits(response),
                  grpo={"max_num_steps": steps}) as run:
        for step in run.steps():
            groups = run.sample()
            assert groups.rewards.tolist() == [[2 * digits(r) for r in g] for g in groups.responses]
            for _ in range(2):
                logged = run.train(
                    groups, lambda logprobs: {"loss": -logprobs, "step": 0 * logprobs + step}
                )
            assert logged["train/loss_fn/step"] == step
"""


@pytest.mark.slow
@pytest.mark.parametrize("layout", [IN_PROCESS, TWO_WORKERS])
def test_a_script_with_no_guard_runs_once_and_opens_two_runs(config_file, tmp_path, layout):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/script.py").write_text(SCRIPT)
    (tmp_path / "code/helper.py").write_text("def digits(text): return sum(map(str.isdigit, text))")
    done = run(sys.executable, "code/script.py", config_file, layout, cwd=tmp_path)
    assert done.stdout.count("The script runs.") == 1
    assert list(metrics(tmp_path, 1)) == [1] and list(metrics(tmp_path, 2)) == [2]
