"""This benchmark times the scoring of a step by the built-in judge, against a slow local server.

uv run python -m benchmarks.judge_scoring [--in-process] [--concurrency N]

The samples take a run's own path, from `Environments` through the scorer's actor to its workers.
The server is a stand-in in this process, which answers every request after a fixed delay.
"""

import argparse
import asyncio
import time

import numpy as np
from aiohttp import web

from nemo_rl.cluster.actors import results
from nemo_rl.cluster.placement import open_cluster
from nemo_rl.config.common_sections import ClusterConfig
from nemo_rl.config.env import EnvConfig
from nemo_rl.data.prompts import Prompt
from nemo_rl.environments.group import Environments
from nemo_rl.environments.types import Reply

GROUPS, SAMPLES = 32, 16
DELAY_SECONDS = 1
STEPS = 5
VERDICT = {"message": {"role": "assistant", "content": "Score: 7"}, "finish_reason": "stop"}


class SlowJudge:
    """This server gives every reply 7 out of 10, and counts the requests that it holds."""

    def __init__(self) -> None:
        self.in_flight = self.most_in_flight = 0

    async def start(self) -> str:
        """Listen on the loopback address, and return the server's base URL."""
        application = web.Application()
        application.router.add_post("/v1/chat/completions", self._answer)
        runner = web.AppRunner(application)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
        return f"http://127.0.0.1:{runner.addresses[0][1]}/v1"

    async def _answer(self, request: web.Request) -> web.Response:
        await request.json()
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        await asyncio.sleep(DELAY_SECONDS)
        self.in_flight -= 1
        return web.json_response({"choices": [VERDICT]})


def time_step(environments: Environments) -> float:
    """Score one step's samples, each of about 2,000 characters, and return the seconds taken."""
    question = "Explain the tides."
    messages = [{"role": "user", "content": question}]
    prompt = Prompt(np.zeros(1), question, None, "judged", messages=messages)
    replies = [
        Reply.of_text(f"{sample}. {'The moon pulls the sea. ' * 80}", list(range(500)))
        for sample in range(SAMPLES)
    ]
    began = time.perf_counter()
    groups = results([environments.score(prompt, replies) for _ in range(GROUPS)])
    seconds = time.perf_counter() - began
    assert [score.reward for scores in groups for score in scores] == [0.7] * GROUPS * SAMPLES
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--in-process", action="store_true")
    parser.add_argument("--concurrency", type=int, default=256)
    args = parser.parse_args()
    judge = SlowJudge()
    with open_cluster(ClusterConfig(in_process=args.in_process), "cpu") as cluster:
        base_url = cluster.loop.start(judge.start()).result()
        kwargs = {"base_url": base_url, "model": "stand-in", "rubric": "Is it right?"}
        judged = {"rewards": [{"path": "judge", "kwargs": kwargs}], "concurrency": args.concurrency}
        environments = Environments(cluster, EnvConfig(judged=judged), ["judged"])
        environments.wait_until_ready([])
        for step in range(1, STEPS + 1):
            seconds = time_step(environments)
            print(f"step {step}: {GROUPS * SAMPLES} samples in {seconds:.2f} s", flush=True)
    print(f"{cluster.nodes[0].cores} cores; at most {judge.most_in_flight} requests in flight")


if __name__ == "__main__":
    main()
