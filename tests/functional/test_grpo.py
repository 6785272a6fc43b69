"""These tests run GRPO on a tiny model, and check what it logs, saves and exports."""

import json
import re
import shutil
from functools import wraps
from itertools import groupby

import pytest
import torch
import transformers
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fixtures import tiny
from nemo_rl.checkpoint.dcp import read_weights
from nemo_rl.cli import main
from nemo_rl.config.load import load_config
from nemo_rl.data.chat.token_texts import TokenTexts
from nemo_rl.policy import model_group
from nemo_rl.policy.trainer import Trainer
from nemo_rl.tracking.sinks import SampleLog
from tests.functional.command import metrics, read_lines
from tests.functional.launching import IN_PROCESS, grpo, in_process_and_on_ray
from tests.functional.outputs import assert_each_token_has_both_logprobs, samples
from tests.functional.wandb_log import read_history


def test_reward_rises_while_trainer_and_generator_agree(finished_grpo):
    log, steps = metrics(finished_grpo.folder), finished_grpo.steps
    assert log[1]["train/reward"] < 0.4 and log[steps]["train/reward"] > 0.8
    assert all(log[step]["train/token_mult_prob_error"] < 1.001 for step in range(1, steps + 1))
    assert log[steps]["train/kl_penalty"] > log[1]["train/kl_penalty"]
    assert log[1]["train/probs_ratio"] != 1, "the second update is off policy"


def test_validation_and_saving_keep_to_their_schedules(finished_grpo):
    folder, steps, done = finished_grpo.folder, finished_grpo.steps, finished_grpo.done
    validated = [step for step, line in metrics(folder).items() if "validation/accuracy" in line]
    assert validated == [0, 5, 10, steps]
    saved = {path.name for path in (folder / "results").glob("*step*")}
    assert saved == {"step_5", "step_10", f"step_{steps}"}
    assert done.stdout.splitlines()[-2:] == [
        f"Logs: {folder}/logs/exp_001",
        f"Checkpoint: {folder}/results/step_{steps}",
    ]
    assert f"step  1/{steps} | reward" in done.stdout and " left\n" in done.stdout


def test_samples_and_the_resolved_config_are_kept(finished_grpo):
    logs = finished_grpo.folder / "logs/exp_001"
    mean = sum(sample["reward"] for sample in samples(finished_grpo.folder, 3)) / 16
    assert mean == pytest.approx(metrics(finished_grpo.folder)[3]["train/reward"])
    assert len(read_lines(logs / "val_data_step5.jsonl")) == 3
    assert load_config(logs / "config.yaml").policy.generation.top_p == 0.95


def test_two_workers_and_two_updates_log_each_tokens_logprobs_in_order(finished_grpo):
    assert_each_token_has_both_logprobs(finished_grpo.folder, 2)


def test_samples_are_prepared_for_the_log_while_the_workers_train(config_file, monkeypatch):
    events = []

    def record(owner, name, event):
        function = getattr(owner, name)

        @wraps(function)
        def recording(*arguments):
            events.append(event)
            return function(*arguments)

        monkeypatch.setattr(owner, name, recording)

    record(Trainer, "update", "send")
    record(TokenTexts, "with_lengths", "decode")
    record(SampleLog, "of", "encode")
    record(model_group, "results", "wait")
    grpo(config_file, IN_PROCESS, "grpo.max_num_steps=1")
    assert [event for event, _ in groupby(events)] == ["wait", "send", "decode", "encode", "wait"]


def test_the_console_shows_entropy_kl_and_truncation(finished_grpo):
    columns = r"step  3/.* entropy (\S+) \| KL (\S+) .* truncated (\d+)%"
    entropy, kl, percent = map(float, re.search(columns, finished_grpo.done.stdout).groups())
    logged = metrics(finished_grpo.folder)[3]
    assert entropy == pytest.approx(logged["train/approx_entropy"], abs=0.001)
    assert kl == pytest.approx(logged["train/kl_penalty"], rel=0.01)
    assert percent == round(100 * logged["train/truncation_rate"])


def test_wandb_and_tensorboard_hold_the_same_curve(finished_grpo):
    logs = finished_grpo.folder / "logs/exp_001"
    curve = {
        step: line["train/reward"] for step, line in metrics(finished_grpo.folder).items() if step
    }
    history, tables = read_history(logs)
    assert {step: history[step]["train/reward"] for step in curve} == curve
    first = read_lines(logs / "train_data_step1.jsonl")[0]
    row = tables[1]["rollouts/train"][0]
    row["transcript"] = json.loads(row["transcript"])
    assert row == {name: value for name, value in first.items() if value != {}}
    events = EventAccumulator(str(logs / "tensorboard")).Reload().Scalars("train/reward")
    assert {event.step: event.value for event in events} == pytest.approx(curve)


def test_an_export_is_the_trained_model_in_the_layout_of_its_source(finished_grpo, tmp_path):
    step = finished_grpo.folder / f"results/step_{finished_grpo.steps}"
    source = finished_grpo.folder / "model"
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


def test_export_neither_overwrites_nor_guesses(finished_grpo, capsys):
    results = finished_grpo.folder / "results"
    assert main(["export", str(results / "step_5"), str(finished_grpo.folder / "model")]) == 2
    assert main(["export", str(results), str(finished_grpo.folder / "new")]) == 2
    complaints = capsys.readouterr().err
    assert "not an empty folder" in complaints and "step_N folder" in complaints


def test_a_finished_run_is_left_alone_and_another_model_is_refused(
    finished_grpo, model_folder, capsys
):
    command = ["grpo", "--config", str(finished_grpo.folder / "logs/exp_001/config.yaml")]
    assert main(command) == 0
    assert main([*command, f"policy.model_name={model_folder}"]) == 2
    assert main([*command, "policy.hf_config_overrides.rope_theta=5"]) == 2
    assert main([*command, "data.shuffle=false"]) == 0
    out, err = capsys.readouterr()
    assert "Nothing is left to do" in out and "whose weights are not those" in err
    assert "was trained with policy.hf_config_overrides={}" in err
    assert ": data.shuffle\nThe rows or their order have changed" in err


@in_process_and_on_ray(
    "cluster.gpus_per_node=4",
    "policy.generation.colocated={enabled: false, resources: {gpus_per_node: 2}}",
)
def test_every_row_is_validated_and_reward_errors_are_counted(config_file, tmp_path, layout):
    """The reward fails on the whole of validation's first batch, and the last batch has one row."""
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
        *layout,
    )
    log = metrics(tmp_path)
    assert (log[0]["validation/accuracy"], log[0]["validation/reward_errors"]) == (0.2, 4)
    assert (log[1]["train/reward_errors"], log[1]["train/reward"]) == (4, 0.75)
    assert log[1]["train/token_mult_prob_error"] < 1.001
    assert "ZeroDivisionError" in done.stderr


def test_a_policy_that_stands_still_has_no_kl_and_samples_anew_each_step(config_file, tmp_path):
    """Both steps have the same twelve prompts."""
    grpo(
        config_file,
        IN_PROCESS,
        "grpo.num_prompts_per_step=12",
        "data.shuffle=false",
        "policy={train_global_batch_size: 48, optimizer: {kwargs: {lr: 0}}}",
        "policy.generation={temperature: 0.5, top_p: 0.8}",
    )
    assert all(abs(line["train/kl_penalty"]) < 1e-9 for line in metrics(tmp_path).values())
    first, second = samples(tmp_path, 1), samples(tmp_path, 2)
    assert [sample["prompt"] for sample in first] == [sample["prompt"] for sample in second]
    assert [sample["response"] for sample in first] != [sample["response"] for sample in second]


def test_a_damaged_checkpoint_is_named(finished_grpo, tmp_path, capsys):
    step = shutil.copytree(finished_grpo.folder / "results/step_5", tmp_path / "step_5")
    (step / "policy/weights/__0_0.distcp").write_bytes(b"cut off")
    assert main(["export", str(step), str(tmp_path / "out")]) == 2
    assert "weights, which may be damaged" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_generator_left_on_old_weights_stops_the_run(config_file, tmp_path):
    overrides = ("grpo.max_num_steps=9", "checkpointing.save_period=1")
    done = grpo(config_file, *overrides, IN_PROCESS, mismatch="stale 1", status=1)
    *healthy, (step, last) = metrics(tmp_path).items()
    assert healthy[0][1]["train/gen_kl_error"] < 1e-6 and last["train/gen_kl_error"] > 0.1
    assert "past grpo.max_gen_kl_error=0.1" in done.stderr and "Traceback" not in done.stderr
    assert "run nemo-rl doctor" in done.stderr
    assert not (tmp_path / f"results/step_{step}").exists()


@in_process_and_on_ray()
def test_a_reward_that_does_not_load_is_a_users_mistake(config_file, layout):
    """On Ray, the error must keep its type on the way out of the actor."""
    done = grpo(config_file, "env.python.reward=reward.py:gone", *layout, status=2)
    assert "has no attribute 'gone'" in done.stderr and "Traceback" not in done.stderr
