"""A mistake ends with status 2 and its cause, before Ray starts."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from fixtures import tiny
from nemo_rl.cli import main
from nemo_rl.run import launch


@pytest.fixture
def refusal(config_file, capsys, monkeypatch):
    monkeypatch.setattr(launch, "open_cluster", lambda *_: pytest.fail("the run began"))
    monkeypatch.chdir(config_file.parent)

    def run(*overrides):
        assert main(["grpo", "--config", str(config_file), *overrides]) == 2
        return capsys.readouterr().err

    return run


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("grpo.sed=1", "unknown key grpo.sed in the command line; did you mean seed?"),
        ("grpo.seed", "write key=value or ~key"),
        ("grpo.max_num_steps=true", "grpo.max_num_steps=true in the command line: expected a num"),
        ("policy.train_global_batch_size=5", "5 does not divide the 16 samples of a step"),
        ("grpo.num_generations_per_prompt=1", "use 2 or more"),
        ("grpo.num_prompts_per_step=16", "16 is more than the 12 training prompts"),
        ("policy.train_global_batch_size=8 loss_fn.force_on_policy_ratio=true", "one update"),
        ("policy.sequence_packing.train_mb_tokens=8", "train_mb_tokens=8 cannot hold a sample"),
        ("policy.max_total_sequence_length=4", "all 12 prompts"),
        ("policy.max_total_sequence_length=9999", "beyond the model's 512 positions"),
        ("policy.model_name=/no/such/model", "/no/such/model: there is no such folder"),
        ("policy.model_name=.", "config.json: No such file"),
        ("policy.tokenizer.name=.", "tokenizer"),
        ("policy.tokenizer.chat_template=chatml", "neither Jinja text nor a .jinja file"),
        ("policy.hf_config_overrides.hiden_size=8", "did you mean hidden_size?"),
        ("policy.hf_config_overrides.intermediate_size=8", "has shape [96, 64], but"),
        ("policy.hf_config_overrides.hidden_act=sillu", "sillu"),
        ("policy.tokenizer.chat_template='{{prompt}}'", "leaves out the user's message"),
        ("policy.tokenizer.chat_template='{{1/0}}'", "the chat template failed"),
        ("data.train.data_path=~nobody_at_all/a.csv", "there is no data file"),
        ("grpo.seed=${mul:2,${policy.logprob_batch_size}}", "null is not a number"),
        ("policy.optimizer.name=torch.optim.Adom", "cannot import torch.optim.Adom"),
        ("policy.optimizer.name=absent.Adam", "absent is not installed"),
        ("policy.optimizer.kwargs.betta=1", "betta"),
        ("policy.optimizer.kwargs.fused=true policy.optimizer.kwargs.foreach=true", "`fused` and"),
        (
            "policy.scheduler.name=torch.optim.lr_scheduler.ConstantLR "
            "policy.scheduler.kwargs.last_epoch=3",
            "ConstantLR refuses the kwargs",
        ),
        (
            "policy.scheduler=[{name:\ttorch.optim.lr_scheduler.ConstantLR},"
            "{name:\ttorch.optim.lr_scheduler.ReduceLROnPlateau},{milestones:\t[2]}]",
            "policy.scheduler fails",
        ),
        ("policy.scheduler=[{name:\ta},{name:\tb}]", "need a last entry with 1 milestones"),
        ("policy.generation.stop_token_ids=[53]", "has only 53 tokens"),
        ("policy.generation.vllm_kwargs.max_num_seqs=many", "must be a positive whole number"),
        ("policy.generation.temperature=0", "temperature=0"),
        ("policy.generation.colocated.enabled=false", "resources.gpus_per_node"),
        (
            "cluster.gpus_per_node=2 policy.generation.vllm_cfg.tensor_parallel_size=2 "
            "policy.generation.backend=vllm policy.generation.vllm_cfg.engines_per_gpu=2",
            "engines_per_gpu=2 needs colocated engines with tensor_parallel_size=1",
        ),
        ("policy.dtensor_cfg.dp_replicate_size=2", "does not divide the 1 policy workers"),
        ("policy.dtensor_cfg.context_parallel_size=0", "context_parallel_size=0"),
        (
            "cluster.gpus_per_node=3 policy.dtensor_cfg.tensor_parallel_size=3",
            "tensor_parallel_size=3 does not divide the 4 attention heads of llama",
        ),
        (
            "cluster.gpus_per_node=2 policy.dtensor_cfg.expert_parallel_size=2",
            "needs experts, and llama has none",
        ),
        (
            "policy.dtensor_cfg.tensor_parallel_size=2 policy.optimizer.name=torch.optim.Adafactor",
            "needs whole matrices",
        ),
        ("policy.router_aux_loss_coef=0.01", "is for SFT"),
        ("policy.router_bias_update_rate=0.01", "is for SFT"),
        ("cluster.device=cuda cluster.gpus_per_node=99", "needs 99 GPU(s), and"),
        ("cluster.num_nodes=2", "cluster.num_nodes=2, but Ray has 1"),
        ("grpo.val_period=5", "validation is on and there is no data"),
        ("data.train.data_path=gone.jsonl", "there is no data file gone.jsonl"),
        ("data.train.dataset_name=GSM8", "did you mean GSM8K?"),
        ("data.train.input_key=question", "line 1: there is no column question, only 'input'"),
        ("data.train.output_key=answer", "line 1: there is no column answer"),
        ("data.default.prompt_file=gone.txt", "gone.txt: No such file"),
        ("env.python.reward=null", "needs env.python.reward"),
        ("data.default.env_name=math", "no source uses it"),
        ("checkpointing.metric_name=val:acuracy", "did you mean val:accuracy?"),
        ("checkpointing.checkpoint_dir=train.jsonl", "cannot create the folder"),
        ("logger.wandb_enabled=true logger.wandb.projet=a", "did you mean project?"),
        ("grpo.async_grpo.enabled=true", "needs devices that only generate"),
        (
            "grpo.async_grpo.enabled=true cluster.gpus_per_node=2 "
            "policy.generation.colocated.enabled=false "
            "policy.generation.colocated.resources.gpus_per_node=1",
            "set loss_fn.use_importance_sampling_correction=true",
        ),
        ("grpo.use_dynamic_sampling=true grpo.batch_multiplier=4", "x grpo.batch_multiplier=4 is"),
        (
            "grpo.use_dynamic_sampling=true grpo.batch_multiplier=0.25 "
            "grpo.dynamic_sampling_max_gen_batches=3",
            "3 draws of 1 cannot fill",
        ),
        ("grpo.reward_shaping.enabled=true", "more than the 6 tokens that policy.generation"),
        ("grpo.reward_scaling.source_max=0", "source_min=0.0 must be below source_max=0.0"),
        ("loss_fn.ratio_clip_c=1", "greater than 1"),
        ("loss_fn.ratio_clip_c=3 loss_fn.use_cispo=true", "set ratio_clip_c=null"),
        ("loss_fn.sequence_level_importance_ratios=true", "needs token_level_loss=false"),
        ("loss_fn.truncated_importance_sampling_type=icepop", "needs truncated_importance_sampl"),
        ("loss_fn.truncated_importance_sampling_ratio=2", "needs use_importance_sampling_corr"),
        (
            "loss_fn.truncated_importance_sampling_ratio=0.5 "
            "loss_fn.use_importance_sampling_correction=true",
            "must have 1 between them",
        ),
        ("policy.router_replay.enabled=true", "router_replay.enabled is set, and"),
        (
            "policy.generation.vllm_cfg.expert_parallel_size=2",
            "expert_parallel_size=2 must be 1 or equal tensor_parallel_size=1",
        ),
        (
            "cluster.gpus_per_node=2 policy.generation.backend=vllm "
            "policy.generation.vllm_cfg.tensor_parallel_size=2 "
            "policy.generation.vllm_cfg.expert_parallel_size=2",
            "expert_parallel_size=2 does not divide the model's 0 experts",
        ),
        ("env.maths.num_workers=1", "unknown key env.maths; did you mean math?"),
        ("env.mine.class_path=a.py:A", "no source uses env.mine"),
        ("env.mine.class_path=a.py:A env.mine.kwarg.a=1", "unknown key env.mine.kwarg in"),
        ("env.python.reward=null data.default.env_name=mat", "no environment; did you mean math?"),
        ("policy.draft.enabled=true", "training a draft model is not supported"),
    ],
)
def test_a_bad_setting_is_named(refusal, overrides, cause):
    assert cause in refusal(*overrides.split(" "))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_vllm_with_no_gpu_names_the_other_engine(refusal):
    message = refusal("cluster.device=auto", "policy.generation.backend=vllm")
    assert "needs a GPU" in message and "backend=transformers" in message


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"input": "a", "output": ', "train.jsonl, line 13 is not valid JSON"),
        ('{"input": "a"}', "train.jsonl, line 13: there is no column output"),
        ('{"input": null, "output": "1"}', "train.jsonl, line 13: input is empty"),
        ('{"input": "a", "output": " "}', "train.jsonl, line 13: output is empty"),
        ('{"input": [{"role": "user"}], "output": 1}', "line 13: a prompt is text, or a list"),
        ('{"input": "\\ud83d", "output": 1}', "line 13: the text holds half a surrogate pair"),
        ("[1]", "train.jsonl, line 13: expected an object"),
    ],
)
def test_a_broken_last_row_is_named_with_its_file(refusal, tmp_path, line, cause):
    with (tmp_path / "train.jsonl").open("a") as rows:
        rows.write(line)
    assert cause in refusal()


@pytest.fixture
def model_copy(model_folder, tmp_path):
    return shutil.copytree(model_folder, tmp_path / "model")


def test_a_missing_tensor_is_an_error(refusal, model_copy):
    tensors = load_file(model_copy / "model.safetensors")
    del tensors["model.layers.1.mlp.up_proj.weight"]
    save_file(tensors, model_copy / "model.safetensors")
    assert "such as model.layers.1.mlp.up_proj.weight" in refusal("policy.model_name=model")


def test_layers_that_the_config_leaves_out_are_an_error(refusal):
    assert "model.layers.1." in refusal("policy.hf_config_overrides.num_hidden_layers=1")


def test_a_cut_off_weights_file_is_named(refusal, model_copy):
    weights = model_copy / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    assert f"cannot read the weights in {weights}" in refusal("policy.model_name=model")


def test_a_tied_config_over_untied_weights_is_an_error(refusal, tmp_path):
    tiny.save_model(tmp_path / "model", tie_word_embeddings=False)
    tie = "policy.hf_config_overrides.tie_word_embeddings=true"
    assert "but they differ" in refusal("policy.model_name=model", tie)


def test_an_unsupported_family_is_named(refusal, model_copy):
    (model_copy / "config.json").write_text(json.dumps({"model_type": "t5"}))
    assert "is a t5 model" in refusal("policy.model_name=model")


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "sets final_logit_softcapping=30.0"),
        ("vaultgemma", {"final_logit_softcapping": None}, "its attention takes softcap"),
        ("granite", {"logits_scaling": 8.0}, "it scales or caps its logits"),
        ("olmoe", {}, "belongs to experts or a convolution"),
        ("gpt2", {}, "not named model.layers and lm_head"),
    ],
)
def test_a_model_that_we_would_compute_wrongly_is_refused(
    refusal, tmp_path, family, changes, cause
):
    tiny.model_config(family, **changes).save_pretrained(tmp_path / "model")
    assert cause in refusal("policy.model_name=model")


def test_a_model_of_no_declared_family_is_refused_for_the_other_axes(refusal, tmp_path):
    tiny.model_config("phi3").save_pretrained(tmp_path / "model")
    split = ("cluster.gpus_per_node=2", "policy.dtensor_cfg.context_parallel_size=2")
    assert "phi3 trains under FSDP alone" in refusal("policy.model_name=model", *split)


def test_one_missing_expert_is_named(refusal, tmp_path):
    weights = tiny.save_model(tmp_path / "model", "nemotron_h") / "model.safetensors"
    tensors, name = load_file(weights), "backbone.layers.4.mixer.experts.5.up_proj.weight"
    del tensors[name]
    save_file(tensors, weights)
    assert f"lacks 1 of the model's tensors, such as {name}" in refusal("policy.model_name=model")
