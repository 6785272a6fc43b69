"""These tests run `nemo-rl rm` on tiny models, and train on the reward of its result."""

import json
import sys

import peft
import pytest
import torch
import transformers

from fixtures import tiny
from nemo_rl.cli import main
from tests.functional.command import ROOT, metrics, read_lines, run
from tests.functional.jobs import DPO_ROWS, write_sft_config
from tests.functional.launching import (
    IN_PROCESS,
    TWO_WORKERS,
    call_main,
    cli,
    grpo,
    in_process_and_on_ray,
    rm,
    sft,
    slow,
)
from tests.oracle import assert_step_follows
from tests.reward_models import (
    conversation,
    hf_classifier,
    hf_pair_loss,
    hf_pair_scores,
    hf_scores,
    save_reward_model,
    write_rm_config,
)
from tests.scoring import open_reward_model, score_conversations

AXES = "policy.dtensor_cfg={context_parallel_size: 2, expert_parallel_size: 2}"
HELD_OUT = DPO_ROWS[8:]
ENDS_IN_EOS = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}"
ENDS_IN_EOS += "{{ 'a:' if add_generation_prompt }}"


def exported(folder, step=6):
    call_main(main, "export", f"results/rm/step_{step}", "exported", cwd=folder)
    return folder / "exported"


def assert_scores_as_validated(model, export, logged):
    for key, scores in zip(
        ("chosen", "rejected"), hf_pair_scores(model, export, HELD_OUT), strict=True
    ):
        mean = logged[f"validation/rewards_{key}_mean"]
        assert mean == pytest.approx(scores.mean().item(), abs=1e-4)
    loss = hf_pair_loss(model, export, HELD_OUT).item()
    assert logged["validation/loss"] == pytest.approx(loss, rel=1e-3)


@pytest.mark.parametrize("layout", [pytest.param((), id="in-process"), slow((AXES,), id="ray")])
def test_a_run_that_resumes_on_one_worker_follows_transformers(tmp_path, layout):
    folder = save_reward_model(tmp_path / "model", "qwen3_moe")
    config = write_rm_config(tmp_path, folder)
    if layout:
        script = sys.executable, ROOT / "examples/run_rm.py", "--config", config
        run(*script, TWO_WORKERS, *layout, "rm.max_num_steps=3", cwd=tmp_path)
    else:
        rm(config, IN_PROCESS, "rm.max_num_steps=3")
    rm(config, IN_PROCESS)
    log = metrics(tmp_path, 1) | metrics(tmp_path, 2)

    model = hf_classifier(folder)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for step in range(1, 7):
        rows = DPO_ROWS[:4] if step % 2 else DPO_ROWS[4:8]
        assert_step_follows(log[step], hf_pair_loss(model, folder, rows), model, optimizer)
    assert log[6]["validation/loss"] < 0.3 and log[6]["validation/accuracy"] == 1


@pytest.mark.parametrize(
    "family",
    [
        "gemma3",
        *map(slow, ("qwen2", "qwen3", "qwen3_moe", "gemma3_text", "qwen3_5", "qwen3_5_text")),
    ],
)
def test_the_export_and_the_step_folder_give_the_scores_of_validation(tmp_path, family):
    folder = tiny.save_model(tmp_path / "model", family, shard_size="100KB")
    rm(write_rm_config(tmp_path, folder), IN_PROCESS, "rm.max_num_steps=3")
    export = exported(tmp_path, 3)
    model = hf_classifier(export)
    assert_scores_as_validated(model, export, metrics(tmp_path)[3])

    replies = [row["chosen"] for row in HELD_OUT]
    expected = hf_scores(model, export, [conversation("from a", reply) for reply in replies])
    for name in (export, tmp_path / "results/rm/step_3"):
        with open_reward_model(name) as scorer:
            rewards = [score.reward for score in score_conversations(scorer, "from a", replies)]
        assert rewards == pytest.approx(expected.tolist(), abs=1e-5)


def test_a_step_folder_scores_with_the_template_variables_of_its_training(tmp_path, model_folder):
    template = "{{ mood }}" + tiny.TEMPLATE
    tiny.tokenizer(template=template).save_pretrained(tmp_path / "moody")
    tokenizer = "policy.tokenizer={name: moody, chat_template_kwargs: {mood: strict}}"
    rm(write_rm_config(tmp_path, model_folder), IN_PROCESS, tokenizer, "rm.max_num_steps=3")

    def mean_score(**kwargs):
        with open_reward_model(tmp_path / "results/rm/step_3", **kwargs) as scorer:
            groups = [score_conversations(scorer, it["prompt"], [it["chosen"]]) for it in HELD_OUT]
        return sum(score.reward for (score,) in groups) / len(groups)

    validated = pytest.approx(metrics(tmp_path)[3]["validation/rewards_chosen_mean"], abs=1e-5)
    assert mean_score() == validated != mean_score(chat_template_kwargs={"mood": "kind"})


@pytest.mark.parametrize("pad_token", [None, slow("</s>"), slow("<unk>")])
def test_the_export_pads_with_the_tokenizers_token_or_else_with_eos(tmp_path, pad_token):
    """The model's own config names yet another pad token."""
    folder = tiny.save_model(tmp_path / "model")
    tokenizer = tiny.tokenizer(template=ENDS_IN_EOS)
    tokenizer.pad_token = pad_token
    tokenizer.save_pretrained(folder)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"pad_token": pad_token}))
    config = write_rm_config(tmp_path, folder)
    rm(config, IN_PROCESS, "rm.max_num_steps=3")
    export = exported(tmp_path, 3)
    model = hf_classifier(export)
    assert model.config.pad_token_id == tokenizer.convert_tokens_to_ids(pad_token or "</s>")
    assert_scores_as_validated(model, export, metrics(tmp_path)[3])
    shown = cli("preview", "--rows", 1, "--config", config, IN_PROCESS, cwd=tmp_path).stdout
    assert ("qr⟦</s>⟧" if pad_token == "<unk>" else "q⟦r⟧</s>") in shown


@pytest.mark.slow
@in_process_and_on_ray(TWO_WORKERS, "policy.dtensor_cfg.pipeline_parallel_size=2")
def test_adapters_and_the_head_learn_resume_and_export_both_ways(tmp_path, model_folder, layout):
    config = write_rm_config(tmp_path, model_folder)
    lora = "policy.dtensor_cfg.lora_cfg.enabled=true", "policy.optimizer.kwargs.lr=3e-3"
    rm(config, *layout, *lora, "rm.max_num_steps=3")
    rm(config, IN_PROCESS, *lora)
    rm(config, IN_PROCESS, *lora, "checkpointing.enabled=false")
    resumed, unbroken = metrics(tmp_path, 2)[6], metrics(tmp_path, 3)[6]
    assert resumed["validation/loss"] == pytest.approx(unbroken["validation/loss"], rel=1e-3)
    assert resumed["validation/loss"] < 0.3

    export = exported(tmp_path)
    assert_scores_as_validated(hf_classifier(export), export, resumed)
    call_main(main, "export", "results/rm/step_6", "adapter", "--adapter", cwd=tmp_path)
    base = transformers.AutoModelForSequenceClassification.from_pretrained(
        model_folder, num_labels=1
    )
    adapted = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    assert_scores_as_validated(adapted, export, resumed)


@pytest.mark.slow
def test_it_starts_from_a_step_folder_of_sft_or_of_its_own(tmp_path, model_folder):
    folders = [tmp_path / name for name in ("sft", "first", "second")]
    for folder in folders:
        folder.mkdir()
    sft(write_sft_config(folders[0], model_folder), IN_PROCESS, "sft.max_num_steps=1")
    rm(write_rm_config(folders[1], folders[0] / "results/sft/step_1"), IN_PROCESS)
    config = write_rm_config(folders[2], folders[1] / "results/rm/step_6")
    rm(config, IN_PROCESS, "rm.max_num_steps=1")
    export = exported(folders[1])
    assert_scores_as_validated(hf_classifier(export), export, metrics(folders[2])[0])

    for name in (export, folders[1] / "results/rm/step_6"):
        refused = sft(write_sft_config(tmp_path, name), IN_PROCESS, status=2)
        assert "is a reward model, which predicts no tokens" in refused.stderr


@pytest.mark.parametrize("family", ["nemotron_h", "qwen3_5_moe"])
def test_a_family_that_transformers_cannot_load_is_refused_at_the_start(tmp_path, family):
    tiny.model_config(family).save_pretrained(tmp_path / "model")
    config = write_rm_config(tmp_path, tmp_path / "model")
    for command in ("rm", "plan"):
        done = cli(command, "--config", config, IN_PROCESS, cwd=tmp_path, status=2)
        assert "transformers has no sequence classifier" in done.stderr


def test_a_tokenizer_with_no_chat_template_is_refused(tmp_path, model_folder):
    tiny.tokenizer(template=None).save_pretrained(tmp_path / "plain")
    config = write_rm_config(tmp_path, model_folder)
    done = rm(config, IN_PROCESS, "policy.tokenizer.name=plain", status=2)
    assert "set policy.tokenizer.chat_template" in done.stderr


@in_process_and_on_ray()
def test_grpo_raises_the_score_of_a_reward_model(tmp_path, config_file, layout):
    folder = save_reward_model(tmp_path / "judge", "qwen3")
    grpo(
        config_file,
        *layout,
        "grpo={max_num_steps: 8, num_generations_per_prompt: 8}",
        "policy={train_global_batch_size: 32, generation: {backend: transformers}}",
        "env.python.reward=null",
        "data.default.env_name=task",
        "env.task.rewards=[{path: reward_model, weight: 2, kwargs: {model_name: judge}}]",
    )
    log = metrics(tmp_path)
    assert log[8]["train/reward/reward_model"] > log[1]["train/reward/reward_model"] + 0.1
    samples = read_lines(tmp_path / "logs/exp_001/train_data_step1.jsonl")
    said = [conversation(sample["prompt"], sample["response"]) for sample in samples]
    expected = 2 * hf_scores(hf_classifier(folder), folder, said)
    assert [sample["reward"] for sample in samples] == pytest.approx(expected.tolist(), abs=1e-4)
