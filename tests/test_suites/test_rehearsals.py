"""These tests run the scripts with --rehearse, which really trains, on a CPU."""

import pytest

from tests.functional.launching import IN_PROCESS, call_main, slow
from tests.test_suites import suite
from tests.test_suites.checks import read_metrics
from tests.test_suites.rehearsal import STEPS
from tests.test_suites.scripts import SCRIPTS, run_script, suite_arguments

RESUMED = "sft-nanov3-30ba3b-8n8g-fsdp2ep4cp8-long"
ONE_WORKER = (
    "cluster.gpus_per_node=1",
    "policy.dtensor_cfg={context_parallel_size: 1, expert_parallel_size: 1}",
)


def rehearse_on_ray(name, *overrides, **options):
    return run_script(name, "--rehearse", *overrides, **options)


def rehearse_in_process(name, *overrides, **options):
    words = (*suite_arguments(name), "--rehearse", *ONE_WORKER, IN_PROCESS, *overrides)
    return call_main(suite.main, *words, **options)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in SCRIPTS if name != RESUMED])
def test_a_rehearsal_passes(name, tmp_path):
    assert "PASS" in rehearse_on_ray(name, cwd=tmp_path).stdout


@pytest.mark.parametrize("rehearse", [rehearse_in_process, slow(rehearse_on_ray)])
def test_a_run_that_stopped_short_fails_and_passes_once_it_has_resumed(tmp_path, rehearse):
    first = rehearse(RESUMED, "sft.max_num_steps=2", cwd=tmp_path, status=1)
    assert f"FAIL  the log ends at step 2 of {STEPS}" in first.stdout
    logs = tmp_path / "results/rehearsals" / RESUMED / "logs"
    before = read_metrics(logs)
    assert "PASS" in rehearse(RESUMED, cwd=tmp_path).stdout
    assert read_metrics(logs)[2] == before[2], "a step that was taken again has other timings"


def test_a_rehearsal_that_learns_nothing_fails(tmp_path):
    name = "grpo-smollm2-360m-instruct-1n1g-fsdp2tp1"
    overrides = ("policy.optimizer.kwargs.lr=0", "policy.generation.backend=transformers")
    done = rehearse_in_process(name, *overrides, cwd=tmp_path, status=1)
    assert f"FAIL  min(train/reward, {STEPS}..{STEPS}) > 0.5" in done.stdout
