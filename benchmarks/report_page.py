"""This benchmark measures what logging samples costs a step, and the report on a long run.

uv run python -m benchmarks.report_page [--steps 1000] [--tokens 256] [--keep FOLDER]

The samples are random tokens of a real tokenizer, with random rewards and log-probabilities.
"""

import argparse
import os
import resource
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import psutil

from benchmarks.processes import apart
from fixtures.browser import chromium, open_report
from nemo_rl.cli import main
from nemo_rl.tracking.sinks import FileSink, SampleLog, sample_files

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUPS, GROUP_SIZE, PROMPT_TOKENS = 32, 16, 100
DISTINCT_STEPS = 20  # The files of later steps are hard links to these, to spare the disk.
PHASES = {"exposed_generation": 20, "policy_training": 9, "reward_calculation": 1}
CURVES = ("reward", "loss", "grad_norm", "approx_entropy", "kl_penalty", "truncation_rate", "lr")

_RANDOM = np.random.default_rng(0)


def random_rollouts(tokens: int) -> list[Any]:
    """Return a step's rollouts, whose replies have `tokens` tokens on average."""
    from nemo_rl.data.prompts import Prompt
    from nemo_rl.environments.types import Score
    from nemo_rl.generation.engine import Response
    from nemo_rl.rollouts.types import Rollout, Turn

    def random_ids(count: int) -> np.ndarray:  # As in real text, low ids are the common ones.
        return np.exp(_RANDOM.uniform(np.log(250), np.log(49_000), count)).astype(np.int32)

    rollouts = []
    for row in _RANDOM.integers(100_000, size=GROUPS):
        source = f"source-{row % 3}"
        where = f"{source}.jsonl, line {row}"
        text = f"Problem {row}. " + "How many are left? " * 15
        prompt = Prompt(random_ids(PROMPT_TOKENS), text, "42", "mine", where, source=source)
        difficulty = _RANDOM.random()
        for length in _RANDOM.integers(tokens // 2, tokens * 3 // 2, GROUP_SIZE):
            logprobs = -_RANDOM.gamma(0.3, 2, length).astype(np.float32)
            turn = Turn(prompt.tokens, Response(random_ids(length), logprobs, False))
            terms = {"right": float(_RANDOM.random() > difficulty), "style": _RANDOM.random()}
            score = Score(terms["right"] + 0.2 * terms["style"], terms=terms)
            rollouts.append(Rollout(prompt, [turn], "word " * length, score, False, 0))
    return rollouts


def random_metrics(step: int) -> dict[str, float]:
    names = [*CURVES, *(f"other_{number}" for number in range(40))]
    metrics = {f"train/{name}": np.log1p(step) + _RANDOM.normal(0, 0.3) for name in names}
    seconds = {name: mean * _RANDOM.uniform(0.8, 1.2) for name, mean in PHASES.items()}
    seconds["total_step_time"] = sum(seconds.values()) + 0.5
    return metrics | {f"timing/train/{name}": value for name, value in seconds.items()}


def write_logs(folder: Path, steps: int, tokens: int, tokenizer: str) -> tuple[float, float]:
    """Write a run's logs, and return median CPU seconds to prepare and write a step's samples."""
    from transformers import AutoTokenizer

    from nemo_rl.data.chat.token_texts import TokenTexts
    from nemo_rl.rollouts.records import sample_records

    token_texts = TokenTexts(AutoTokenizer.from_pretrained(tokenizer))
    (folder / "config.yaml").write_text(f"grpo: {{num_generations_per_prompt: {GROUP_SIZE}}}")
    sink = FileSink(folder)
    preparing, writing = [], []
    for step in range(1, min(steps, DISTINCT_STEPS) + 1):
        rollouts = random_rollouts(tokens)
        generator = np.concatenate([rollout.turns[0].reply.logprobs for rollout in rollouts])
        trainer = generator * _RANDOM.normal(1, 0.02, len(generator)).astype(np.float32)
        began = time.process_time()
        samples = SampleLog.of(sample_records(rollouts, GROUP_SIZE, token_texts))
        prepared = time.process_time()
        sink.log(step, random_metrics(step), {"train": samples.with_trainer_logprobs(trainer)})
        preparing.append(prepared - began)
        writing.append(time.process_time() - prepared)
    for step in range(DISTINCT_STEPS + 1, steps + 1):
        originals = sample_files(folder, "train", step % DISTINCT_STEPS + 1)
        for original, link in zip(originals, sample_files(folder, "train", step), strict=True):
            os.link(original, link)
        sink.log(step, random_metrics(step), {})
    return median(preparing), median(writing)


def write_page(logs: Path, page: Path) -> tuple[float, float]:
    """Run the command, and return its CPU seconds and this process's peak memory in MB."""
    began = time.process_time()
    if main(["report", str(logs), "--output", str(page)]):
        raise SystemExit(1)
    return time.process_time() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def use_page(path: Path, steps: int) -> None:
    """Print how long the page takes to open, and to show the result of each of a few actions."""
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 1440, "height": 900})

        def timed(name: str, action: Callable[..., object], *arguments: Any) -> None:
            began = time.perf_counter()
            action(*arguments)
            page.wait_for_selector("#group .sample", state="attached")
            page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
            print(f"{name}: {time.perf_counter() - began:.2f} s", flush=True)

        def choose(method: Callable[[str, str], object], selector: str, value: str) -> None:
            page.evaluate("document.getElementById('group').replaceChildren()")
            method(selector, value)

        timed("open", open_report, page, path)
        timed("filter by source", choose, page.select_option, "#source", "source-1")
        timed("filter by reward", choose, page.fill, "#lowest", "0.5")
        timed("sort by gap", choose, page.select_option, "#order", "gap")
        timed("color by gap", choose, page.select_option, "#coloring", "gap")
        page.select_option("#source", "")
        page.fill("#lowest", "")
        timed("filter by step", choose, page.fill, "#step", str(steps))
        children = psutil.Process().children(recursive=True)
        browsers = [child for child in children if "chromium" in child.name()]
        memory = sum(child.memory_full_info().pss for child in browsers)
        print(f"the browser's memory: {memory / 1e6:.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--tokens", type=int, default=256, help="mean tokens in a reply")
    parser.add_argument("--tokenizer", default=TOKENIZER)
    parser.add_argument("--keep", type=Path, help="a new folder to leave the logs and the page in")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        logs = (options.keep or Path(scratch)).absolute() / "exp_001"
        logs.mkdir(parents=True)
        prepare, write = apart(write_logs, logs, options.steps, options.tokens, options.tokenizer)
        size = sum(path.stat().st_size for path in logs.iterdir())
        print(f"prepare a step's samples, during its update: {prepare:.3f} CPU s")
        print(f"write them: {write:.3f} CPU s and {size / options.steps / 1e6:.1f} MB", flush=True)
        report = logs.with_name("report.html")
        seconds, memory = apart(write_page, logs, report)
        print(f"write the page: {seconds:.1f} CPU s, {memory:.0f} MB of memory", flush=True)
        use_page(report, options.steps)
