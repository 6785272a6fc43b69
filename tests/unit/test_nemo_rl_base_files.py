"""NeMo RL's base files load with all their keys, and no key that matters is lost on the way."""

import json
import re
import shutil

import jinja2
import pytest
import yaml

from fixtures.nemo_rl_bases import BASES, base_tree, base_values, write_base
from nemo_rl.config.eval_run import EvalRun
from nemo_rl.config.load import load_config, to_yaml
from nemo_rl.errors import UserError
from nemo_rl.files import BUNDLED

# Any value of these leaves the result as it is, apart from rounding. The list is written from what
# the keys mean, and does not read the loader's tables.
HARMLESS = r"""
    # Logs, ports, files and processes
    ^logger\.(mlflow\.|swanlab\.|gpu_monitoring|wandb\.log_nemo_gym) | port_range_ | segment_size
    | metrics_logger | use_tqdm | _refit_ | model_save_format | ^data\.num_workers | converter_type
    | \.checkpoint\. | force_reconvert | per_layer_logging | distributed_executor_backend
    | max_generation_failures | dtensor_cfg\.(_v2|enabled)$
    # How samples are batched
    | generation_batch_size | ^generation\.num_prompts_per_step | divisible_by | length_round
    | sequence_packing\.(algorithm|microbatch_order)
    # Kernels and rounding
    | _fusion$ | use_fused_ | fused_linear | cuda_graph | use_triton | use_deep_gemm | fastokens
    | _dtype$(?<!kv_cache_dtype) | optimizer\.bf16 | precision_aware | a2a_experimental
    # Memory and communication
    | offload_(optimizer_for_logprob|modules) | activation_offloading | offload_fraction | d2h_h2d
    | recompute_(granularity|modules) | empty_unused_memory | clear_cache | defer_fp32_logits
    | activation_checkpointing_enabled | distributed_data_parallel | use_distributed_optimizer
    | _pipeline_stage$ | use_gloo | shared_expert_overlap
    # Settings of features that are refused
    | ^data_plane\.(?!enabled) | draft\.(?!enabled) | refit_cfg | real_quant | mcore_generation
    | reward_penalties\.token_ids | mtp_(?!num_layers) | ^(teacher|value)\..*fp8_param
    # An evaluation has no trainer to share devices with
    | ^generation\.colocated
    # A teacher is not trained, and no side model samples or renders
    | ^teacher\.(megatron_cfg\.)?(optimizer|scheduler|train_|max_grad_norm|generation)
    | ^teacher\.megatron_cfg\.(freeze_moe_router|moe_router_)
    | ^(teacher|value)\.(max_total_sequence_length|tokenizer\.chat_template)
    # The migration page says what happens in place of these
    | recompute_kv_cache | reset_encoder_cache
"""
# Each of these has an effect only beside other settings, with which it is tried.
ASYNC_PPO = [
    "ppo.async_ppo.enabled=true",
    "loss_fn.use_importance_sampling_correction=true",
    "policy.generation.colocated={enabled: false, resources: {gpus_per_node: 4}}",
]
NEEDS = {
    r"dropout_position": [
        "{section}.enabled=true",
        "{section}.dropout=0.1",
        "{section}.dropout_position=pre",
    ],
    r"(peft|fp8_cfg)\.(?!enabled)": ["{section}.enabled=true"],
    r"layers_in_bf16": ["{section}.precision=fp8", "loss_fn.use_importance_sampling_correction=1"],
    r"async_ppo\.(warmup|drop)": ASYNC_PPO,
    r"skip_reference": ["{key}=false", "loss_fn.reference_policy_kl_penalty=0.1"],
    r"megatron_cfg.*(min_lr|lr_decay_iters)": ["{megatron}.scheduler.lr_decay_style=cosine"],
    r"sgd_momentum": ["{section}.optimizer=sgd"],
    r"megatron_cfg.optimizer.weight_decay": [
        "~{megatron}.scheduler.start_weight_decay",
        "~{megatron}.scheduler.end_weight_decay",
    ],
}
OTHER_VALUES = {
    "dropout_position": "post",
    "skip_reference_policy_logprobs_calculation": True,
    "moe_token_dispatcher_type": "flex",
    "env_vars": {"NCCL_DEBUG": "INFO"},
    "on_policy_distillation": {"enabled": True},
    "max_num_steps": 7,
    "val_start_at": 5,
    "tensorboard": {"log_dir": "other"},
}


def other_value(key, value):
    if (name := key.rpartition(".")[2]) in OTHER_VALUES:
        return OTHER_VALUES[name]
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return value + 1
    if isinstance(value, float):
        return value / 2 or 0.5
    if isinstance(value, dict):
        return {"other": 1}
    if isinstance(value, list):
        return value[:1] if len(value) > 1 else ["linear_qkv"]
    return 3 if value is None or "${" in value else "other"


def settings_for(key):
    """Return the overrides under which `key` should have an effect."""
    megatron = f"{key.partition('.')[0]}.megatron_cfg"
    settings = ["cluster.gpus_per_node=8"] if key != "cluster.gpus_per_node" else []
    if key.startswith(megatron) and key != f"{megatron}.enabled":
        settings.append(f"{megatron}.enabled=true")
    for pattern, needed in NEEDS.items():
        if re.search(pattern, key):
            names = {"{section}": key.rpartition(".")[0], "{megatron}": megatron, "{key}": key}
            settings += [re.sub(r"\{\w+\}", lambda m, to=names: to[m[0]], it) for it in needed]
    return tuple(settings)


def outcome(path, overrides):
    try:
        return load_config(path, overrides).model_dump()
    except UserError as error:
        return str(error)


@pytest.mark.slow
@pytest.mark.parametrize("base", BASES)
def test_another_value_of_each_key_takes_effect_or_is_refused_unless_it_is_harmless(tmp_path, base):
    path, before, wrong = write_base(tmp_path, base), {}, []
    seen = {key for earlier in BASES[: BASES.index(base)] for key in base_values(earlier)}
    for key, value in base_values(base).items():
        if key in seen:
            continue
        settings = settings_for(key)
        if settings not in before:
            before[settings] = outcome(path, settings)
        after = outcome(path, [*settings, f"{key}={json.dumps(other_value(key, value))}"])
        if re.search(HARMLESS, key, re.VERBOSE):
            is_right = isinstance(after, dict) or after == before[settings]
        else:
            is_right = after != before[settings]
        if not is_right:
            wrong.append((key, after if isinstance(after, str) else "has no effect"))
    assert not wrong


@pytest.mark.parametrize("base", BASES)
def test_a_base_file_loads_with_one_notice(tmp_path, caplog, base):
    config = load_config(write_base(tmp_path, base))
    assert isinstance(config, EvalRun) if base == "eval" else config.algorithm == base
    (notice,) = caplog.messages
    assert re.fullmatch(r"Ignoring \d+ keys that only NeMo RL needs \(\S+ says which\)", notice)


def test_the_notice_still_names_a_setting_whose_feature_was_left_off(tmp_path, caplog):
    load_config(write_base(tmp_path, "grpo"), ["policy.dtensor_cfg.lora_cfg.dim=64"])
    assert caplog.messages[0].endswith("given the others: policy.dtensor_cfg.lora_cfg.dim")


def test_a_null_chat_template_beside_a_base_file_adds_nothing_to_the_messages(tmp_path):
    base = write_base(tmp_path, "sft")
    (recipe := tmp_path / "recipe.yaml").write_text(
        "defaults: sft.yaml\npolicy: {tokenizer: {chat_template: null}}"
    )
    template = jinja2.Template(load_config(recipe).policy.tokenizer.chat_template)
    messages = [{"role": "user", "content": "2+2="}, {"role": "assistant", "content": "4"}]
    assert template.render(messages=messages, add_generation_prompt=True) == "2+2=4"

    # On the command line, and beside our own base file, null is the tokenizer's own template.
    override = "policy.tokenizer.chat_template=null"
    assert load_config(base, [override]).policy.tokenizer.chat_template is None
    shutil.copy(BUNDLED / "configs/sft.yaml", base)
    assert load_config(recipe).policy.tokenizer.chat_template is None


def test_a_switch_that_is_text_still_turns_a_refused_feature_on(tmp_path):
    settings = "ppo.async_ppo={enabled: 'true', drop_incomplete_targets_on_restore: true}"
    with pytest.raises(UserError, match="skipping unfinished rollouts on a resume is not"):
        load_config(write_base(tmp_path, "ppo"), [settings])


def test_a_recipe_beside_its_base_file_reads_dropped_keys_after_overrides(tmp_path):
    write_base(tmp_path, "grpo")
    (tmp_path / "recipes").mkdir()
    (recipe := tmp_path / "recipes/mine.yaml").write_text("""
defaults: ../grpo.yaml
grpo: {val_batch_size: "${max:${policy.megatron_cfg.scheduler.lr_warmup_iters}, 2}"}
policy:
  dtensor_cfg:
    lora_cfg: {enabled: "${policy.megatron_cfg.peft.enabled}"}
    automodel_kwargs: {freeze_config: {freeze_vision_tower: true}}
  draft: {enabled: "${policy.megatron_cfg.enabled}", model_name: "${not.set}"}
""")
    config = load_config(recipe, ["++policy.megatron_cfg.peft.enabled=true"])
    lora = config.policy.dtensor_cfg.lora_cfg
    assert (config.grpo.val_batch_size, lora.enabled, lora.lora_A_init) == (13, True, "xavier")
    assert config.logger.wandb == {"project": "grpo-dev", "name": "grpo-dev-logger"}
    with pytest.raises(UserError, match="training a draft model is not supported"):
        load_config(recipe, ["policy.megatron_cfg.enabled=true", "policy.draft.model_name=a"])


def test_a_teacher_may_be_merged_from_the_policys_anchor(tmp_path):
    tree = base_tree("distillation")
    del tree["teacher"]
    text = yaml.safe_dump(tree).replace("\npolicy:\n", "\npolicy: &POLICY\n")
    (path := tmp_path / "anchored.yaml").write_text(
        f"{text}teacher:\n  <<: *POLICY\n  model_name: other/teacher\n"
    )
    teacher = load_config(path).teacher
    assert (teacher.tokenizer.name, teacher.dtensor_cfg.context_parallel_size) == (
        "other/teacher",
        2,
    )


def test_a_reward_models_step_limit_of_minus_one_leaves_the_end_to_the_epochs(tmp_path):
    assert load_config(write_base(tmp_path, "rm")).rm.max_num_steps == 1_000_000


def test_automodels_trained_tower_is_trained_here(tmp_path):
    setting = "policy.dtensor_cfg.automodel_kwargs.freeze_config.freeze_vision_tower=false"
    assert not load_config(write_base(tmp_path, "rm"), [setting]).policy.freeze_vision_tower


@pytest.mark.parametrize(
    ("typo", "meant"),
    [
        ("policy.max_grad_nrom", "max_grad_norm"),
        ("policy.megatron_cfg.tensor_model_paralel_size", "tensor_model_parallel_size"),
        ("policy.megatron_cfg.scheduler.lr_warmup_iter", "lr_warmup_iters"),
        ("policy.megatron_cfg.checkpoint.asnyc_save", "async_save"),
        ("policy.megatron_cfg.peft.enabeld", "enabled"),
        ("policy.draft.enable", "enabled"),
        ("reward_penalties.penalise_unwanted_tokens", "penalize_unwanted_tokens"),
    ],
)
def test_a_typo_is_caught(tmp_path, typo, meant):
    with pytest.raises(UserError, match=f"unknown key {typo} in .*; did you mean {meant}"):
        load_config(write_base(tmp_path, "rm"), ["policy.megatron_cfg.enabled=true", f"{typo}=1"])


def test_a_printed_megatron_recipe_loads_to_the_same_run(tmp_path):
    config = load_config(write_base(tmp_path, "sft"), ["policy.megatron_cfg.enabled=true"])
    (printed := tmp_path / "printed.yaml").write_text(to_yaml(config))
    assert load_config(printed).policy == config.policy
