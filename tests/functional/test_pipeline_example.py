"""This test runs the commands of the pipeline's page with their real model, on any device.

On a machine that cannot reach the hub, set QUICK_START_MODEL to the model's folder.
"""

import json
import re
import shlex

import pytest

from tests.functional.command import NEMO_RL, ROOT, metrics, run
from tests.functional.jobs import QUICK_START_MODEL

pytestmark = pytest.mark.slow

PAGE = ROOT / "docs/guides/pipeline.md"


def commands():
    """Return the words after `uv run nemo-rl` in each command of the page."""
    (block,) = re.findall(r"^```sh\n(.*?)^```", PAGE.read_text(), re.DOTALL | re.MULTILINE)
    lines = block.replace("\\\n", "").splitlines()
    return [shlex.split(line.removeprefix("uv run nemo-rl ")) for line in lines]


def test_each_stage_goes_on_from_the_last_and_eval_shows_the_gain(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    first, *others = commands()
    run(*NEMO_RL, *first, *QUICK_START_MODEL, cwd=tmp_path)
    for words in others:
        run(*NEMO_RL, *words, cwd=tmp_path)

    sft, dpo = metrics(tmp_path, 1), metrics(tmp_path, 2)
    assert sft[4]["validation/val_loss"] < sft[0]["validation/val_loss"] / 2
    assert dpo[3]["validation/loss"] < dpo[0]["validation/loss"]
    results = json.loads((tmp_path / "results/pipeline/eval/results.json").read_text())
    trained, tuned = results["sets"]["test"], results["baseline"]["sets"]["test"]
    assert trained["prompts"] == 128
    assert trained["score"] > tuned["score"] + 0.15
    assert not results["differences"]["test"]["pass@1"]["could_be_chance"]
