"""Plot 200 SFT steps of tiny hybrid models at cp=1 and cp=2, run through the real command.

uv run python -m benchmarks.context_parallel_curves OUT_DIR

The control is cp=1 with smaller micro-batches, which changes only the order of sums.
"""

import json
import random
import string
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import yaml
from matplotlib.figure import Figure

from fixtures import tiny

FAMILIES = {"qwen3_5_moe": "Qwen3.5 MoE", "nemotron_h": "NemotronV3"}
STEPS, BATCH = 200, 4


def write_rows(path: Path) -> None:
    """Each row repeats a random word, so that its loss depends on tokens in the slice before."""
    draw = random.Random(0)
    words = ("".join(draw.sample(string.ascii_lowercase, 3)) for _ in range(STEPS * BATCH))
    tiny.write_rows(path, [{"text": (word * 40)[: draw.randint(20, 90)]} for word in words])


def losses(folder: Path, context_parallel_size: int, micro_batch_size: int = BATCH) -> np.ndarray:
    logs = folder / f"cp{context_parallel_size}-{micro_batch_size}"
    config = {
        "sft": {"max_num_steps": STEPS, "val_period": 0, "val_at_start": False},
        "policy": {
            "model_name": "model",
            "train_global_batch_size": BATCH,
            "train_micro_batch_size": micro_batch_size,
            "max_total_sequence_length": 96,
            "precision": "float32",
            "optimizer": {"kwargs": {"lr": 1e-3}},
            "dtensor_cfg": {
                "context_parallel_size": context_parallel_size,
                "expert_parallel_size": 2,
            },
        },
        "data": {"train": {"data_path": "rows.jsonl"}},
        "checkpointing": {"enabled": False},
        "logger": {"log_dir": str(logs)},
        "cluster": {"device": "cpu", "gpus_per_node": 2},
    }
    (folder / "run.yaml").write_text(yaml.safe_dump(config))
    command = [sys.executable, "-m", "nemo_rl", "sft", "--config", "run.yaml"]
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    lines = (logs / "exp_001" / "metrics.jsonl").read_text().splitlines()
    return np.array([json.loads(line)["train/loss"] for line in lines])


def main(out: Path) -> None:
    figure = Figure(figsize=(9, 4.5), layout="constrained")
    columns = figure.subplots(2, 2, sharex=True, sharey="row", height_ratios=[2, 1]).T
    steps = np.arange(1, STEPS + 1)
    for (family, title), (curves, gaps) in zip(FAMILIES.items(), columns, strict=True):
        with tempfile.TemporaryDirectory() as scratch:
            tiny.save_model(Path(scratch, "model"), family)
            write_rows(Path(scratch, "rows.jsonl"))
            whole, split = (losses(Path(scratch), size) for size in (1, 2))
            control = losses(Path(scratch), 1, micro_batch_size=1)
        gap, rounding = np.abs(whole - split), np.abs(whole - control)
        print(
            f"{title}: loss {whole[0]:.3f} to {whole[-1]:.3f}, largest gap {gap.max():.1e} "
            f"(in 50 steps {gap[:50].max():.1e}), and for the control {rounding.max():.1e}"
        )
        curves.plot(steps, whole, linewidth=3, color="#9ecae1", label="cp=1")
        curves.plot(steps, split, linewidth=0.8, color="#08306b", label="cp=2")
        curves.set(title=title, ylabel="loss")
        curves.legend()
        gaps.semilogy(steps, gap, ".", markersize=3, color="#08306b", label="cp=2")
        gaps.semilogy(steps, rounding, ".", markersize=3, color="#fd8d3c", label="control")
        gaps.legend(loc="upper left")
        gaps.set(xlabel="step", ylabel="gap from cp=1")
    figure.savefig(out / "context_parallel_curves.png", dpi=100)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
