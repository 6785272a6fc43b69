"""These helpers run a program in a new process, and read the metrics that a run wrote."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
NEMO_RL = (sys.executable, "-m", "nemo_rl")


def run(*words, cwd, status=0, env=None):
    """Run a program that can import this checkout, and check its exit status."""
    path = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    done = subprocess.run(
        [*map(str, words)],
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": path} | (env or {}),
        capture_output=True,
        text=True,
    )
    print(done.stdout, done.stderr)
    assert done.returncode == status
    return done


def read_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def metrics(folder, experiment=1):
    """Return the metrics of the run whose `logs` are in `folder`, by step."""
    lines = read_lines(folder / "logs" / f"exp_{experiment:03d}" / "metrics.jsonl")
    return {line.pop("step"): line for line in lines}
