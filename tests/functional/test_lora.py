"""These tests train, resume and export LoRA adapters."""

import pytest
import torch

from fixtures import tiny
from nemo_rl.cli import main
from tests.functional.command import metrics, read_lines
from tests.functional.jobs import SFT_ROWS, hf_sft_loss, write_sft_config
from tests.functional.launching import (
    IN_PROCESS,
    TWO_WORKERS,
    cli,
    grpo,
    in_process_and_on_ray,
    sft,
)
from tests.functional.outputs import assert_same_state, saved_tensors
from tests.oracle import hf_logprobs, random_batch
from tests.peft_oracle import load_adapter

KEY = "policy.dtensor_cfg.lora_cfg"
STEPS = 12


@pytest.fixture(scope="module")
def finished(tmp_path_factory, model_folder):
    folder = tmp_path_factory.mktemp("run")
    config = tiny.write_config(folder, model_folder)
    # The frozen head of a random model gives only small logits, which would cap the reward.
    sharper = "policy.generation.temperature=0.4"
    grpo(config, f"{KEY}.enabled=true", f"grpo.max_num_steps={STEPS}", sharper, IN_PROCESS)
    return config, folder / f"results/step_{STEPS}"


def test_reward_rises_while_the_generator_follows_and_the_reference_stays(finished):
    log = metrics(finished[0].parent)
    rewards = [line["train/reward"] for line in log.values()]
    assert sum(rewards[:3]) / 3 < 0.4 and sum(rewards[-5:]) / 5 > 0.8
    assert all(line["train/token_mult_prob_error"] < 1.001 for line in log.values())
    assert log[1]["train/kl_penalty"] < 1e-6 and log[STEPS]["train/kl_penalty"] > 0.1


def test_a_checkpoint_holds_only_adapters_and_exports_both_ways(finished, model_folder, tmp_path):
    step, batch = finished[1], random_batch(2, 2)
    for kind in ("weights", "optimizer"):
        assert all(".adapter." in name for name in saved_tensors(step / "policy" / kind))
    assert main(["export", str(step), str(tmp_path / "merged")]) == 0
    assert main(["export", str(step), str(tmp_path / "adapter"), "--adapter"]) == 0
    merged = hf_logprobs(tiny.hf_model(tmp_path / "merged"), batch)
    adapted = hf_logprobs(load_adapter(model_folder, tmp_path / "adapter"), batch)
    torch.testing.assert_close(adapted, merged, rtol=0, atol=1e-4)
    assert (merged - hf_logprobs(tiny.hf_model(model_folder), batch)).abs().max() > 0.1


@pytest.mark.parametrize("change", ["enabled=false", "dim=4", "alpha=8", "target_modules=[q_proj]"])
def test_a_resume_with_other_adapters_is_refused(finished, capsys, change):
    overrides = [f"{KEY}.enabled=true", f"{KEY}.{change}", "grpo.max_num_steps=99"]
    assert main(["grpo", "--config", str(finished[0]), *overrides]) == 2
    assert "this run's adapters differ" in capsys.readouterr().err


@pytest.mark.slow
def test_adapters_on_experts_resume_under_muon_and_are_evaluated_from_their_step(tmp_path):
    config = tiny.write_config(tmp_path, tiny.save_model(tmp_path / "model", "qwen3_moe"))
    optimizer = "policy.optimizer={name: muon, kwargs: {lr: 0.1}}"
    job = (config, IN_PROCESS, optimizer, f"{KEY}={{enabled: true, target_modules: experts}}")
    grpo(*job, "checkpointing.checkpoint_dir=unbroken")
    grpo(*job, "grpo.max_num_steps=1")
    grpo(*job)
    step = tmp_path / "results/step_2"
    assert_same_state(step, tmp_path / "unbroken/step_2")

    assert main(["export", str(step), str(tmp_path / "merged")]) == 0
    replies = []
    for model in (step, tmp_path / "merged", tmp_path / "model"):
        out = tmp_path / f"eval-{model.name}"
        rows = f"data.validation={{data_path: {tmp_path / 'train.jsonl'}}}"
        settings = (f"policy.model_name={model}", f"eval.save_path={out}", rows, IN_PROCESS)
        cli("eval", "--config", config, *settings, cwd=tmp_path)
        replies.append({it["row"]: it["response"] for it in read_lines(out / "samples.jsonl")})
    assert replies[0] == replies[1] != replies[2]


@in_process_and_on_ray(
    TWO_WORKERS, "policy.dtensor_cfg={tensor_parallel_size: 2, expert_parallel_size: 2}"
)
def test_sft_with_dropout_learns_and_resumes_bit_for_bit(tmp_path, layout):
    folder = tiny.save_model(tmp_path / "model", "qwen3_5_moe")
    job = (
        write_sft_config(tmp_path, folder),
        *layout,
        "policy.dtensor_cfg.activation_checkpointing=true",
        f"{KEY}={{enabled: true, dropout: 0.1}}",
    )
    sft(*job, "checkpointing.checkpoint_dir=unbroken")
    sft(*job, "sft.max_num_steps=3")
    sft(*job)

    assert list(metrics(tmp_path, 3)) == [4, 5, 6]
    assert_same_state(tmp_path / "results/sft/step_6", tmp_path / "unbroken/step_6")
    before, after = (metrics(tmp_path)[step]["validation/val_loss"] for step in (0, 6))
    assert after < 0.9 * before
    assert main(["export", str(tmp_path / "unbroken/step_6"), str(tmp_path / "merged")]) == 0
    for model, loss in ((folder, before), (tmp_path / "merged", after)):
        expected = hf_sft_loss(tiny.hf_model(model), SFT_ROWS[-5:]).item()
        assert expected == pytest.approx(loss, rel=1e-4)
