"""This test runs examples/colors with its real model, on a GPU if there is one.

On a machine that cannot reach the hub, set QUICK_START_MODEL to the model's folder.
"""

import json

import pytest

from nemo_rl.config.load import load_config
from tests.functional.command import NEMO_RL, ROOT, run
from tests.functional.jobs import QUICK_START_MODEL

pytestmark = pytest.mark.slow


def test_eval_shows_the_gain_from_both_rewards_on_held_out_rows(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    config = ROOT / "examples/colors/grpo.yaml"
    start = load_config(config, QUICK_START_MODEL).policy.model_name
    run(*NEMO_RL, "grpo", "--config", config, *QUICK_START_MODEL, cwd=tmp_path)
    models = ["policy.model_name=results/colors/step_24", f"eval.baseline={start}"]
    run(*NEMO_RL, "eval", "--config", config, *models, "eval.save_path=eval", cwd=tmp_path)

    results = json.loads((tmp_path / "eval/results.json").read_text())
    trained, baseline = results["sets"]["colors"], results["baseline"]["sets"]["colors"]
    assert trained["prompts"] == 64
    for term in ("reward/right_color", "reward/format"):
        assert trained[term] > baseline[term] + 0.3
    assert not results["differences"]["colors"]["mean_reward"]["could_be_chance"]
