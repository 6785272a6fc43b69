"""`logger.profile_steps` gives a trace for each rank, in which the phases of a step are named."""

import pytest
import torch

from fixtures import tiny
from tests.functional.jobs import write_sft_config
from tests.functional.launching import IN_PROCESS, TWO_WORKERS, cli, grpo, in_process_and_on_ray
from tests.functional.outputs import untimed_lines
from tests.functional.traces import read_trace, spans_inside

MICRO_BATCH = ["pack", "forward", "loss", "backward"]


@pytest.mark.parametrize("algorithm", ["grpo", "sft"])
@in_process_and_on_ray(TWO_WORKERS)
def test_each_rank_traces_the_chosen_step(tmp_path, model_folder, algorithm, layout):
    write_config = tiny.write_config if algorithm == "grpo" else write_sft_config
    words = (algorithm, "--config", write_config(tmp_path, model_folder), *layout)
    words += (f"{algorithm}={{max_num_steps: 3, val_period: 2}}", "checkpointing.save_period=2")
    if algorithm == "grpo":
        words += ("data.train.split_validation_size=0.25",)
    done = cli(*words, "logger.profile_steps=[2, 7]", cwd=tmp_path)
    assert "profile_steps has [7], but only steps 1 to 3 remain" in done.stderr

    folder = tmp_path / "logs/exp_001/traces"
    ranks = range(1 if IN_PROCESS in layout else 2)
    files = [folder / f"step_2/rank_{rank}.json.gz" for rank in ranks]
    assert sorted(folder.glob("*/*")) == files
    for rank, file in enumerate(files):
        trace = read_trace(file)
        assert trace["distributedInfo"]["rank"] == rank
        phases = spans_inside(trace, "total_step_time")
        assert "policy_training" in phases and "validation" not in phases
        if algorithm == "grpo":
            assert {"prepare_for_generation/total", "exposed_generation"} <= set(phases)
        training = spans_inside(trace, "policy_training")
        ours = [name for name in training if name in (*MICRO_BATCH, "optimizer_step")]
        assert ours[-5:] == [*MICRO_BATCH, "optimizer_step"]
        assert "aten::mm" in spans_inside(trace, "policy_training", "cpu_op")
        assert "aten::copy_" in spans_inside(trace, "checkpointing", "cpu_op")
        validating = "exposed_generation" if algorithm == "grpo" else "forward"
        assert validating in spans_inside(trace, "validation")


@pytest.mark.slow
def test_tracing_changes_no_result_and_ends_with_a_run_that_fails(config_file, tmp_path):
    job = (config_file, IN_PROCESS, "grpo.max_num_steps=3", "checkpointing.enabled=false")
    grpo(*job, "logger.profile_steps=[1, 2, 3]", mismatch="stale 1", status=1)
    assert not torch.autograd._profiler_enabled()
    grpo(*job, "logger.profile_steps=[1, 2]")
    grpo(*job)
    assert untimed_lines(tmp_path, 2) == untimed_lines(tmp_path, 3)
    assert len([*tmp_path.glob("logs/exp_002/traces/*/*")]) == 2
    assert not (tmp_path / "logs/exp_003/traces").exists()
