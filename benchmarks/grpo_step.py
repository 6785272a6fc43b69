"""This benchmark times our GRPO step and TRL's, on one GPU with vLLM colocated.

uv run --group benchmark python -m benchmarks.grpo_step smollm2 GSM8K.jsonl

Both sides take 16 samples of each `question`, a noise reward, no KL penalty, one update a step, and
float32 weights with bfloat16 compute. With no GPU they generate with transformers, as a rehearsal.

With `--long-tail`, both sides' replies have the log-normal lengths of `benchmarks.long_tail`. That
needs vLLM, so its rehearsal uses the tests' CPU plugin.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple

import torch
import transformers
import yaml

from benchmarks import long_tail
from benchmarks.processes import apart
from fixtures import real_shapes

GROUP = 16
WARM_UP, TIMED = 2, 4
NEW_TOKENS, LONGEST_PROMPT = 256, 768
# This path is the same in every run, because vLLM's compilation cache goes by the model's path.
GEMMA3_FOLDER = Path("results/gemma3-1b-shape").absolute()
PARTS = {
    "sync": "timing/train/prepare_for_generation/total",
    "rollouts": "timing/train/generation",
    "waiting for rollouts": "timing/train/exposed_generation",
    "rewards": "timing/train/reward_calculation",
    "update": "timing/train/policy_training",
}
# These are the fastest settings that we found for TRL. Its importance sampling correction is off,
# because it would cost a forward pass, and our side applies none.
TRL_SETTINGS = {
    "vllm_importance_sampling_correction": False,
    "gradient_checkpointing": False,
    "use_liger_kernel": torch.cuda.is_available(),
    "vllm_gpu_memory_utilization": 0.12,
}
TRL_MICRO_BATCH = {"smollm2": 256, "gemma3": 64}  # These sizes suit an H200.
TRL_LONG_TAIL_MICRO_BATCH = {"smollm2": 8, "gemma3": 2}  # TRL pads samples to the step's longest.


class Steps(NamedTuple):
    """This records when each step of a run ended, and how much it generated."""

    ended_at: list[float]
    new_tokens: list[float]
    """Each entry is the mean over one step's samples."""


def spread(seconds: list[float]) -> str:
    """Format the median and the range of `seconds`."""
    return f"{median(seconds):.3f} s ({min(seconds):.3f} to {max(seconds):.3f})"


def ours(model: str, options: argparse.Namespace, folder: Path) -> Steps:
    """Run `nemo-rl grpo`, and print how long each part of a step took."""
    reward = folder / "reward.py"
    reward.write_text("import random\n\ndef noise(*_):\n    return random.random()\n")
    config = {
        "grpo": {
            "num_prompts_per_step": options.prompts,
            "num_generations_per_prompt": GROUP,
            "max_num_steps": WARM_UP + TIMED,
            "val_period": 0,
        },
        "loss_fn": {"reference_policy_kl_penalty": 0},
        "policy": {
            "model_name": model,
            "precision": "auto",
            "train_global_batch_size": options.prompts * GROUP,
            "max_total_sequence_length": LONGEST_PROMPT + options.new_tokens,
            "optimizer": {"kwargs": {"lr": 1e-6}},
            "generation": {"max_new_tokens": options.new_tokens},
        },
        "data": {
            "shuffle": False,
            "train": {"data_path": str(options.rows), "input_key": "question"},
            "default": {"output_key": "question", "env_name": "python"},
        },
        "env": {"python": {"reward": f"{reward}:noise"}},
        "checkpointing": {"enabled": False},
        "logger": {"log_dir": str(folder / "logs")},
    }
    if options.long_tail:
        config["cluster"] = {"device": "cuda" if torch.cuda.is_available() else "cpu"}
        config["policy"]["generation"] |= {
            "backend": "vllm",
            "stop_token_ids": [],
            "vllm_kwargs": {"scheduler_cls": long_tail.SCHEDULER},
            "vllm_cfg": {"env_vars": {"PYTHONPATH": str(Path(__file__).absolute().parents[1])}},
        }
    (folder / "run.yaml").write_text(yaml.safe_dump(config))
    command = [sys.executable, "-m", "nemo_rl", "grpo", "--config", str(folder / "run.yaml")]
    with subprocess.Popen([*command, *options.ours], stdout=subprocess.PIPE, text=True) as run:
        ended_at = [time.perf_counter() for line in run.stdout if line.startswith("step")]
    if run.returncode:
        raise RuntimeError("our run failed")
    lines = (folder / "logs/exp_001/metrics.jsonl").read_text().splitlines()
    steps = [*map(json.loads, lines)]
    whole = median(step["timing/train/total_step_time"] for step in steps[WARM_UP:])
    for part, key in PARTS.items():
        times = [step[key] for step in steps[WARM_UP:]]
        print(f"  {part}: {spread(times)}, {median(times) / whole:.1%} of a step")
    error = max(step["train/token_mult_prob_error"] for step in steps)
    print(f"  token_mult_prob_error: at most {error:.4f}", flush=True)
    return Steps(ended_at, [step["train/mean_gen_tokens_per_sample"] for step in steps])


def peer(model: str, options: argparse.Namespace, folder: Path) -> Steps:
    """Run TRL's GRPO trainer on the same work."""
    on_gpu = torch.cuda.is_available()
    if options.long_tail and not on_gpu:
        os.environ["VLLM_TARGET_DEVICE"] = "torch_cpu"
    import datasets
    import trl

    steps = Steps([], [])
    scored_at: list[float] = []

    def noise(completion_ids: list[list[int]], **_: Any) -> list[float]:
        scored_at.append(time.perf_counter())
        steps.new_tokens.append(fmean(map(len, completion_ids)))
        return [random.random() for _ in completion_ids]

    class Stopwatch(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            if on_gpu:
                torch.cuda.synchronize()
            steps.ended_at.append(time.perf_counter())

    micro_batches = TRL_LONG_TAIL_MICRO_BATCH if options.long_tail else TRL_MICRO_BATCH
    micro_batch = min(micro_batches[options.model], options.prompts * GROUP)
    tuned = TRL_SETTINGS | {"per_device_train_batch_size": micro_batch} | options.trl
    if options.long_tail:
        from trl.generation import vllm_generation

        # TRL has no setting for further arguments of vLLM.
        vllm_generation.LLM = partial(vllm_generation.LLM, scheduler_cls=long_tail.SCHEDULER)
        tuned["generation_kwargs"] = {"ignore_eos": True, "stop_token_ids": []}
    settings = trl.GRPOConfig(
        **tuned,
        output_dir=str(folder / "trl"),
        max_steps=WARM_UP + TIMED,
        num_generations=GROUP,
        gradient_accumulation_steps=options.prompts * GROUP // tuned["per_device_train_batch_size"],
        max_completion_length=options.new_tokens,
        shuffle_dataset=False,
        learning_rate=1e-6,
        beta=0.0,
        model_init_kwargs={"dtype": "float32"},
        bf16=on_gpu,
        use_vllm=on_gpu or options.long_tail,
        vllm_mode="colocate",
        vllm_max_model_length=LONGEST_PROMPT + options.new_tokens,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    questions = (json.loads(line)["question"] for line in options.rows.read_text().splitlines())
    prompts = [[{"role": "user", "content": question}] for question in questions]
    rows = datasets.Dataset.from_dict({"prompt": prompts})
    trl.GRPOTrainer(model, noise, settings, rows, callbacks=[Stopwatch()]).train()
    spans = zip(steps.ended_at[WARM_UP - 1 : -1], scored_at[WARM_UP:], strict=True)
    print(f"  sync and rollouts: {spread([end - start for start, end in spans])}", flush=True)
    return steps


def save_gemma3_shape(tokenizer: str) -> None:
    real_shapes.save_random_model(GEMMA3_FOLDER, real_shapes.GEMMA3_1B)
    transformers.AutoTokenizer.from_pretrained(tokenizer).save_pretrained(GEMMA3_FOLDER)


def measure(side: str, options: argparse.Namespace) -> tuple[float, float]:
    """Return the median seconds of a step, and the mean new tokens of a sample."""
    model = str(GEMMA3_FOLDER) if options.model == "gemma3" else options.smollm2
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as scratch:
        steps = {"ours": ours, "TRL": peer}[side](model, options, Path(scratch))
    times = [end - start for start, end in pairwise(steps.ended_at[WARM_UP - 1 :])]
    tokens = fmean(steps.new_tokens[WARM_UP:])
    print(
        f"{side}: {spread(times)} a step, {tokens:.1f} new tokens a sample, "
        f"first step done at {steps.ended_at[0] - started:.0f} s",
        flush=True,
    )
    return median(times), tokens


def main(options: argparse.Namespace) -> None:
    print(apart(torch.cuda.get_device_name) if torch.cuda.is_available() else "CPU", flush=True)
    if options.model == "gemma3":
        apart(save_gemma3_shape, options.smollm2)
    outcomes = {side: apart(measure, side, options) for side in options.sides}
    if len(outcomes) == 2:
        (our_seconds, our_tokens), (seconds, tokens) = outcomes["ours"], outcomes["TRL"]
        if abs(our_tokens / tokens - 1) > (1e-9 if options.long_tail else 0.02):
            sys.exit("The sides generated different amounts, so their times cannot be compared.")
        print(f"TRL's step is {seconds / our_seconds:.2f} times as long.")


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["smollm2", "gemma3"], help="gemma3 has random weights")
    parser.add_argument("rows", type=Path, help="JSON Lines with a column `question`")
    parser.add_argument("--smollm2", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=int, default=32)
    parser.add_argument("--new-tokens", type=int, help="the limit on a reply's length")
    parser.add_argument("--long-tail", action="store_true", help="use log-normal lengths")
    parser.add_argument("--sides", nargs="+", choices=["ours", "TRL"], default=["ours", "TRL"])
    parser.add_argument("--ours", nargs="+", default=[], help="overrides of our config")
    parser.add_argument("--trl", type=yaml.safe_load, default={}, help="a YAML map of its settings")
    options = parser.parse_args(arguments)
    if options.new_tokens is None:
        options.new_tokens = long_tail.LONGEST if options.long_tail else NEW_TOKENS
    return options


if __name__ == "__main__":
    os.environ.setdefault("OMP_NUM_THREADS", "2")  # Our actors have two. More would slow TRL down.
    main(parse(sys.argv[1:]))
