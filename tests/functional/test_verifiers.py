"""These tests play tasksets: an imitation of the program, and in the slow tier real verifiers."""

import json
import multiprocessing
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import pytest

from nemo_rl.config.data import SourceConfig
from nemo_rl.config.env import OwnEnvConfig
from nemo_rl.data.sources.environment_rows import rows_for
from nemo_rl.errors import UserError
from nemo_rl.tasksets.agent import TasksetAgent, TasksetError
from tests.ecosystem import python_with
from tests.functional.command import ROOT, metrics, read_lines
from tests.functional.launching import grpo

_IMITATION = """
import json, socket, sys
config = json.load(sys.stdin)
if config["taskset"] != "sums":
    sys.exit(print(json.dumps({"error": "no such taskset"})))
if "channel" not in config:
    sys.exit(print('{"task": {"idx": 0}}\\n{"task": {"idx": 1}}\\n{"done": true}'))
print('{"ready": true}', flush=True)
channel = socket.socket(fileno=config["channel"])
while descriptors := socket.recv_fds(channel, 1, 1)[1]:
    with socket.socket(fileno=descriptors[0]) as connection, connection.makefile("rw") as lines:
        request = json.loads(lines.readline())
        if request["task"]["idx"] == 0:
            print(json.dumps({"result": {"reward": 1, "key": request["api_key"]}}), file=lines)
"""


@pytest.fixture
def imitation(tmp_path):
    python = tmp_path / "python"
    python.write_text(f"#!{sys.executable} -S{_IMITATION}")
    python.chmod(0o755)
    return python


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    return python_with(tmp_path_factory.mktemp("verifiers"), ROOT / "fixtures/taskset")


def settings_of(python, **changes):
    usual = {"taskset": "sums", "runtime": "subprocess", "harness": "null", "max_tasks": 8}
    return usual | {"python": str(python)} | changes


def rows_of(python, source=None, **changes):
    environment = OwnEnvConfig(verifiers=settings_of(python, **changes))
    labelled = rows_for(SourceConfig(env_name="sums", **source or {}), environment)
    return [row for _, row in labelled]


@contextmanager
def agent_of(python, max_turns=3, seconds=600, **changes):
    config = OwnEnvConfig(verifiers=settings_of(python, **changes)).verifiers
    with closing(TasksetAgent(config, Path.cwd(), max_turns, seconds)) as agent:
        yield agent


def processes_with(word):
    return [it for it in psutil.process_iter(["cmdline"]) if word in (it.info["cmdline"] or ())]


def test_tasks_are_rows_and_an_episode_with_no_answer_fails_alone(imitation):
    first, second = rows_of(imitation)
    with agent_of(imitation) as agent:
        with pytest.raises(TasksetError, match="crashed or froze"):
            agent("url", "key", "policy", second)
        assert agent("url", "key", "policy", first) == {"reward": 1, "key": "key"}


def test_a_wrong_python_taskset_or_source_is_refused(imitation):
    with pytest.raises(UserError, match=r"env\.sums\.verifiers: python=absent cannot be run"):
        rows_of("absent")
    with pytest.raises(UserError, match=r"env\.sums\.verifiers: no such taskset"):
        rows_of(imitation, taskset="typo")
    with pytest.raises(UserError, match="install verifiers"):
        rows_of(sys.executable)
    with pytest.raises(UserError, match="and not the rows of GSM8K"):
        rows_of(imitation, {"dataset_name": "GSM8K"})


class ScriptedPolicy(BaseHTTPRequestHandler):
    """It replies with its key. With the key `tool` it uses the tool, and with `loop` only that."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        key, last = self.headers["Authorization"].removeprefix("Bearer "), request["messages"][-1]
        delta = {"role": "assistant", "content": last["content"] if key == "tool" else key}
        if key == "loop" or (key == "tool" and last["role"] == "user"):
            name = request["tools"][0]["function"]["name"]
            function = {"name": name, "arguments": '{"left": 2, "right": 7}'}
            call = {"index": 0, "id": "call", "type": "function", "function": function}
            delta = {"role": "assistant", "tool_calls": [call]}
        reason = "tool_calls" if "tool_calls" in delta else "stop"
        chunk = {"id": "1", "object": "chat.completion.chunk", "created": 0, "model": "policy"}
        chunk["choices"] = [{"index": 0, "delta": delta, "finish_reason": reason}]
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        self.wfile.write(f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n".encode())


@pytest.fixture
def policy_url():
    with ThreadingHTTPServer(("127.0.0.1", 0), ScriptedPolicy) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


@pytest.mark.slow
def test_each_episode_has_its_own_key_and_the_tasksets_tools_and_rewards(python, policy_url):
    row = rows_of(python)[2]
    assert row["task"]["prompt"] == "say 2+7"
    with (
        agent_of(python, settings={"taskset": {"has_tool": True}}) as agent,
        ThreadPoolExecutor() as pool,
    ):
        keys = ("tool", "8 or", "loop")
        results = list(pool.map(lambda key: agent(policy_url, key, "policy", row), keys))
    assert results == [
        {"reward": 2.5, "parts/reward": 1, "parts/digits": 1, "metrics/turns": 2},
        {"reward": 0.125, "parts/reward": 0, "parts/digits": 0.25, "metrics/turns": 1},
        {"reward": 0, "parts/reward": 0, "parts/digits": 0, "metrics/turns": 3},
    ]


@pytest.mark.slow
def test_episodes_go_on_after_a_reward_raises_crashes_or_freezes(python, policy_url):
    row = {"task": {"prompt": "say 9", "answer": 9}}
    with agent_of(python, seconds=15) as agent:
        for key, error in {"raise": "no such sum", "crash": "crashed", "freeze": "froze"}.items():
            with pytest.raises(TasksetError, match=error):
                agent(policy_url, key, "policy", row)
        assert agent(policy_url, "9", "policy", row)["reward"] == 2.5


@pytest.mark.slow
def test_killing_an_episode_stops_its_harness(python, tmp_path):
    row = {"task": {"prompt": str(tmp_path), "answer": 9}}
    with socket.create_server(("127.0.0.1", 0)) as silent, agent_of(python) as agent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/v1"
        episode = multiprocessing.get_context("fork").Process(
            target=agent, args=(url, "key", "policy", row)
        )
        episode.start()
        with silent.accept()[0]:
            (harness,) = processes_with(f"--prompt={tmp_path}")
            episode.kill()
            harness.wait(timeout=120)
        episode.join()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"taskset": "typo"}, "taskset 'typo' not found"),
        ({"max_tasks": None}, "endless; set max_tasks"),
        ({"settings": {"taskset": {"has_undeclared_class": True}}}, "the class OtherTask"),
        ({"harness": None}, "would run the model's commands on this machine"),
        ({"settings": {"id": "user-sim"}}, "would play 2 of the roles assistant, user"),
    ],
)
def test_a_taskset_that_cannot_be_trained_as_it_is_set_is_refused(python, changes, message):
    with pytest.raises(UserError, match=message):
        rows_of(python, **changes)


@pytest.mark.slow
def test_verifiers_still_has_the_private_name_that_the_program_sets(python):
    (file,) = python.parents[1].glob("lib/*/site-packages/verifiers/v1/env.py")
    assert "interception=self._interception," in file.read_text()


@pytest.mark.slow
def test_a_run_trains_on_a_taskset_and_logs_its_parts(python, config_file, tmp_path):
    grpo(
        config_file,
        f"env.sums={{verifiers: {json.dumps(settings_of(python))}, timeout_seconds: 300}}",
        "env.python.reward=null",
        "data.train={data_path: null, env_name: sums, split_validation_size: 0.25}",
        "grpo={num_prompts_per_step: 2, max_num_steps: 1, val_at_end: true}",
        "policy.train_global_batch_size=8",
    )
    step = metrics(tmp_path)[1]
    samples = read_lines(tmp_path / "logs/exp_001/train_data_step1.jsonl")
    for sample in samples:
        reply = sample["response"].strip()
        assert sample["reward_metrics"]["parts/digits"] == sum(map(str.isdigit, reply)) / (
            len(reply) or 1
        )
    parts = 2 * step["train/reward/parts/reward"] + 0.5 * step["train/reward/parts/digits"]
    assert step["train/reward"] == pytest.approx(parts) and parts > 0
    assert step["train/reward_errors"] == 0 and step["train/token_mult_prob_error"] < 1.001
    assert step["validation/sets/sums/prompts"] == 2
    assert not psutil.wait_procs(processes_with(str(python)), timeout=30)[1]
