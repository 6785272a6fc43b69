"""These tests train and evaluate agents that know only OpenAI's client."""

import base64
import gzip
import json
import re
import signal
import socket
import subprocess
import time
from statistics import fmean

import psutil
import pytest

from fixtures import tiny
from nemo_rl.cli import main
from tests.functional.command import NEMO_RL, metrics, read_lines, run
from tests.functional.documented import WITH_AN_AGENT, assert_documented_metrics_are_logged
from tests.functional.jobs import overlapping
from tests.functional.launching import (
    IN_PROCESS,
    WITH_FAULTS,
    call_main,
    cli,
    grpo,
    in_process_and_on_ray,
    slow,
)
from tests.functional.nodes import ray_nodes
from tests.functional.outputs import assert_each_token_has_both_logprobs, samples
from tests.functional.rig import VLLM

AGENT = """
import ctypes, os, subprocess, sys
import openai

PROGRAM = '''
import openai
reply = openai.OpenAI().chat.completions.create(
    model="policy", messages=[{"role": "user", "content": "go"}]
)
print(reply.choices[0].message.content)
'''

def digits(text):
    return sum(map(str.isdigit, text)) / max(len(text), 1)

async def run(base_url, api_key, model, row):
    '''The second call extends the first, and the third starts anew.'''
    create = openai.AsyncOpenAI(base_url=base_url, api_key=api_key).chat.completions.create
    messages = [{"role": "user", "content": row["task"]}]
    first = (await create(model=model, messages=messages, stop="z")).choices[0].message
    messages += [first, {"role": "user", "content": "again"}]
    stream = await create(model=model, messages=messages, stream=True, temperature=0)
    second = "".join([chunk.choices[0].delta.content or "" async for chunk in stream])
    third = await create(model=model, messages=[{"role": "user", "content": "sum up"}])
    texts = first.content, second, third.choices[0].message.content
    return {"reward": sum(map(digits, texts)) / 3, "first": digits(texts[0]), "url": base_url}

def said(messages):
    return len(messages)

def starts_a_program():
    return digits(subprocess.check_output([sys.executable, "-c", PROGRAM], text=True))

def misbehaves(row):
    script = "/bin/sleep 600 >/dev/null & echo $!"
    daemon = subprocess.check_output(script, shell=True, start_new_session=True, env={})
    with open("pids", "a") as file:
        print(int(daemon), os.getpid(), file=file)
    if row["task"] == "silent":
        return 1
    messages = [{"role": "user", "content": "go"}]
    openai.OpenAI().chat.completions.create(model="policy", messages=messages)
    if row["task"] == "freeze":
        ctypes.PyDLL(None).sleep(600)
    if row["task"] == "crash":
        os.kill(os.getpid(), 9)
    return 1

def counts_others():
    os.makedirs("running", exist_ok=True)
    open(f"running/{os.getpid()}", "x").close()
    messages = [{"role": "user", "content": "go"}]
    openai.OpenAI().chat.completions.create(model="policy", messages=messages)
    together = len(os.listdir("running"))
    os.remove(f"running/{os.getpid()}")
    return together
"""
STEPS = 24
FEW = "grpo={num_prompts_per_step: 2, num_generations_per_prompt: 2}"
SMALL = (FEW, "policy.train_global_batch_size=4", "grpo.max_num_steps=1")


def write_agent(folder, function="run", tasks=tuple(f"say {number}" for number in range(12))):
    """Return the overrides that have an agent play rows with no prompt and no answer."""
    (folder / "agent.py").write_text(AGENT)
    tiny.write_rows(folder / "train.jsonl", [{"task": task} for task in tasks])
    return (
        f"env={{_override_: true, mine: {{agent: 'agent.py:{function}', num_workers: 1}}}}",
        "data.default.env_name=mine",
        "policy.max_total_sequence_length=48",
        "checkpointing.enabled=false",
    )


def alive(folder):
    pids = set(map(int, (folder / "pids").read_text().split()))
    return [it for it in psutil.process_iter(["status"]) if it.pid in pids and _runs(it)]


def _runs(process):
    return process.info["status"] != psutil.STATUS_ZOMBIE


def test_a_step_trains_on_exactly_the_tokens_that_an_agent_sampled(config_file, tmp_path):
    term = "env.mine.rewards=[{path: 'agent.py:said', weight: 0}]"
    printed = grpo(config_file, *write_agent(tmp_path), term, *SMALL, IN_PROCESS).stderr
    assert_each_token_has_both_logprobs(tmp_path, 1)
    line, logged = metrics(tmp_path)[1], samples(tmp_path, 1)
    assert line["train/reward_errors"] == 0 and line["train/token_mult_prob_error"] < 1.001
    assert line["train/global_valid_toks"] == sum(sample["response_tokens"] for sample in logged)
    assert line["train/avg_turns_per_sample"] == 3
    assert_documented_metrics_are_logged(WITH_AN_AGENT, line)
    assert line["train/extra_branches"] == line["train/sampling_overrides"] == 4
    assert line["train/reward/environment"] == pytest.approx(line["train/reward"])
    assert line["train/reward/said"] == 2  # A reward sees the last call and its reply.
    assert printed.count("An agent asked for its own temperature") == 1
    assert "http://127.0.0.1:" in json.dumps(logged[0])


@pytest.mark.parametrize(
    "overrides",
    [
        slow((IN_PROCESS,), id="in-process"),
        slow((VLLM,), id="vllm"),
        slow(overlapping(1), id="async"),
        slow((VLLM, *overlapping(2, in_flight=True)), id="vllm-async-in-flight"),
    ],
)
def test_an_agent_s_reward_rises(config_file, tmp_path, overrides):
    grpo(config_file, *write_agent(tmp_path), f"grpo.max_num_steps={STEPS}", *overrides)
    lines = list(metrics(tmp_path).values())
    rewards = [line["train/reward"] for line in lines]
    assert rewards[0] < 0.5 and fmean(rewards[-6:]) > 0.65
    for step, line in enumerate(lines, 1):
        assert line["train/reward_errors"] == 0 and line["train/extra_branches"] == 16
        assert line["train/token_mult_prob_error"] < 1.001
        sampled = sum(sample["response_tokens"] for sample in samples(tmp_path, step))
        assert line["train/global_valid_toks"] == sampled


@pytest.mark.slow
@in_process_and_on_ray()
def test_an_agent_that_hangs_or_crashes_costs_only_its_episode(config_file, tmp_path, layout):
    """The frozen agent also outlasts the limit on a hang of the whole run."""
    agent = write_agent(tmp_path, "misbehaves", ["fine", "freeze", "crash", "silent"])
    seconds = 5 if layout else 70  # On Ray, the actors must start within the limit on a hang.
    limits = f"env.mine.timeout_seconds={seconds}", f"cluster.hang_timeout_seconds={seconds - 2}"
    grpo(config_file, *agent, *limits, "grpo.max_num_steps=1", *layout)
    errors = [sample["reward_error"] for sample in samples(tmp_path, 1)]
    for expected in (f"within {seconds} s", "ended with status -9", "without asking the policy"):
        assert sum(expected in (error or "") for error in errors) == 4
    assert errors.count(None) == 4
    assert len((tmp_path / "pids").read_text().split()) == 32 and alive(tmp_path) == []


@pytest.mark.slow
@in_process_and_on_ray()
@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT], ids=lambda it: it.name)
def test_no_process_of_an_agent_outlives_its_run(config_file, tmp_path, layout, ending):
    agent = write_agent(tmp_path, "misbehaves", ["freeze"] * 2)
    words = "grpo", "--config", config_file, *agent, *SMALL, "env.mine.timeout_seconds=600"
    pids = tmp_path / "pids"
    with (
        open(tmp_path / "stderr", "w") as stderr,
        subprocess.Popen([*NEMO_RL, *words, *layout], cwd=tmp_path, stderr=stderr) as launch,
    ):
        while not pids.exists() or len(pids.read_text().split()) < 8:
            with pytest.raises(subprocess.TimeoutExpired):
                launch.wait(0.1)
        processes = alive(tmp_path)
        launch.send_signal(ending)
        if ending == signal.SIGINT:  # The first one lets the step finish.
            time.sleep(3)
            launch.send_signal(ending)
    assert len(processes) == 8
    psutil.wait_procs(processes, timeout=60)
    assert alive(tmp_path) == []
    assert "Traceback" not in (tmp_path / "stderr").read_text()


@pytest.mark.slow
def test_a_program_that_the_agent_starts_finds_the_policy_past_a_proxy(config_file, tmp_path):
    with socket.socket() as proxy:  # It does not listen, so it refuses whatever is sent to it.
        proxy.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        env = {"http_proxy": address, "HTTP_PROXY": address, "no_proxy": "", "NO_PROXY": ""}
        grpo(config_file, *write_agent(tmp_path, "starts_a_program"), *SMALL, IN_PROCESS, env=env)
    line = metrics(tmp_path)[1]
    assert (line["train/reward_errors"], line["train/avg_turns_per_sample"]) == (0, 1)


@pytest.mark.slow
def test_at_most_concurrency_episodes_run_at_once(config_file, tmp_path):
    agent = write_agent(tmp_path, "counts_others")
    grpo(config_file, *agent, "env.mine.concurrency=3", "grpo.max_num_steps=1", IN_PROCESS)
    assert 1 < max(sample["reward"] for sample in samples(tmp_path, 1)) <= 3


@pytest.mark.slow
def test_an_agent_that_cannot_load_stops_the_run_before_any_model_loads(config_file, tmp_path):
    printed = grpo(config_file, *write_agent(tmp_path, "missing"), IN_PROCESS, status=2).stderr
    assert "env.mine.agent=agent.py:missing does not give" in printed
    assert "Generating with" not in printed


@pytest.mark.slow
def test_validation_eval_and_the_report_work_on_an_agent(config_file, tmp_path):
    agent = (*write_agent(tmp_path), "data.train.split_validation_size=0.25", IN_PROCESS)
    grpo(config_file, *agent, *SMALL, "grpo.val_period=1")
    line = metrics(tmp_path)[1]
    assert (line["validation/reward_errors"], line["validation/extra_branches"]) == (0, 3)
    call_main(main, "report", "logs/exp_001", "--output", "report.html", cwd=tmp_path)
    page = (tmp_path / "report.html").read_text()
    packed = [
        line
        for text in re.findall(r'id="text-[^"]+">(H4sI.*?)</', page, re.S)
        for line in text.split()
    ]
    shown = b"".join(gzip.decompress(base64.b64decode(line)) for line in packed)
    assert b"u:again" in shown and b"u:sum up" in shown

    words = (
        "eval",
        "--config",
        config_file,
        *agent,
        "eval={save_path: out, num_tests_per_prompt: 2}",
    )
    cli(*words, cwd=tmp_path)
    records = read_lines(tmp_path / "out/samples.jsonl")
    assert [(record["turns"], record["reward_error"]) for record in records] == [(3, None)] * 6
    (tmp_path / "agent.py").write_text(AGENT.replace("sum up", "sum it up"))
    assert "reward or environment" in cli(*words, cwd=tmp_path, status=2).stderr


@pytest.mark.slow
def test_an_agent_on_another_node_reaches_the_controller(config_file, tmp_path):
    with ray_nodes({"num_cpus": 2}) as nodes:
        words = "grpo", "--config", config_file, *write_agent(tmp_path), *SMALL
        run(*nodes.inside(tmp_path), *NEMO_RL, *words, cwd=tmp_path)
    head = nodes.address.partition(":")[0]
    assert metrics(tmp_path)[1]["train/reward_errors"] == 0
    assert head != "127.0.0.1" and f"http://{head}:" in json.dumps(samples(tmp_path, 1)[0])


@pytest.mark.slow
def test_a_run_whose_scorer_dies_restarts_with_a_new_endpoint(config_file, tmp_path):
    overrides = *write_agent(tmp_path), *SMALL, "grpo.max_num_steps=2", "checkpointing.enabled=true"
    command = *WITH_FAULTS, "1 kill mine environment"
    printed = grpo(config_file, *overrides, command=command).stderr
    assert "mine environment died" in printed and "Restart 1 of" in printed
    assert "never retrieved" not in printed
    assert metrics(tmp_path)[2]["train/reward_errors"] == 0
