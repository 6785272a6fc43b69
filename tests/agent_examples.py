"""These helpers run examples/agents with its real model, as docs/guides/ecosystem.md does.

On a machine that cannot reach the hub, set QUICK_START_MODEL to the model's folder.
"""

import os
import sys
from importlib.util import find_spec
from statistics import fmean

from tests.ecosystem import uv
from tests.functional.command import NEMO_RL, ROOT, metrics, run
from tests.functional.jobs import QUICK_START_MODEL

AGENTS = ("openai_client", "agents_sdk")
# The SDK's other dependencies are ours too.
_SDK = ("openai-agents==0.30.0", "griffelib==2.5.0")


def warm_up(folder, *overrides):
    """Write the data and run SFT in `folder`, and return it."""
    (folder / "examples").symlink_to(ROOT / "examples")
    run(sys.executable, "examples/agents/write_data.py", cwd=folder)
    job = ("--config", "examples/agents/sft.yaml", *QUICK_START_MODEL, *overrides)
    run(*NEMO_RL, "sft", *job, cwd=folder)
    return folder


def assert_learns(folder, agent, *overrides, most_error):
    """Train the model that `warm_up` left in `folder`, inside the example `agent`."""
    if agent == "agents_sdk" and not find_spec("agents"):
        target = ("--python", sys.executable, "--target", "sdk", "--no-deps")
        uv("pip", "install", *target, *_SDK, cwd=folder)
    paths = ROOT, folder / "sdk", os.environ.get("PYTHONPATH")
    run(
        *(*NEMO_RL, "grpo", "--config", "examples/agents/grpo.yaml", *overrides),
        f"env.shop.agent=examples/agents/{agent}.py:run",
        f"logger.log_dir={agent}/logs",
        "checkpointing.enabled=false",
        cwd=folder,
        env={"PYTHONPATH": os.pathsep.join(map(str, filter(None, paths)))},
    )
    rewards, turns, errors, failures = (
        [step[f"train/{name}"] for step in metrics(folder / agent).values()]
        for name in ("reward", "avg_turns_per_sample", "token_mult_prob_error", "reward_errors")
    )
    print(agent, rewards, turns, errors, sep="\n")
    assert rewards[0] < 0.7 and fmean(rewards[-2:]) > 0.85
    assert fmean(turns[-2:]) > 1.8 and not any(failures)
    assert max(errors) < most_error
