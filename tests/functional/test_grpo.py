"""The real command on a tiny model."""

import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fixtures import tiny
from nemo_rl.checkpoint.dcp import read_weights
from nemo_rl.cli import main
from nemo_rl.config.grpo_run import GRPORun
from nemo_rl.config.load import load_config
from tests.functional.command import WITHHOLDING_SYNCS, grpo, metrics, read_lines
from tests.functional.wandb_log import QUIET_WANDB, read_history

STEPS = 12
METRICS = {
    "train": """loss reward grad_norm lr kl_penalty approx_entropy probs_ratio probs_ratio_clamped
        sampling_importance_ratio token_mult_prob_error gen_kl_error policy_kl_error
        num_valid_samples global_valid_toks total_num_tokens mean_prompt_length
        mean_gen_tokens_per_sample truncation_rate natural_termination_rate advantages/mean
        advantages/min advantages/max baseline_reward/pct_0 baseline_reward/pct_1
        baseline_reward/pct_mixed skipped_updates reward_errors""",
    "validation": "accuracy avg_length",
    "timing/train": """total_step_time generation reward_calculation policy_and_reference_logprobs
        policy_training prepare_for_generation/transfer_and_update_weights checkpointing""",
    "performance": """tokens_per_sec tokens_per_sec_per_gpu generation_tokens_per_sec_per_gpu
        policy_training_tokens_per_sec_per_gpu""",
}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """Two workers, two updates a step, a filtered distribution, and every tracker."""
    folder = tmp_path_factory.mktemp("run")
    model = tiny.save_model(folder / "model", "qwen3", torch.bfloat16, shard_size="80KB")
    done = grpo(
        tiny.write_config(folder, model),
        f"grpo={{max_num_steps: {STEPS}, val_period: 5, val_at_start: true, val_at_end: true}}",
        "data.train.split_validation_size=0.25",
        "cluster.gpus_per_node=2",
        "policy.train_global_batch_size=8",
        "policy.generation={temperature: 0.8, top_p: 0.95}",
        "checkpointing={save_period: 5, keep_top_k: null, save_consolidated: true}",
        "logger={wandb_enabled: true, tensorboard_enabled: true, num_val_samples_to_print: 1}",
        QUIET_WANDB,
    )
    return folder, done


def test_reward_rises_while_trainer_and_generator_agree(finished):
    log = metrics(finished[0])
    assert log[1]["train/reward"] < 0.4 and log[STEPS]["train/reward"] > 0.8
    assert all(log[step]["train/token_mult_prob_error"] < 1.001 for step in range(1, STEPS + 1))
    assert log[STEPS]["train/kl_penalty"] > log[1]["train/kl_penalty"]
    assert log[1]["train/probs_ratio"] != 1, "the second update is off policy"


def test_validation_and_saving_keep_to_their_schedules(finished):
    folder, done = finished
    validated = [step for step, line in metrics(folder).items() if "validation/accuracy" in line]
    assert validated == [0, 5, 10, STEPS]
    saved = {path.name for path in (folder / "results").glob("*step*")}
    assert saved == {"step_5", "step_10", f"step_{STEPS}"}
    assert done.stdout.splitlines()[-2:] == [
        f"Logs: {folder}/logs/exp_001",
        f"Checkpoint: {folder}/results/step_{STEPS}",
    ]
    assert f"step  1/{STEPS} | reward" in done.stdout and " left\n" in done.stdout


def test_every_documented_metric_is_logged(finished):
    last = metrics(finished[0])[STEPS]
    wanted = {f"{group}/{name}" for group, names in METRICS.items() for name in names.split()}
    wanted |= {it.replace("val:", "validation/").replace(":", "/") for it in GRPORun.rankings}
    assert wanted - last.keys() == set()


def test_samples_and_the_resolved_config_are_kept(finished):
    logs = finished[0] / "logs/exp_001"
    samples = read_lines(logs / "train_data_step3.jsonl")
    mean = sum(sample["reward"] for sample in samples) / 16
    assert mean == pytest.approx(metrics(finished[0])[3]["train/reward"])
    assert len(read_lines(logs / "val_data_step5.jsonl")) == 3
    assert load_config(logs / "config.yaml").policy.generation.top_p == 0.95


def test_wandb_and_tensorboard_hold_the_same_curve(finished):
    logs = finished[0] / "logs/exp_001"
    curve = {step: line["train/reward"] for step, line in metrics(finished[0]).items() if step}
    history, tables = read_history(logs)
    assert {step: history[step]["train/reward"] for step in curve} == curve
    first = read_lines(logs / "train_data_step1.jsonl")[0]
    assert tables[1]["rollouts/train"][0] == first
    events = EventAccumulator(str(logs / "tensorboard")).Reload().Scalars("train/reward")
    assert {event.step: event.value for event in events} == pytest.approx(curve)


def test_an_export_is_the_trained_model_in_the_layout_of_its_source(finished, tmp_path):
    step, source = finished[0] / f"results/step_{STEPS}", finished[0] / "model"
    assert main(["export", str(step), str(tmp_path / "out")]) == 0
    files = sorted(path.name for path in source.glob("*.safetensors"))
    assert len(files) > 1
    for name in files:
        before, after = load_file(source / name), load_file(tmp_path / "out" / name)
        trained = read_weights(step / "policy/weights", set(before))
        torch.testing.assert_close(after, trained, rtol=0, atol=0)
        torch.testing.assert_close(after, load_file(step / "policy/consolidated" / name))
        assert not any(torch.equal(before[key], after[key]) for key in before)
    chat = transformers.pipeline("text-generation", tmp_path / "out", device="cpu")
    reply = chat([{"role": "user", "content": "say 13"}], max_new_tokens=4, do_sample=False)
    assert reply[0]["generated_text"][-1]["content"].isdigit()


def test_export_neither_overwrites_nor_guesses(finished, capsys):
    results = finished[0] / "results"
    assert main(["export", str(results / "step_5"), str(finished[0] / "model")]) == 2
    assert main(["export", str(results), str(finished[0] / "new")]) == 2
    complaints = capsys.readouterr().err
    assert "not an empty folder" in complaints and "step_N folder" in complaints


def test_a_finished_run_is_left_alone_and_another_model_is_refused(finished, model_folder, capsys):
    command = ["grpo", "--config", str(finished[0] / "logs/exp_001/config.yaml")]
    assert main(command) == 0
    assert main([*command, f"policy.model_name={model_folder}"]) == 2
    assert main([*command, "policy.hf_config_overrides.rope_theta=5"]) == 2
    assert main([*command, "data.shuffle=false"]) == 0
    out, err = capsys.readouterr()
    assert "Nothing is left to do" in out and "whose weights are not those" in err
    assert "was trained with policy.hf_config_overrides={}" in err
    assert ": data.shuffle\nThe rows or their order have changed" in err


def test_generation_on_its_own_devices_validates_every_row(config_file, tmp_path):
    """D2 with two replicas and two workers, and R1's count of errors.

    The reward fails on the whole of validation's first batch.
    """
    rows = [{"input": f"v{number}", "output": str(int(number == 4))} for number in range(5)]
    (tmp_path / "reward.py").write_text(
        "def digits(prompt, response, answer):\n"
        "    return 1 / (prompt != 'say 0') if prompt.startswith('say') else 1 / int(answer)\n"
    )
    done = grpo(
        config_file,
        "data.shuffle=false",
        f"data.validation.data_path={tiny.write_rows(tmp_path / 'held_out.jsonl', rows)}",
        "grpo={val_at_start: true, val_batch_size: 4, max_num_steps: 1}",
        "cluster.gpus_per_node=4",
        "policy.generation.colocated={enabled: false, resources: {gpus_per_node: 2}}",
    )
    log = metrics(tmp_path)
    assert (log[0]["validation/accuracy"], log[0]["validation/reward_errors"]) == (0.2, 4)
    assert (log[1]["train/reward_errors"], log[1]["train/reward"]) == (4, 0.75)
    assert log[1]["train/token_mult_prob_error"] < 1.001
    assert "ZeroDivisionError" in done.stderr


def test_a_policy_that_stands_still_has_no_kl_and_samples_anew_each_step(config_file, tmp_path):
    """M5 and M8, on the same twelve prompts in both steps."""
    grpo(
        config_file,
        "grpo.num_prompts_per_step=12",
        "data.shuffle=false",
        "policy={train_global_batch_size: 48, optimizer: {kwargs: {lr: 0}}}",
        "policy.generation={temperature: 0.5, top_p: 0.8}",
    )
    assert all(abs(line["train/kl_penalty"]) < 1e-9 for line in metrics(tmp_path).values())
    first, second = (
        read_lines(tmp_path / f"logs/exp_001/train_data_step{it}.jsonl") for it in (1, 2)
    )
    assert [it["prompt"] for it in first] == [it["prompt"] for it in second]
    assert [it["response"] for it in first] != [it["response"] for it in second]


def test_a_damaged_checkpoint_is_named(finished, tmp_path, capsys):
    step = shutil.copytree(finished[0] / "results/step_5", tmp_path / "step_5")
    (step / "policy/weights/__0_0.distcp").write_bytes(b"cut off")
    assert main(["export", str(step), str(tmp_path / "out")]) == 2
    assert "weights, which may be damaged" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_generator_left_on_old_weights_stops_the_run(config_file, tmp_path):
    overrides = ("grpo.max_num_steps=9", "checkpointing.save_period=1")
    done = grpo(config_file, *overrides, command=(*WITHHOLDING_SYNCS, 1), status=1)
    *healthy, (step, last) = metrics(tmp_path).items()
    assert healthy[0][1]["train/gen_kl_error"] < 1e-6 and last["train/gen_kl_error"] > 0.1
    assert "past grpo.max_gen_kl_error=0.1" in done.stderr and "Traceback" not in done.stderr
    assert "run nemo-rl doctor" in done.stderr
    assert not (tmp_path / f"results/step_{step}").exists()


@pytest.mark.slow
def test_a_reward_that_does_not_load_is_a_users_mistake(config_file):
    done = grpo(config_file, "env.python.reward=reward.py:gone", status=2)
    assert "has no attribute 'gone'" in done.stderr and "Traceback" not in done.stderr
