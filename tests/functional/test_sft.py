"""These tests run SFT, and the example that uses the parallelizer under torchrun."""

import re
import sys

import pytest
import torch

from fixtures import tiny
from nemo_rl.cli import main
from tests.functional.command import ROOT, metrics, run
from tests.functional.jobs import SFT_ROWS, hf_sft_loss, write_sft_config
from tests.functional.launching import IN_PROCESS, TWO_WORKERS, in_process_and_on_ray, sft
from tests.oracle import assert_step_follows


@in_process_and_on_ray(
    TWO_WORKERS, "policy.dtensor_cfg={context_parallel_size: 2, expert_parallel_size: 2}"
)
def test_a_run_that_resumes_on_one_worker_follows_transformers(tmp_path, layout):
    folder = tiny.save_model(tmp_path / "model", "qwen3_5_moe")
    config = write_sft_config(tmp_path, folder)
    first = (*layout, "sft.max_num_steps=3")
    run(sys.executable, ROOT / "examples/run_sft.py", "--config", config, *first, cwd=tmp_path)
    done = sft(config, IN_PROCESS)
    log = metrics(tmp_path, 1) | metrics(tmp_path, 2)

    model = tiny.hf_model(folder)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for step in range(7):
        if step:
            loss = hf_sft_loss(model, SFT_ROWS[:8] if step % 2 else SFT_ROWS[8:])
            assert_step_follows(log[step], loss, model, optimizer)
        if step % 3 == 0:
            expected = hf_sft_loss(model, SFT_ROWS[-5:]).item()
            assert log[step]["validation/val_loss"] == pytest.approx(expected, rel=1e-3)
    assert log[6]["validation/val_loss"] < 0.7 * log[0]["validation/val_loss"]
    assert "step 6/6 | loss" in done.stdout and "step 6/6 | validation loss" in done.stdout
    assert done.stdout.endswith(f"Checkpoint: {tmp_path}/results/sft/step_6\n")


def test_balancing_evens_the_load_on_the_experts(tmp_path):
    config = write_sft_config(tmp_path, tiny.save_model(tmp_path / "model", "qwen3_moe"))
    settings = ("policy.router_aux_loss_coef=10", "data.validation=null", "sft.val_period=0")
    # At a higher rate the load swings from expert to expert, while only the loss falls.
    settings += ("policy.optimizer.kwargs.lr=3e-4", "sft.max_num_steps=9")
    sft(config, *settings, IN_PROCESS)
    log = metrics(tmp_path)
    # Both steps have the same rows, and an even load would give 2.
    first, last = (log[step]["train/router_aux_loss"] - 2 for step in (1, 9))
    assert first > 0.1 and last < first / 2
    for name, even in (("max_over_mean", 1), ("std_over_mean", 0)):
        first, last = (log[step][f"train/expert_load/{name}"] - even for step in (1, 9))
        assert 0 < last < first / 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("sft policy.train_global_batch_size=17", "17 is more than the 16 training rows"),
        ("sft data.validation=null", "validation is on and there is no data"),
        ("sft policy.router_aux_loss_coef=0.1", "has no router"),
        ("sft policy.router_bias_update_rate=0.1", "has no router whose bias"),
        ("sft sft.val_batchs=1", "did you mean val_batches?"),
        ("sft checkpointing.metric_name=val:accuracy", "cannot rank checkpoints"),
        ("grpo", "run nemo-rl sft"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, model_folder, capsys, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    config = write_sft_config(tmp_path, model_folder)
    assert main([*arguments.split(), "--config", str(config)]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.slow
def test_the_torchrun_example_learns_and_saves_what_it_learnt(tmp_path):
    launch = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=4")
    local = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
    folder = tiny.save_model(tmp_path / "model", "nemotron_h")
    example = (ROOT / "examples/torchrun_parallelize.py", folder, "trained")
    done = run(*launch, *local, *example, cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": ""})
    losses = [float(loss) for loss in re.findall(r"the loss ([\d.]+)", done.stdout)]
    assert len(losses) == 10 and losses[-1] < 0.6 * losses[0]
    samples = torch.arange(8)[:, None] + torch.arange(24)
    saved = tiny.hf_model(tmp_path / "trained")(samples, labels=samples, use_cache=False).loss
    assert 0.7 * losses[-1] < saved < losses[-1]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "trained"]


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_two_hundred_steps_give_the_same_curve_under_context_parallelism(tmp_path):
    done = run(sys.executable, "-m", "benchmarks.context_parallel_curves", tmp_path, cwd=ROOT)
    gaps = re.findall(r"largest gap (\S+) \(in 50 steps (\S+)\)", done.stdout)
    assert len(gaps) == 2
    assert all(float(largest) < 0.02 and float(early) < 1e-4 for largest, early in gaps)
