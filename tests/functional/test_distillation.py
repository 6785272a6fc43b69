"""These tests run `nemo-rl distillation`, and GRPO with a teacher, on tiny models."""

import sys
from unittest.mock import patch

import pytest
import torch

from fixtures import tiny
from nemo_rl.cli import main
from nemo_rl.run.teacher import Teacher
from tests.distillation_oracle import hf_logits, top_k_kl
from tests.functional.command import ROOT, metrics, run
from tests.functional.documented import (
    IN_DISTILLATION,
    WITH_OPD,
    assert_documented_metrics_are_logged,
)
from tests.functional.jobs import overlapping, write_distillation_config, write_two_turn_environment
from tests.functional.launching import IN_PROCESS, TWO_WORKERS, call_main, cli, distillation, grpo
from tests.oracle import assert_step_follows, hf_logprobs

GAP = "on_policy_distillation/teacher_student_logprob_gap_mean"


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """The teacher is of another family than the student, and has more padding."""
    folder = tmp_path_factory.mktemp("teacher")
    return tiny.save_model(folder, "qwen3_moe", seed=1, vocab_size=tiny.VOCAB + 11)


@pytest.fixture
def config(tmp_path, model_folder, teacher):
    return write_distillation_config(tmp_path, model_folder, teacher)


@pytest.fixture
def judged():
    """This lists the batches that a teacher in this process is shown."""
    batches, predict = [], Teacher._predict

    def recording(self, batch):
        batches.append(batch)
        return predict(self, batch)

    with patch.object(Teacher, "_predict", recording):
        yield batches


@pytest.mark.filterwarnings("error:FSDP2")
def test_a_run_follows_transformers_learns_and_resumes(config, model_folder, teacher, judged):
    settings = IN_PROCESS, "policy.generation={temperature: 0.8, top_p: 0.9}"
    distillation(config, *settings, "distillation.max_num_steps=3")
    done = distillation(config, *settings)
    log = metrics(config.parent, 1) | metrics(config.parent, 2)

    models, batches = [tiny.hf_model(model_folder), tiny.hf_model(teacher)], iter(judged)
    optimizer = torch.optim.AdamW(models[0].parameters(), lr=3e-3)

    def next_loss():
        batch = next(batches)
        loss = top_k_kl(*(hf_logits(model, batch, 0.8) for model in models), 16, 0.5, None)
        return loss, batch.num_targets

    for step in range(7):
        if step:
            assert_step_follows(log[step], next_loss()[0], models[0], optimizer)
            assert log[step]["train/token_mult_prob_error"] < 1.001
        if step % 3 == 0:  # The 24 held-out samples come in two batches.
            with torch.no_grad():
                losses, counts = torch.tensor([next_loss(), next_loss()]).T
            expected = losses @ counts / counts.sum()
            assert log[step]["validation/loss"] == pytest.approx(expected.item(), rel=1e-3)
    assert log[6]["validation/loss"] < 0.9 * log[0]["validation/loss"]
    assert not {"train/reward", "validation/accuracy"} & log[6].keys()
    assert_documented_metrics_are_logged(IN_DISTILLATION, log[6])
    assert "step 6/6 | validation loss" in done.stdout


def test_a_resume_is_exact_and_refuses_another_teacher(config, tmp_path, model_folder):
    steps = IN_PROCESS, "distillation={val_period: 0, val_at_start: false, max_num_steps: 2}"
    distillation(config, *steps, "checkpointing.enabled=false")
    distillation(config, *steps, "distillation.max_num_steps=1")
    refused = distillation(config, *steps, f"teacher.model_name={model_folder}", status=2)
    assert "differs in its teacher" in refused.stderr
    distillation(config, *steps)
    whole, resumed = metrics(tmp_path, 1)[2], metrics(tmp_path, 3)[2]
    assert all(whole[name] == resumed[name] for name in ("train/loss", "train/grad_norm"))


def test_adapters_learn_and_their_step_folder_and_export_teach_alike(config, tmp_path):
    lora = "policy.dtensor_cfg.lora_cfg.enabled=true", "policy.train_global_batch_size=8"
    distillation(config, IN_PROCESS, *lora, "loss_fn.zero_outside_topk=true")
    log = metrics(tmp_path)
    assert log[6]["validation/topk_mass"] > log[0]["validation/topk_mass"] + 0.05
    step_folder = "results/distillation/step_6"
    call_main(main, "export", step_folder, "exported", cwd=tmp_path)
    pair = "policy.model_name=exported", f"teacher.model_name={step_folder}"
    distillation(
        config, IN_PROCESS, *pair, "checkpointing.enabled=false", "distillation.max_num_steps=1"
    )
    assert metrics(tmp_path, 2)[0]["validation/loss"] == pytest.approx(0, abs=1e-5)


def test_another_tokenizer_is_refused_and_the_other_commands_read_the_run(config, tmp_path):
    other = tiny.save_model(tmp_path / "other")
    tiny.tokenizer(mask_token="<mask>").save_pretrained(other)
    refused = distillation(config, IN_PROCESS, f"teacher.model_name={other}", status=2)
    assert "has another tokenizer than the policy" in refused.stderr
    assert (
        "teacher.model_name=./none"
        in distillation(config, IN_PROCESS, "teacher.model_name=./none", status=2).stderr
    )
    words = "--config", config, IN_PROCESS
    assert "u:say 0" in cli("preview", "--rows", 1, *words, cwd=tmp_path).stdout
    assert "the teacher" in cli("plan", *words, cwd=tmp_path).stdout
    distillation(config, IN_PROCESS, "distillation.max_num_steps=1")
    assert ".html" in call_main(main, "report", "logs/exp_001", cwd=tmp_path).stdout
    assert "Cause: rounding" in cli("doctor", *words, cwd=tmp_path).stdout


def test_a_teacher_that_has_no_row_for_a_token_is_refused(config, tmp_path):
    """It would teach the student never to write that token, which may be the one to end a reply."""
    tokenizer = tiny.tokenizer(mask_token="<end>")
    tokenizer.save_pretrained(tiny.save_model(tmp_path / "chat"))
    tiny.save_model(tmp_path / "base", vocab_size=len(tokenizer) - 1)
    models = "policy.model_name=chat", "teacher={model_name: base, tokenizer: {name: chat}}"
    refused = distillation(config, IN_PROCESS, *models, status=2)
    assert 'lacks 1 of the policy\'s tokens, such as "<end>"' in refused.stderr


def test_a_reward_is_logged_for_the_sources_that_have_one(config, tmp_path):
    (tmp_path / "one.py").write_text("def one(prompt, response, answer):\n    return 1.0\n")
    scored = tiny.write_rows(tmp_path / "scored.jsonl", [{"input": "a", "output": "b"}] * 8)
    sources = f"[{{data_path: val.jsonl}}, {{data_path: {scored}, env_name: python}}]"
    reward = "env.python={reward: 'one.py:one', num_workers: 1}"
    data = f"data={{train: {sources}, validation: {sources}, shuffle: false}}"
    distillation(config, IN_PROCESS, data, reward, "distillation={max_num_steps: 1, val_period: 1}")
    step = metrics(tmp_path)[1]
    assert (step["train/reward"], step["validation/accuracy"]) == (1, 1)
    assert step["train/env/no_reward/samples"] == 8


@pytest.mark.slow
def test_a_conversation_is_distilled_on_the_students_own_turns(config, tmp_path, judged):
    overrides = [
        it.replace("grpo.", "distillation.") for it in write_two_turn_environment(tmp_path)
    ]
    distillation(
        config, IN_PROCESS, *overrides, "distillation={max_num_steps: 1, val_at_start: false}"
    )
    step = metrics(tmp_path)[1]
    assert step["train/env/twice/avg_turns_per_sample"] == 2
    assert judged[0].num_targets == round(16 * step["train/mean_gen_tokens_per_sample"])
    assert step["train/token_mult_prob_error"] < 1.001


@pytest.mark.slow
def test_two_layouts_on_ray_with_vllm_give_the_loss_of_one_worker(config, tmp_path):
    """Validation is greedy, so both runs judge the same replies."""
    greedy = "policy.generation.val_temperature=0", "distillation.val_num_generations_per_prompt=1"
    distillation(config, IN_PROCESS, *greedy, "checkpointing.enabled=false")
    layouts = (
        "policy={dtensor_cfg: {tensor_parallel_size: 2}, generation: {backend: vllm}}",
        "teacher={dtensor_cfg: {pipeline_parallel_size: 2}, logprob_batch_size: 1}",
    )
    script = sys.executable, ROOT / "examples/run_distillation.py", "--config", config
    run(*script, TWO_WORKERS, *greedy, *layouts, cwd=tmp_path)
    alone, split = metrics(tmp_path, 1), metrics(tmp_path, 2)
    assert split[0]["validation/loss"] == pytest.approx(alone[0]["validation/loss"], rel=1e-4)
    assert split[6]["train/loss"] < split[1]["train/loss"]
    assert split[6]["train/token_mult_prob_error"] < 1.001


def test_grpo_follows_the_teacher_on_the_sampled_token_with_no_reward(
    tmp_path, model_folder, teacher, judged
):
    grpo(
        tiny.write_config(tmp_path, model_folder),
        IN_PROCESS,
        f"teacher.model_name={teacher}",
        "grpo={adv_estimator: {name: opd}, num_prompts_per_step: 8, num_generations_per_prompt: 1}",
        "grpo={max_num_steps: 3, val_at_end: true}",
        "policy.train_global_batch_size=8",
        "loss_fn.reference_policy_kl_penalty=0",
        "data={default: {env_name: no_reward}, train: {split_validation_size: 0.25}}",
        "env.python.reward=null",
    )
    log, student, frozen = metrics(tmp_path), tiny.hf_model(model_folder), tiny.hf_model(teacher)
    optimizer = torch.optim.AdamW(student.parameters(), lr=3e-3)
    for step, batch in enumerate(judged, 1):
        logprobs = hf_logprobs(student, batch)
        gaps = (hf_logprobs(frozen, batch) - logprobs).detach()
        if step <= 3:
            loss = -(gaps * (logprobs - logprobs.detach()).exp()).mean()
            assert_step_follows(log[step], loss, student, optimizer)
            assert log[step][f"train/{GAP}"] == pytest.approx(gaps.mean().item(), rel=1e-3)
            spread = log[step]["train/on_policy_distillation/adv_std"]
            assert spread == pytest.approx(gaps.std(correction=0).item(), rel=1e-3)
    assert len(judged) == 4
    assert_documented_metrics_are_logged(WITH_OPD, log[3])
    assert log[3][f"validation/{GAP}"] == pytest.approx(gaps.mean().item(), rel=1e-3)


def test_a_weighted_reward_is_learned_beside_the_teacher(tmp_path, model_folder, teacher):
    grpo(
        tiny.write_config(tmp_path, model_folder),
        IN_PROCESS,
        f"teacher.model_name={teacher}",
        "grpo={adv_estimator: {name: opd, reward_weight: 4}, max_num_steps: 8}",
        "grpo.train_while_generating=true",
    )
    log = metrics(tmp_path)
    assert log[8]["train/reward"] > log[1]["train/reward"] + 0.2
    assert log[8][f"train/{GAP}"] < 0


@pytest.mark.slow
def test_the_gap_to_the_teacher_closes_with_asynchronous_rollouts(tmp_path, model_folder, teacher):
    settings = (
        f"teacher.model_name={teacher}",
        "grpo={adv_estimator: {name: opd}, max_num_steps: 12}",
    )
    grpo(
        tiny.write_config(tmp_path, model_folder),
        *overlapping(1),
        *settings,
        "loss_fn.reference_policy_kl_penalty=0",
    )
    gaps = [line[f"train/{GAP}"] for line in metrics(tmp_path).values()]
    assert sum(gaps[-3:]) > sum(gaps[:3])
