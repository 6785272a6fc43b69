"""This benchmark times a GRPO step with asynchronous rollouts and without.

uv run python -m benchmarks.async_overlap [OVERRIDE ...]

A trainer and a generator have a device each, for a small model with random weights. The devices
are one CPU core each, unless `cluster.device=cuda` is given. Generating must take about as long as
training; if it does not, balance the two with overrides.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.grpo_step import spread
from fixtures import tiny

WARM_UP, TIMED, AGE = 2, 8, 1
MAX_IMBALANCE = 0.15
SHAPE = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4}
RUN = (
    # The last step starts no rollouts, so it is not timed.
    f"grpo.max_num_steps={WARM_UP + TIMED + AGE}",
    "loss_fn.use_importance_sampling_correction=true",
    "policy={max_total_sequence_length: 512, optimizer: {kwargs: {lr: 1.0e-5}}}",
    "grpo.num_generations_per_prompt=8",
    "policy.train_global_batch_size=32",
    "policy.generation={max_new_tokens: 384, stop_token_ids: []}",
    "policy.generation.colocated={enabled: false, resources: {gpus_per_node: 1}}",
    "policy.generation.vllm_cfg.env_vars.OMP_NUM_THREADS=1",
    "policy.dtensor_cfg.env_vars.OMP_NUM_THREADS=1",
    "cluster.gpus_per_node=2",
    "checkpointing.enabled=false",
)


def measure(model: Path, *overrides: str) -> dict[str, list[float]]:
    """Run GRPO, and return the seconds that each part took in each timed step."""
    with tempfile.TemporaryDirectory() as scratch:
        config = tiny.write_config(Path(scratch), model)
        command = [
            sys.executable,
            "-m",
            "nemo_rl",
            "grpo",
            "--config",
            str(config),
            *RUN,
            *overrides,
        ]
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
        lines = Path(scratch, "logs/exp_001/metrics.jsonl").read_bytes().splitlines()
    steps = [json.loads(line) for line in lines[WARM_UP : WARM_UP + TIMED]]

    def seconds(*parts: str) -> list[float]:
        return [sum(step.get(f"timing/train/{part}", 0) for part in parts) for step in steps]

    return {
        "step": seconds("total_step_time"),
        "training": seconds("policy_and_reference_logprobs", "policy_training"),
        "waiting for rollouts": seconds("exposed_generation"),
        "sync": seconds("prepare_for_generation/total"),
        "mismatch probe": seconds("mismatch_probe"),
    }


def main(overrides: list[str]) -> None:
    overlap = f"grpo.async_grpo={{enabled: true, max_trajectory_age_steps: {AGE}}}"
    with tempfile.TemporaryDirectory() as scratch:
        model = tiny.save_model(Path(scratch), **SHAPE)
        in_turn = measure(model, *overrides)
        at_once = measure(model, overlap, *overrides)
    if abs(compare(in_turn, at_once) - 1) > MAX_IMBALANCE:
        sys.exit("Generating and training took unequal times. Balance them.")


def compare(in_turn: dict[str, list[float]], at_once: dict[str, list[float]]) -> float:
    """Print the times of a run whose phases take turns, and of one in which they overlap.

    Return how many times as long as training the first run's generation took.
    """
    for part in in_turn:
        print(f"{part}: in turn {spread(in_turn[part])}, overlapped {spread(at_once[part])}")
    balance = median(in_turn["waiting for rollouts"]) / median(in_turn["training"])
    print(f"In turn, generating takes {balance:.2f} times as long as training.")
    ratio = sum(at_once["step"]) / sum(in_turn["step"])
    print(f"The overlapped steps take {ratio:.2f} of the time.")
    slowing = sum(at_once["training"]) / sum(in_turn["training"])
    print(f"Training beside the generator takes {slowing:.2f} times as long as alone.")
    return balance


if __name__ == "__main__":
    main(sys.argv[1:])
