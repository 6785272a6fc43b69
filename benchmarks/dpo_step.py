"""This benchmark times our DPO step and TRL's, on one GPU.

uv run --group benchmark python -m benchmarks.dpo_step smollm2 GSM8K.jsonl

Both sides keep float32 weights, compute in bfloat16, and run their reference model in every step.
With no GPU they compute in float32, as a rehearsal.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers
import yaml

from benchmarks.grpo_step import GEMMA3_FOLDER, TIMED, WARM_UP, save_gemma3_shape, spread
from benchmarks.processes import apart

LONGEST = 1024


def pairs_of(options: argparse.Namespace) -> list[dict[str, Any]]:
    """Pair each question's answer with the next question's, as the rejected reply."""
    lines = options.rows.read_text().splitlines()[: (WARM_UP + TIMED) * options.pairs + 1]
    return [
        {
            "prompt": [{"role": "user", "content": row["question"]}],
            "chosen": [{"role": "assistant", "content": row["answer"]}],
            "rejected": [{"role": "assistant", "content": following["answer"]}],
        }
        for row, following in pairwise(map(json.loads, lines))
    ]


def ours(model: str, options: argparse.Namespace, folder: Path) -> list[float]:
    """Run `nemo-rl dpo`, and return the time at which each step ended."""
    rows = folder / "pairs.jsonl"
    rows.write_text("".join(json.dumps(pair) + "\n" for pair in pairs_of(options)))
    overrides = [
        f"dpo={{max_num_steps: {WARM_UP + TIMED}, val_period: 0, val_at_start: false}}",
        f"policy.train_global_batch_size={options.pairs}",
        f"policy.max_total_sequence_length={LONGEST}",
        f"policy.model_name={model}",
        f"data.train={{_override_: true, data_path: {rows}}}",
        "checkpointing.enabled=false",
        f"logger.log_dir={folder}",
    ]
    command = [sys.executable, "-m", "nemo_rl", "dpo", *overrides, *options.ours]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as run:
        ended_at = [time.perf_counter() for line in run.stdout if line.startswith("step")]
    if run.returncode:
        raise RuntimeError("our run failed")
    return ended_at


def peer(model: str, options: argparse.Namespace, folder: Path) -> list[float]:
    """Run TRL's DPO trainer on the same pairs."""
    import datasets
    import trl

    on_gpu, ended_at = torch.cuda.is_available(), []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            if on_gpu:
                torch.cuda.synchronize()
            ended_at.append(time.perf_counter())

    tuned = {"per_device_train_batch_size": min(32, options.pairs), "use_liger_kernel": on_gpu}
    tuned |= {"gradient_checkpointing": False} | options.trl
    settings = trl.DPOConfig(
        **tuned,
        output_dir=str(folder),
        max_steps=WARM_UP + TIMED,
        gradient_accumulation_steps=options.pairs // tuned["per_device_train_batch_size"],
        max_length=LONGEST,
        model_init_kwargs={"dtype": "float32"},
        bf16=on_gpu,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    rows = datasets.Dataset.from_list(pairs_of(options))
    trl.DPOTrainer(model, args=settings, train_dataset=rows, callbacks=[Clock()]).train()
    return ended_at


def measure(side: str, options: argparse.Namespace) -> float:
    model = str(GEMMA3_FOLDER) if options.model == "gemma3" else options.smollm2
    with tempfile.TemporaryDirectory() as scratch:
        ended_at = {"ours": ours, "TRL": peer}[side](model, options, Path(scratch))
    times = [end - start for start, end in pairwise(ended_at[WARM_UP - 1 :])]
    print(f"{side}: {spread(times)} a step", flush=True)
    return median(times)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["smollm2", "gemma3"], help="gemma3 has random weights")
    parser.add_argument("rows", type=Path, help="JSON Lines with `question` and `answer`")
    parser.add_argument("--smollm2", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--pairs", type=int, default=128, help="in a step")
    parser.add_argument("--ours", nargs="+", default=[], help="overrides of our config")
    parser.add_argument("--trl", type=yaml.safe_load, default={}, help="a YAML map of its settings")
    arguments = parser.parse_args()
    if arguments.model == "gemma3":
        apart(save_gemma3_shape, arguments.smollm2)
    our_seconds, seconds = (apart(measure, side, arguments) for side in ("ours", "TRL"))
    print(f"TRL's step is {seconds / our_seconds:.2f} times as long.")
