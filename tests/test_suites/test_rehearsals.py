"""Each script with --rehearse: real training, on a CPU."""

import pytest

from tests.test_suites.checks import read_metrics
from tests.test_suites.rehearsal import STEPS
from tests.test_suites.scripts import SCRIPTS, run_script

RESUMED = "sft-nanov3-30ba3b-8n8g-fsdp2ep4cp8-long"


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in SCRIPTS if name != RESUMED])
def test_a_rehearsal_passes(name, tmp_path):
    assert "PASS" in run_script(name, "--rehearse", cwd=tmp_path).stdout


def test_a_run_that_stopped_short_fails_and_passes_once_it_has_resumed(tmp_path):
    first = run_script(RESUMED, "--rehearse", "sft.max_num_steps=2", cwd=tmp_path, status=1)
    assert f"FAIL  the log ends at step 2 of {STEPS}" in first.stdout
    logs = tmp_path / "results/rehearsals" / RESUMED / "logs"
    before = read_metrics(logs)
    assert "PASS" in run_script(RESUMED, "--rehearse", cwd=tmp_path).stdout
    assert read_metrics(logs)[2] == before[2], "a step that was taken again has other timings"


@pytest.mark.slow
def test_a_rehearsal_that_learns_nothing_fails(tmp_path):
    name = "grpo-smollm2-360m-instruct-1n1g-fsdp2tp1"
    overrides = ("policy.optimizer.kwargs.lr=0", "policy.generation.backend=transformers")
    done = run_script(name, "--rehearse", *overrides, cwd=tmp_path, status=1)
    assert f"FAIL  min(train/reward, {STEPS}..{STEPS}) > 0.5" in done.stdout
