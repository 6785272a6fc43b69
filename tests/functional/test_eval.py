"""`nemo-rl eval` scores real engines with no trainer, and validation in training does the same."""

import json
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from statistics import fmean

import pytest
import torch
from safetensors.torch import load_file, save_file

from fixtures import tiny
from nemo_rl.checkpoint.export import export
from nemo_rl.checkpoint.store import read_training_info, write_training_info
from nemo_rl.policy.trainer import Trainer
from tests.functional.command import NEMO_RL, ROOT, metrics, read_lines
from tests.functional.jobs import write_image_prompts, write_sft_config, write_two_turn_environment
from tests.functional.launching import IN_PROCESS, TWO_WORKERS, cli, grpo, sft, slow
from tests.functional.rig import VLLM

LORA = "policy.dtensor_cfg.lora_cfg.enabled=true"
HOLD_OUT = "data.train.split_validation_size=0.25"
GREEDY = "policy.generation.val_temperature=0"
LONGER = "policy.max_total_sequence_length=64"
SETS = "data.validation=[{data_path: easy.jsonl}, {data_path: hard.jsonl, repeat: 2}]"
SAMPLED = (
    IN_PROCESS,
    HOLD_OUT,
    GREEDY,
    SETS,
    "eval={num_tests_per_prompt: 4, correct_threshold: 0.3}",
)


def evaluate(config, *overrides, out="out", **options):
    words = ("eval", "--config", config, f"eval.save_path={out}", *overrides)
    return cli(*words, cwd=config.parent, **options)


def results(config, out="out"):
    return json.loads((config.parent / out / "results.json").read_text())


def samples(config, out="out", name="samples.jsonl"):
    return sorted(read_lines(config.parent / out / name), key=lambda record: record["group"])


def replies(records):
    return {record["row"]: record["response"] for record in records}


def write_sets(folder):
    """Write two sets, of which the second has a row that is too long."""
    easy = [{"input": f"easy {number}", "output": "1"} for number in range(5)]
    tiny.write_rows(folder / "easy.jsonl", easy)
    tiny.write_rows(folder / "hard.jsonl", [{"input": "x" * n, "output": "1"} for n in (1, 99, 2)])


@pytest.fixture(scope="module")
def finished(tmp_path_factory, model_folder):
    folder = tmp_path_factory.mktemp("eval")
    config = tiny.write_config(folder, model_folder)
    write_sets(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "__init__", lambda *_: pytest.fail("a trainer was built"))
        done = evaluate(config, *SAMPLED, "grpo.max_val_samples=2", "eval.k_value=2")
    return config, done


@pytest.fixture
def copied(finished, tmp_path):
    """Return the finished evaluation's config, and a copy of its folder that a test may change."""
    config, _ = finished
    return config, shutil.copytree(config.parent / "out", tmp_path / "out")


def test_every_row_of_every_set_is_scored_from_its_saved_samples(finished):
    config, done = finished
    sets, records = results(config)["sets"], samples(config)
    assert {name: sets[name]["prompts"] for name in sets} == {"train": 3, "easy": 5, "hard": 3}
    assert Counter(record["source"] for record in records) == {"train": 12, "easy": 20, "hard": 16}
    for name, total in (("train", 12), ("easy", 20), ("hard", 24)):
        rewards = [record["reward"] for record in records if record["source"] == name]
        assert sets[name]["mean_reward"] == pytest.approx(sum(rewards) / total)
        assert sets[name]["pass@1"] == pytest.approx(sum(r >= 0.3 for r in rewards) / total)
        low, high = sets[name]["intervals"]["pass@2"]
        assert 0 < sets[name]["pass@1"] < sets[name]["pass@2"] and low < sets[name]["pass@2"] < high
        assert f"{sets[name]['pass@2']:.3f} [{low:.3f}, {high:.3f}]" in done.stdout
    assert len({record["response"] for record in records}) > 40  # They are not greedy.
    assert "hard: 1 prompt(s) were too long" in done.stdout and "10/10 rows" in done.stderr
    assert not (config.parent / "results").exists() and not (config.parent / "logs").exists()


def test_a_file_that_was_cut_off_resumes_to_the_same_samples(copied):
    config, out = copied
    lines = (out / "samples.jsonl").read_bytes().splitlines(keepends=True)
    marked = [json.dumps(json.loads(line) | {"kept": True}).encode() + b"\n" for line in lines[:10]]
    marked[5] = json.dumps(json.loads(lines[5]) | {"reward_error": "no judge"}).encode() + b"\n"
    (out / "samples.jsonl").write_bytes(b"".join(marked) + lines[10][:50])
    done = evaluate(config, *SAMPLED, "eval.k_value=2", out=out)
    resumed = samples(config, out)
    assert "1 of 10 rows" in done.stderr and sum(record.pop("kept", 0) for record in resumed) == 4
    assert resumed == samples(config) and results(config, out) == results(config)


def test_another_k_needs_no_new_samples(copied):
    config, out = copied
    done = evaluate(config, *SAMPLED, "eval={k_value: 3, metric: cons@k}", out=out)
    easy = results(config, out)["sets"]["easy"]
    assert "Generating" not in done.stderr and easy["score"] == easy["cons@3"]


@pytest.mark.parametrize(
    ("override", "part"),
    [
        ("eval.seed=1", "seed"),
        ("eval.temperature=0.9", "temperature, top_p or top_k"),
        ("eval.num_tests_per_prompt=5", "number of samples"),
        ("policy.generation.max_new_tokens=5", "limits on a reply"),
        ("policy.precision=bfloat16", "engine or precision"),
        ("policy.hf_config_overrides.rope_theta=50", "model"),
        (
            "policy.tokenizer.chat_template='{{ messages[0].content }}'",
            "tokenizer or chat template",
        ),
        ("data.train.seed=1", "rows"),
        ("env.python.reward=other.py:digits", "reward or environment"),
    ],
)
def test_samples_from_other_settings_are_neither_mixed_in_nor_lost(copied, override, part):
    config, out = copied
    config.with_name("other.py").write_text("def digits(prompt, response, answer): return 1")
    assert (
        f"differs in its {part}." in evaluate(config, *SAMPLED, override, out=out, status=2).stderr
    )
    assert samples(config, out) == samples(config) and results(config, out) == results(config)


def test_weights_that_differ_only_past_their_first_row_are_another_model(copied, model_folder):
    config, out = copied
    changed = shutil.copytree(model_folder, out.with_name("changed"))
    weights = load_file(changed / "model.safetensors")
    weights["model.embed_tokens.weight"][5] += 1
    save_file(weights, changed / "model.safetensors")
    done = evaluate(config, *SAMPLED, f"policy.model_name={changed}", out=out, status=2)
    assert "differs in its model." in done.stderr


def test_a_missing_baseline_is_refused_before_anything_is_sampled(copied):
    config, out = copied
    done = evaluate(config, *SAMPLED, "eval.baseline=/no/such/model", out=out / "new", status=2)
    assert "eval.baseline=/no/such/model" in done.stderr and not (out / "new").exists()


@pytest.mark.parametrize(
    ("family", "training", "engine"),
    [
        pytest.param("llama", (LORA,), (IN_PROCESS,), id="lora"),
        slow("llama", (), (IN_PROCESS,), id="full"),
        slow("nemotron_h", (LORA,), (IN_PROCESS,), id="lora-nemotron"),
        slow("qwen3_5_moe", (), (TWO_WORKERS,), id="experts-on-ray"),
        slow("llama", (LORA,), (VLLM,), id="lora-vllm"),
        slow(
            "qwen3_moe",
            (),
            (VLLM, TWO_WORKERS, "policy.generation.vllm_cfg.tensor_parallel_size=2"),
            id="experts-vllm-tp2",
        ),
    ],
)
def test_a_step_folder_and_its_baseline_reply_as_they_did_in_validation(
    tmp_path, family, training, engine
):
    model = tiny.save_model(tmp_path / "model", family)
    config = tiny.write_config(tmp_path, model)
    write_sets(tmp_path)
    shared = (HOLD_OUT, GREEDY, "data.validation.data_path=easy.jsonl", *training)
    grpo(
        config, IN_PROCESS, *shared, "grpo={max_num_steps: 3, val_at_start: true, val_at_end: true}"
    )
    done = evaluate(
        config, *shared, *engine, "policy.model_name=results/step_3", f"eval.baseline={model}"
    )

    before, after = (
        replies(read_lines(tmp_path / f"logs/exp_001/val_data_step{step}.jsonl")) for step in (0, 3)
    )
    assert replies(samples(config)) == after != before
    assert replies(samples(config, name="baseline_samples.jsonl")) == before
    log, scores = metrics(tmp_path), results(config)
    for name in ("train", "easy"):
        start, end = (log[step][f"validation/sets/{name}/mean_reward"] for step in (0, 3))
        assert scores["sets"][name]["mean_reward"] == pytest.approx(end)
        assert scores["differences"][name]["mean_reward"]["difference"] == pytest.approx(
            end - start
        )
    assert "could be chance" in done.stdout


def test_validation_scores_each_source_and_weighs_each_prompt_once(config_file, tmp_path):
    write_sets(tmp_path)
    several = "grpo={max_num_steps: 1, val_at_start: true, val_num_generations_per_prompt: 3}"
    done = grpo(config_file, IN_PROCESS, GREEDY, SETS, several, "eval.correct_threshold=0.3")
    log, records = metrics(tmp_path)[0], read_lines(tmp_path / "logs/exp_001/val_data_step0.jsonl")
    assert len({record["response"] for record in records}) > 20
    means = {}
    for name, prompts, k in (("easy", 5, 3), ("hard", 2, 6)):
        own = [record for record in records if record["source"] == name]
        means[name] = fmean(record["reward"] for record in own)
        solved = {record["group"] for record in own if record["reward"] >= 0.3}
        assert len(own) == prompts * k and log[f"validation/sets/{name}/prompts"] == prompts
        assert log[f"validation/sets/{name}/mean_reward"] == pytest.approx(means[name])
        assert log[f"validation/sets/{name}/pass@{k}"] == len(solved) / prompts
        assert f"{name} {means[name]:.3f}" in done.stdout
    assert log["validation/accuracy"] == pytest.approx((5 * means["easy"] + 2 * means["hard"]) / 7)


@pytest.fixture(scope="module")
def trained(tmp_path_factory, model_folder):
    """Return the config of a run that dropped long rows, and the prompts that it held out."""
    folder = tmp_path_factory.mktemp("trained")
    config = tiny.write_config(folder, model_folder)
    rows = [{"input": f"{n}" + "x" * 40 * (n % 3 == 0), "output": "1"} for n in range(24)]
    tiny.write_rows(folder / "train.jsonl", rows)
    tiny.write_rows(
        folder / "grown.jsonl", [{"input": f"n{n}", "output": "1"} for n in range(9)] + rows
    )
    grpo(config, IN_PROCESS, HOLD_OUT, "grpo={max_num_steps: 1, val_at_end: true}")
    export(folder / "results/step_1", folder / "exported")
    return config, prompts_of(read_lines(folder / "logs/exp_001/val_data_step1.jsonl"))


def prompts_of(records):
    return sorted(record["prompt"] for record in records)


@pytest.mark.parametrize(
    ("model", "change"),
    [
        ("exported", LONGER),
        ("results/step_1", "data.train.split_validation_size=0.75"),
        ("exported", "data.train.data_path=grown.jsonl"),
        slow("results/step_1", LONGER),
        slow("exported", "data.train.seed=1"),
    ],
)
def test_a_trained_model_is_scored_on_the_prompts_that_its_run_held_out(
    trained, tmp_path, model, change
):
    config, held_out = trained
    evaluate(config, IN_PROCESS, HOLD_OUT, f"policy.model_name={model}", change, out=tmp_path)
    assert prompts_of(samples(config, tmp_path)) == held_out


def test_the_export_of_a_checkpoint_without_that_record_keeps_its_limit_on_length(
    trained, tmp_path
):
    config, held_out = trained
    step = shutil.copytree(config.parent / "results/step_1", tmp_path / "step_1")
    (step / "policy/held_out.json").unlink()
    write_training_info(step, read_training_info(step))
    export(step, tmp_path / "old")
    evaluate(config, IN_PROCESS, HOLD_OUT, f"eval.baseline={tmp_path}/old", LONGER, out=tmp_path)
    assert prompts_of(samples(config, tmp_path)) == held_out


def test_a_validation_source_that_the_model_was_trained_on_is_named(trained, tmp_path):
    sets = "data.validation=[{data_path: train.jsonl}, {data_path: grown.jsonl}]"
    done = evaluate(trained[0], IN_PROCESS, "policy.model_name=exported", sets, out=tmp_path)
    assert "exported was trained on train.jsonl" in done.stderr
    assert done.stderr.count("was trained on") == 1


def test_rows_cannot_be_held_out_after_training_on_them(config_file):
    grpo(config_file, IN_PROCESS, "grpo.max_num_steps=1")
    done = evaluate(config_file, IN_PROCESS, HOLD_OUT, "eval.baseline=results/step_1", status=2)
    assert "held out from the training of eval.baseline=results/step_1" in done.stderr


@pytest.mark.slow
def test_an_sft_checkpoint_is_scored_on_the_prompts_that_its_run_held_out(tmp_path, model_folder):
    """SFT drops a row whose reply is cut off, and an evaluation would keep it."""
    config = write_sft_config(tmp_path, model_folder)
    rows = [{"input": f"{n:02}" + "x" * 56 * (n % 3 == 0), "output": "1"} for n in range(24)]
    tiny.write_rows(tmp_path / "train.jsonl", rows)
    shared = (IN_PROCESS, HOLD_OUT, "data.validation=null")
    sft(config, *shared, "sft.max_num_steps=1")
    step = "policy={model_name: results/sft/step_1, max_total_sequence_length: 70}"
    evaluate(config, *shared, step)
    assert [len(prompt) for prompt in prompts_of(samples(config))] == [2] * 4


@pytest.mark.slow
def test_an_update_too_small_for_bfloat16_weights_still_reaches_the_engine(
    config_file, monkeypatch
):
    """The engine must get the adapters as they are, and the base model's weights unchanged."""
    from nemo_rl.generation.transformers.loader import HfLoader

    tiny_steps = ("policy.optimizer.kwargs.lr=1e-7", "grpo.max_num_steps=1")
    grpo(config_file, IN_PROCESS, HOLD_OUT, LORA, *tiny_steps)
    loaders, set_adapters = [], HfLoader.set_adapters
    monkeypatch.setattr(
        HfLoader,
        "set_adapters",
        lambda self, new: loaders.append((self, new)) or set_adapters(self, new),
    )
    step = "policy={model_name: results/step_1, precision: bfloat16}"
    evaluate(config_file, IN_PROCESS, HOLD_OUT, step)
    ((loader, adapters),) = loaders
    assert all(0 < up.abs().max() < 1e-5 for _, up in adapters.values())
    base = tiny.hf_model(
        config_file.parent
        / json.loads((config_file.parent / "results/step_1/policy/source.json").read_text())[
            "folder"
        ],
        torch.bfloat16,
    )
    torch.testing.assert_close(loader.model.state_dict(), base.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
def test_a_model_is_no_better_than_itself_in_conversations(config_file, tmp_path, model_folder):
    turns = write_two_turn_environment(tmp_path)
    (tmp_path / "first").touch()  # No conversation waits for another.
    validation = "data.validation={data_path: twice.jsonl, env_name: twice}"
    same = f"eval={{num_tests_per_prompt: 3, baseline: {model_folder}, metric: mean_reward}}"
    evaluate(config_file, IN_PROCESS, *turns, validation, same)
    records = samples(config_file)
    assert records == samples(config_file, name="baseline_samples.jsonl")
    said = [
        turn["text"]
        for record in records
        for turn in record["transcript"]
        if turn["role"] == "assistant"
    ]
    assert len(said) == 2 * 72 and len(set(said)) > 120
    gap = results(config_file)["differences"]["twice"]["mean_reward"]
    assert (gap["difference"], gap["p_value"], gap["could_be_chance"]) == (0, 1, True)


@pytest.mark.slow
def test_prompts_with_images_are_scored(tmp_path):
    config, *overrides = write_image_prompts(tmp_path, "gemma3")
    evaluate(config, IN_PROCESS, HOLD_OUT, *overrides)
    assert any("<image>" in record["prompt"] for record in samples(config))


@pytest.mark.slow
def test_an_sft_config_scores_its_checkpoint_into_a_default_folder(tmp_path, model_folder):
    config = write_sft_config(tmp_path, model_folder)
    sft(config, IN_PROCESS, "sft.max_num_steps=1")
    write_sets(tmp_path)
    step = tmp_path / "results/sft/step_1"
    words = (
        "--config",
        config,
        IN_PROCESS,
        f"policy.model_name={step}",
        "data.validation.data_path=easy.jsonl",
    )
    script = (sys.executable, ROOT / "examples/run_eval.py")
    cli(*words, cwd=tmp_path, command=script)
    assert "Generating" not in cli("eval", *words, cwd=tmp_path).stderr
    cli("eval", *words, "eval.seed=1", cwd=tmp_path)
    files = list(tmp_path.glob("results/eval/step_1-*/results.json"))
    assert [json.loads(file.read_text())["sets"]["easy"]["prompts"] for file in files] == [5, 5]


@pytest.mark.slow
def test_a_reward_that_always_fails_gives_no_results(config_file, tmp_path):
    (tmp_path / "reward.py").write_text("def digits(prompt, response, answer): return 1 / 0")
    done = evaluate(config_file, IN_PROCESS, HOLD_OUT, status=1)
    assert "the reward failed on all 3 samples" in done.stderr
    assert not (tmp_path / "out/results.json").exists()


_WAITS_AT_ONE_ROW = """import os, time
def digits(prompt, response, answer):
    while prompt == "easy 4" and not os.path.exists("go"):
        time.sleep(0.05)
    return sum(map(str.isdigit, response)) / 6
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "kill", "status"),
    [(IN_PROCESS, signal.SIGKILL, -9), (VLLM, signal.SIGTERM, 143)],
)
def test_a_killed_evaluation_goes_on_to_the_samples_of_an_unbroken_one(
    config_file, tmp_path, engine, kill, status
):
    write_sets(tmp_path)
    (tmp_path / "reward.py").write_text(_WAITS_AT_ONE_ROW)
    overrides = (
        engine,
        "data.validation.data_path=easy.jsonl",
        "eval.num_tests_per_prompt=4",
        "env.python.num_workers=2",
    )
    words = [*NEMO_RL, "eval", "--config", config_file, "eval.save_path=out", *overrides]
    saved = tmp_path / "out/samples.jsonl"
    with subprocess.Popen(words, cwd=tmp_path) as process:
        try:
            while process.poll() is None and not (saved.exists() and saved.stat().st_size):
                time.sleep(0.05)
            assert "another run is using" in evaluate(config_file, *overrides, status=2).stderr
        finally:
            process.send_signal(kill)
    assert process.returncode == status and not saved.with_name("results.json").exists()
    (tmp_path / "go").touch()
    assert "Resuming" in evaluate(config_file, *overrides).stderr
    evaluate(config_file, *overrides, out="unbroken")
    assert samples(config_file) == samples(config_file, "unbroken")
    assert results(config_file) == results(config_file, "unbroken")
