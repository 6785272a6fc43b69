"""These tests run `nemo-rl dpo` on tiny models."""

import json
import sys

import pytest
import torch
import transformers

from fixtures import tiny
from nemo_rl.batch.batch import Batch
from nemo_rl.cli import main
from nemo_rl.config.eval_run import EvalRun
from nemo_rl.config.load import load_config
from nemo_rl.plan.planning import make_plan
from tests.functional.command import ROOT, metrics, run
from tests.functional.jobs import DPO_ROWS, write_dpo_config, write_sft_config
from tests.functional.launching import IN_PROCESS, TWO_WORKERS, call_main, cli, dpo, grpo, sft, slow
from tests.oracle import assert_step_follows, hf_dpo_loss, hf_logprobs

AXES = "policy.dtensor_cfg={context_parallel_size: 2, expert_parallel_size: 2}"


def as_messages(row):
    replies = {key: [{"role": "assistant", "content": row[key]}] for key in ("chosen", "rejected")}
    return {"prompt": [{"role": "user", "content": row["prompt"]}], **replies}


def hf_loss(model, reference, folder, rows):
    """Return the config's loss, with the rows tokenized by transformers."""
    tokenizer = transformers.TokenizersBackend.from_pretrained(folder)
    prompts, replies = [], []
    for row in rows:
        text = tokenizer.apply_chat_template(
            as_messages(row)["prompt"], add_generation_prompt=True, tokenize=False
        )
        prompts += [torch.tensor(tokenizer.encode(text))] * 2
        for key in ("chosen", "rejected"):
            whole = as_messages(row)["prompt"] + as_messages(row)[key]
            ids = tokenizer.encode(tokenizer.apply_chat_template(whole, tokenize=False))
            replies.append(torch.tensor([*ids[len(prompts[-1]) :], tokenizer.eos_token_id]))
    batch = Batch.of(prompts, replies)
    fixed = hf_logprobs(reference, batch).detach()
    return hf_dpo_loss(batch, hf_logprobs(model, batch), fixed, beta=0.2, sft_weight=0.01)


@pytest.mark.parametrize("layout", [pytest.param((), id="in-process"), slow((AXES,), id="ray")])
def test_a_run_that_resumes_on_one_worker_follows_transformers(tmp_path, layout):
    folder = tiny.save_model(tmp_path / "model", "qwen3_5_moe")
    config = write_dpo_config(tmp_path, folder)
    if layout:
        script = sys.executable, ROOT / "examples/run_dpo.py", "--config", config
        run(*script, TWO_WORKERS, *layout, "dpo.max_num_steps=3", cwd=tmp_path)
    else:
        dpo(config, IN_PROCESS, "dpo.max_num_steps=3")
    done = dpo(config, IN_PROCESS)
    log = metrics(tmp_path, 1) | metrics(tmp_path, 2)

    model, reference = tiny.hf_model(folder), tiny.hf_model(folder)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for step in range(7):
        if step:
            rows = DPO_ROWS[:4] if step % 2 else DPO_ROWS[4:8]
            loss = hf_loss(model, reference, folder, rows)
            assert_step_follows(log[step], loss, model, optimizer)
        if step % 3 == 0:
            expected = hf_loss(model, reference, folder, DPO_ROWS[8:]).item()
            assert log[step]["validation/loss"] == pytest.approx(expected, rel=1e-3)
    assert log[6]["validation/preference_loss"] < 0.5 and log[6]["validation/accuracy"] == 1
    assert "step 6/6 | validation accuracy 1.000 | loss" in done.stdout


def test_adapters_learn_and_their_export_has_the_preference(tmp_path, model_folder):
    config = write_dpo_config(tmp_path, model_folder)
    lora = "policy.dtensor_cfg.lora_cfg={enabled: true, dropout: 0.1}"
    dpo(config, IN_PROCESS, lora, "policy.optimizer.kwargs.lr=1e-2")
    call_main(main, "export", "results/dpo/step_6", "exported", cwd=tmp_path)
    model, reference = tiny.hf_model(tmp_path / "exported"), tiny.hf_model(model_folder)
    log, expected = metrics(tmp_path), hf_loss(model, reference, model_folder, DPO_ROWS[8:]).item()
    assert log[6]["validation/loss"] == pytest.approx(expected, rel=1e-3)
    assert log[6]["validation/loss"] < 0.7 * log[0]["validation/loss"]


def test_a_resume_notices_swapped_columns_and_eval_reads_the_saved_config(tmp_path, model_folder):
    config = write_dpo_config(tmp_path, model_folder)
    dpo(config, IN_PROCESS, "dpo.max_num_steps=1")
    for side, rows in (("train", "training rows"), ("validation", "validation rows")):
        swapped = f"data.{side}={{chosen_key: rejected, rejected_key: chosen}}"
        assert rows in dpo(config, IN_PROCESS, swapped, status=2).stderr
    saved = load_config(tmp_path / "results/dpo/step_1/config.yaml", [], EvalRun)
    assert saved.policy.model_name == str(model_folder)


def test_preview_shows_both_replies_and_plan_counts_the_reference(tmp_path, model_folder):
    words = "--config", write_dpo_config(tmp_path, model_folder), IN_PROCESS
    shown = cli("preview", "--rows", 1, *words, cwd=tmp_path).stdout
    assert "Row 1, chosen" in shown and "⟦qr" in shown.partition("Row 1, rejected")[0]
    row = json.loads(cli("preview", "--rows", 1, "--json", *words, cwd=tmp_path).stdout)
    assert (row["trained"][0][:2], row["rejected"]["trained"][0][:1]) == ("qr", "p")
    assert make_plan(load_config(words[1])).phases["training"].reference > 0


def test_sft_dpo_grpo_and_eval_follow_each_other_by_step_folder(tmp_path, model_folder):
    folders = [tmp_path / name for name in ("sft", "dpo", "grpo")]
    for folder in folders:
        folder.mkdir()
    sft(write_sft_config(folders[0], model_folder), IN_PROCESS)
    tuned = folders[0] / "results/sft/step_6"
    dpo(write_dpo_config(folders[1], tuned), IN_PROCESS)
    preferring = folders[1] / "results/dpo/step_6"
    config = tiny.write_config(folders[2], preferring)
    both = IN_PROCESS, "data.train.split_validation_size=0.25"
    grpo(config, *both, "grpo.max_num_steps=1", "checkpointing.checkpoint_dir=last")
    scored = "eval", "--config", config, *both, "policy.model_name=last/step_1"
    assert "pass@1" in cli(*scored, f"eval.baseline={preferring}", cwd=folders[2]).stdout

    # DPO's policy and its reference both began as the result of SFT.
    for name, step_folder in (("tuned", tuned), ("preferring", preferring)):
        call_main(main, "export", step_folder, name, cwd=tmp_path)
    models = (tiny.hf_model(tmp_path / name) for name in ("preferring", "tuned"))
    expected = hf_loss(*models, model_folder, DPO_ROWS[8:]).item()
    assert metrics(folders[1])[6]["validation/loss"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_the_losses_of_six_steps_are_trls(tmp_path, model_folder):
    """TRL is in the dependency group `benchmark`."""
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    config = write_dpo_config(tmp_path, model_folder)
    same = "dpo.sft_loss_weight=0", "data.add_bos=false", "data.add_eos=false"
    whole = "policy={train_global_batch_size: 8, optimizer: {kwargs: {weight_decay: 0}}}"
    dpo(config, IN_PROCESS, *same, whole)
    settings = trl.DPOConfig(
        output_dir=str(tmp_path / "trl"),
        beta=0.2,
        learning_rate=1e-3,
        lr_scheduler_type="constant",
        per_device_train_batch_size=8,
        max_steps=6,
        logging_steps=1,
        bf16=False,
        use_cpu=True,
        report_to="none",
        save_strategy="no",
    )
    rows = datasets.Dataset.from_list([*map(as_messages, DPO_ROWS[:8])])
    tokenizer = transformers.TokenizersBackend.from_pretrained(model_folder)
    trainer = trl.DPOTrainer(
        str(model_folder), args=settings, train_dataset=rows, processing_class=tokenizer
    )
    trainer.train()
    theirs = [line["loss"] for line in trainer.state.log_history[:6]]
    ours = [metrics(tmp_path)[step]["train/loss"] for step in range(1, 7)]
    assert ours == pytest.approx(theirs, rel=1e-4) and ours[-1] < 0.5 * ours[0]
