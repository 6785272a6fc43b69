"""This benchmark times a step's episodes, each of which calls a slow tool in four turns.

uv run python -m benchmarks.tool_waiting [--concurrency N] [--agent]

The episodes take a run's own path, from the collector through the scorer's actor on Ray to its
workers. A script stands in for the model and answers at once. So the time of a step is the time
spent waiting for tools, plus that of rendering, parsing and scoring.

With `--agent`, an agent runs the same loop with OpenAI's client, and reports what its process cost.
"""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import numpy as np
from huggingface_hub import snapshot_download

from nemo_rl.cluster.base import Cluster
from nemo_rl.cluster.placement import open_cluster
from nemo_rl.config.common_sections import ClusterConfig
from nemo_rl.config.grpo_run import GRPORun
from nemo_rl.config.policy import TokenizerConfig
from nemo_rl.data.chat.tokenizer import ChatTokenizer
from nemo_rl.data.prompts import Prompt
from nemo_rl.environments.group import Environments
from nemo_rl.generation.engine import Response
from nemo_rl.generation.generator import RoutedRequest
from nemo_rl.rollouts.collector import Collector
from nemo_rl.rollouts.request import RolloutRequest
from nemo_rl.sampling import Sampling
from nemo_rl.tracking.timer import Timer

GROUPS, SAMPLES = 32, 16
CALLS = 4
STEPS = 3
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = Path(__file__).parents[1] / "examples/templates/smollm2_tools.jinja"
TOOLS = {
    "def": "import time\ndef wait(): time.sleep(1); return 'awake'",
    "async def": "import asyncio\nasync def wait(): await asyncio.sleep(1); return 'awake'",
}
AGENT = """
import asyncio, time
import openai, psutil

TOOLS = [{"type": "function", "function": {"name": "wait", "parameters": {"properties": {}}}}]

async def run(model):
    create = openai.AsyncOpenAI().chat.completions.create
    messages = [{"role": "user", "content": "Wait, and then say 7."}]
    while True:
        reply = (await create(model=model, messages=messages, tools=TOOLS)).choices[0].message
        if not reply.tool_calls:
            break
        await asyncio.sleep(1)
        result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "awake"}
        messages += [reply, result]
    cost = {"CPU ms": 1000 * time.process_time()}
    return cost | {"reward": None, "own MiB": psutil.Process().memory_full_info().uss / 2**20}
"""


class ScriptedGenerator:
    """This calls the tool until it has seen `CALLS` of its results, and then answers."""

    weights_version = 0

    def __init__(self, cluster: Cluster, chat: ChatTokenizer) -> None:
        self.loop = cluster.loop
        self.spec = SimpleNamespace(stop_token_ids=[chat.tokenizer.eos_token_id])
        self._chat = chat
        call = '<tool_call>\n{"name": "wait", "arguments": {}}\n</tool_call>'
        self._call, self._answer = chat.encode([f"{call}<|im_end|>", "7<|im_end|>"])

    def unfinished_samples(self) -> list[int]:
        return [0]

    def submit(self, requests: list[RoutedRequest], seed: object) -> list[object]:
        return [self.generate(routed) for routed in requests]

    async def generate(self, routed: RoutedRequest) -> list[Response]:
        results = self._chat.tokenizer.decode(routed.request.prompt).count("awake")
        tokens = np.array(self._call if results < CALLS else self._answer, np.int32)
        return [Response(tokens, np.zeros(len(tokens), np.float32), truncated=False)]


def time_step(collector: Collector, chat: ChatTokenizer) -> float:
    """Run one step's episodes, and return the seconds taken."""
    prompts = []
    for number in range(GROUPS):
        messages = [{"role": "user", "content": f"Question {number}: wait, and then say 7."}]
        (tokens,) = chat.encode([chat.render(messages, "the benchmark")])
        prompts.append(Prompt(np.array(tokens, np.int32), "", "7", "slow", messages=messages))
    began = time.perf_counter()
    rollouts = collector.start(RolloutRequest(prompts, SAMPLES, Sampling(), [0])).wait(Timer())
    seconds = time.perf_counter() - began
    outcomes = [(len(rollout.turns), rollout.score.reward) for rollout in rollouts]
    assert outcomes == [(CALLS + 1, 1.0)] * GROUPS * SAMPLES
    for name in rollouts[0].score.extras:
        print(f"{name}: {fmean(rollout.score.extras[name] for rollout in rollouts):.0f}")
    return seconds


def measure(source: str, chat: ChatTokenizer, concurrency: int) -> list[float]:
    """Return the seconds of each step, with the tool or the agent that `source` defines."""
    with tempfile.TemporaryDirectory() as folder, open_cluster(ClusterConfig(), "cpu") as cluster:
        Path(folder, "slow.py").write_text(source)
        file = f"{folder}/slow.py"
        driver = {"agent": f"{file}:run"} if source == AGENT else {"tools": [f"{file}:wait"]}
        slow = driver | {"rewards": [{"path": "first_integer"}]}
        config = GRPORun(
            policy={"model_name": MODEL, "max_total_sequence_length": 1024},
            data={"train": {"data_path": "unused", "env_name": "slow"}},
            env={"slow": slow | {"concurrency": concurrency}},
            grpo={"val_period": 0},
        )
        environments = Environments(cluster, config.env, ["slow"])
        environments.wait_until_ready([])
        collector = Collector(ScriptedGenerator(cluster, chat), environments, chat, config)
        return [time_step(collector, chat) for _ in range(STEPS)]


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--concurrency", type=int, default=256)
    parser.add_argument("--agent", action="store_true")
    args = parser.parse_args()
    folder = Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.txt"]))
    chat = ChatTokenizer(folder, TokenizerConfig(chat_template=str(TEMPLATE)))
    for kind, source in ({"agent": AGENT} if args.agent else TOOLS).items():
        times = ", ".join(f"{seconds:.2f}" for seconds in measure(source, chat, args.concurrency))
        print(f"{kind}: {GROUPS * SAMPLES} episodes of {CALLS} calls in {times} s", flush=True)


if __name__ == "__main__":
    main()
