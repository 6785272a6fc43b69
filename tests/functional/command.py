"""Running the real command, and reading what it wrote."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
NEMO_RL = (sys.executable, "-m", "nemo_rl")
# The command, with every weight sync after the first `sys.argv[1]` left out.
WITHHOLDING_SYNCS = (sys.executable, "-m", "tests.functional.withhold_syncs")
# The command, with the faults of `sys.argv[1]` planted in it.
WITH_FAULTS = (sys.executable, "-m", "tests.functional.with_faults")
# The command, with a generator that is wrong as `sys.argv[1]` says.
WITH_MISMATCH = (sys.executable, "-m", "tests.functional.with_mismatch")


def run(*words, cwd, status=0, env=None):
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


def grpo(config_file, *overrides, command=NEMO_RL, **options):
    arguments = ("grpo", "--config", config_file, *overrides)
    return run(*command, *arguments, cwd=config_file.parent, **options)


def read_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def metrics(folder, experiment=1):
    """By step."""
    lines = read_lines(folder / "logs" / f"exp_{experiment:03d}" / "metrics.jsonl")
    return {line.pop("step"): line for line in lines}
