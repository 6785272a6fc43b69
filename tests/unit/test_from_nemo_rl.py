"""A recipe that was written for NeMo RL loads from configs/recipes/llm/ and keeps its meaning."""

import shutil
import sys

import pytest
import yaml

from nemo_rl.cli import main
from nemo_rl.config.load import load_config, to_yaml
from nemo_rl.files import BUNDLED

GRPO, SFT = "grpo_math_1B.yaml", "sft.yaml"
NOTICE = "Ignoring keys that only NeMo RL needs: "
AUTOMODEL = "policy.dtensor_cfg.automodel_kwargs"
FUSED_ADAM = "transformer_engine.pytorch.optimizers.fused_adam.FusedAdam"

# The keys that the two systems share, with the values of the base files.
SHARED_GRPO = """
grpo: {num_prompts_per_step: 32, num_generations_per_prompt: 16, max_rollout_turns: 1,
  max_num_epochs: 1, max_num_steps: 1000000, seed: 42, normalize_rewards: true,
  use_leave_one_out_baseline: true, advantage_clip_low: null, advantage_clip_high: null,
  val_period: 10, val_at_start: false, val_at_end: false, max_val_samples: 256, val_batch_size: 256,
  use_dynamic_sampling: false, dynamic_sampling_max_gen_batches: 10, batch_multiplier: 1,
  overlong_filtering: false, seq_logprob_error_threshold: null,
  reward_shaping: {enabled: false, overlong_buffer_length: 128, overlong_buffer_penalty: 1,
    max_response_length: null, stop_properly_penalty_coef: null},
  reward_scaling: {enabled: false, source_min: 0, source_max: 1, target_min: 0, target_max: 1},
  async_grpo: {enabled: false, max_trajectory_age_steps: 1, in_flight_weight_updates: false}}
loss_fn: {reference_policy_kl_penalty: 0.01, reference_policy_kl_type: k3, kl_input_clamp_value: 20,
  kl_output_clamp_value: 10, use_on_policy_kl_approximation: false, ratio_clip_min: 0.2,
  ratio_clip_max: 0.2, ratio_clip_c: null, token_level_loss: true,
  sequence_level_importance_ratios: false, force_on_policy_ratio: false, use_cispo: false,
  use_importance_sampling_correction: false, truncated_importance_sampling_type: null,
  truncated_importance_sampling_ratio: null, truncated_importance_sampling_ratio_min: null}
checkpointing: {enabled: true, checkpoint_dir: results/grpo, metric_name: "val:accuracy",
  higher_is_better: true, keep_top_k: 3, save_period: 10, checkpoint_must_save_by: null,
  save_consolidated: false, save_optimizer: true}
policy:
  model_name: Qwen/Qwen2.5-1.5B
  tokenizer: {name: "${policy.model_name}", chat_template: null, chat_template_kwargs: null}
  hf_config_overrides: {}
  train_global_batch_size: 512
  train_micro_batch_size: 4
  logprob_batch_size: 4
  max_total_sequence_length: 512
  precision: bfloat16
  logprob_chunk_size: null
  max_grad_norm: 1.0
  dtensor_cfg: {tensor_parallel_size: 1, sequence_parallel: false, context_parallel_size: 1,
    expert_parallel_size: 1, dp_replicate_size: 1, activation_checkpointing: false,
    cpu_offload: false, env_vars: {},
    lora_cfg: {enabled: false, dim: 8, alpha: 32, dropout: 0, target_modules: [],
      exclude_modules: [], match_all_linear: true}}
  sequence_packing: {enabled: true, train_mb_tokens: auto, logprob_mb_tokens: auto}
  dynamic_batching: {enabled: false, train_mb_tokens: auto, logprob_mb_tokens: auto}
  optimizer:
    name: torch.optim.AdamW
    kwargs: {lr: 5e-6, weight_decay: 0.01, betas: [0.9, 0.999], eps: 1e-8}
  generation: {backend: vllm, max_new_tokens: 512, temperature: 1, top_p: 1, top_k: null,
    val_temperature: null, val_top_p: null, val_top_k: null, stop_token_ids: null,
    stop_strings: null, vllm_kwargs: {},
    colocated: {enabled: true, resources: {gpus_per_node: null, num_nodes: null}},
    vllm_cfg: {tensor_parallel_size: 1, pipeline_parallel_size: 1, expert_parallel_size: 1,
      gpu_memory_utilization: 0.6, max_model_len: 512, enforce_eager: false, async_engine: false,
      precision: null, kv_cache_dtype: auto, env_vars: {}}}
data: {max_input_seq_length: 512, shuffle: true, validation: null,
  train: {dataset_name: OpenMathInstruct-2, split_validation_size: 0.05},
  default: {env_name: math, prompt_file: examples/prompts/cot.txt}}
env: {math: {num_workers: 8, math_verify_impl: hf_math_verify}}
logger: {log_dir: logs, wandb_enabled: false, tensorboard_enabled: false, monitor_gpus: true,
  num_val_samples_to_print: 0, tensorboard: {log_dir: null}}
cluster: {gpus_per_node: 1, num_nodes: 1}
"""
SHARED_SFT = """
sft: {max_num_epochs: 1, max_num_steps: 60, val_period: 10, val_batches: 8,
  val_global_batch_size: 32, val_micro_batch_size: 1, val_at_start: true, val_at_end: false,
  seed: 42, only_unmask_final: false}
policy: {model_name: meta-llama/Llama-3.2-1B, train_global_batch_size: 32, scheduler: null,
  train_micro_batch_size: 1, max_total_sequence_length: 1024,
  optimizer: {kwargs: {weight_decay: 0.1, betas: [0.9, 0.98], eps: 1e-5}}}
data: {add_bos: null, add_eos: true, add_generation_prompt: false,
  train: {dataset_name: squad, split: train}, validation: {dataset_name: squad, split: validation}}
checkpointing: {checkpoint_dir: results/sft, metric_name: "val:val_loss", higher_is_better: false}
"""
FOREIGN = """
checkpointing: {model_save_format: safetensors}
cluster: {segment_size: 4}
data: {num_workers: 1, default: {processor: sft_processor}, train: {processor: null}}
logger: {gpu_monitoring: {flush_interval: 10}, mlflow_enabled: false, mlflow: {run_name: a},
  swanlab_enabled: false, swanlab: {project: a}}
policy:
  generation_batch_size: 32
  make_sequence_length_divisible_by: ${policy.megatron_cfg.not_set_here}
  offload_optimizer_for_logprob: true
  megatron_cfg: {enabled: false, optimizer: {lr: "${policy.not_ours}"}}
  dynamic_batching: {sequence_length_round: 64}
  sequence_packing: {sequence_length_round: 64}
  dtensor_cfg: {enabled: true, _v2: true, automodel_kwargs: {backend: {attn: te}},
    clear_cache_every_n_steps: 1, moe_parallelizer: {a: 1}, lora_cfg: {use_triton: true}}
"""


@pytest.fixture
def recipe(tmp_path):
    folder = tmp_path / "configs/recipes/llm"
    folder.mkdir(parents=True)

    def write(text="", base=GRPO):
        shutil.copy(BUNDLED / "configs" / base, tmp_path / "configs")
        (folder / "theirs.yaml").write_text(f"defaults: ../../{base}\n{text}")
        return folder / "theirs.yaml"

    return write


@pytest.fixture
def config(recipe, capsys):
    """Return a function that runs `nemo-rl config` and returns what it printed."""

    def run(text="", *overrides, base=GRPO, status=0):
        assert main(["config", "--config", str(recipe(text, base)), *overrides]) == status
        return capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("base", "text"), [(GRPO, SHARED_GRPO), (SFT, SHARED_SFT)], ids=[GRPO, SFT]
)
def test_every_shared_key_is_known_and_the_base_file_has_its_value(config, base, text):
    # Our base files leave the direction to the metric.
    direction = f"checkpointing.higher_is_better={base == GRPO}"
    assert config(text, base=base) == (config("", direction, base=base).out, "")


@pytest.mark.parametrize("base", [GRPO, SFT])
def test_each_foreign_key_is_dropped_unresolved_and_named_in_one_line(config, base):
    out, err = config(FOREIGN, base=base)
    assert out == config(base=base).out
    (notice,) = err.splitlines()
    assert len(notice.removeprefix(NOTICE).split(", ")) == 22


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        ("{dispatcher: hybridep}", "{}", ("fused", 20)),
        ("{}", "{dispatcher: deepep, dispatcher_num_sms: 32}", ("fused", 32)),
        ("{dispatcher_num_sms: 8}", "{enable_deepep: true, dispatcher_num_sms: 32}", ("fused", 8)),
        ("{dispatcher: all_to_all}", "{dispatcher: hybridep}", ("all_to_all", 20)),
        ("{}", "{dispatcher: torch, enable_deepep: false}", ("all_to_all", 20)),
    ],
)
def test_deepep_and_hybridep_get_the_fused_dispatcher(recipe, caplog, ours, theirs, expected):
    text = f"policy: {{backend: {ours}, dtensor_cfg: {{automodel_kwargs: {{backend: {theirs}}}}}}}"
    layout = load_config(recipe(text)).policy.layout
    assert (layout.dispatcher, layout.dispatcher_num_sms) == expected
    assert ("dispatcher=fused in place of" in caplog.text) == (layout.dispatcher == "fused")


def test_a_foreign_key_is_dropped_from_each_source_of_a_list(config):
    first = "{dataset_name: AIME2024, processor: math_hf_data_processor}"
    text = f"data: {{validation: [{first}, {{dataset_name: GSM8K}}]}}"
    assert config(text).err == f"{NOTICE}data.validation.processor\n"


def test_a_foreign_key_is_dropped_from_a_map_that_a_reference_copies(config):
    train = "{use_preserving_dataset: true, split_validation_size: 0}"
    text = f"data: {{train: {train}, validation: '${{data.train}}'}}"
    assert config(text).err == f"{NOTICE}data.train.use_preserving_dataset\n"


def test_interpolations_see_dropped_keys_after_overrides(recipe):
    text = r"""
grpo:
  val_batch_size: ${policy.generation_batch_size}
policy:
  generation_batch_size: 32
  make_sequence_length_divisible_by: ${mul:${.dtensor_cfg.context_parallel_size},${.megatron_cfg.n}}
  megatron_cfg: {enabled: false, n: "${.m}", m: 3, adam: {lr: 1e-4, betas: [0.5, "${..b}"], b: 0.75}}
  logprob_chunk_size: ${mul:${policy.make_sequence_length_divisible_by}, 100}
  dtensor_cfg: {enabled: true, activation_checkpointing: "${.enabled}"}
  optimizer: {kwargs: {lr: "${policy.megatron_cfg.adam.lr}", betas: "${policy.megatron_cfg.adam.betas}"}}
logger:
  wandb: {name: 'b${policy.generation_batch_size}-\${policy.generation_batch_size}'}
"""  # noqa: E501
    config = load_config(recipe(text), ["policy.generation_batch_size=64"])
    assert (config.grpo.val_batch_size, config.policy.logprob_chunk_size) == (64, 300)
    assert config.policy.layout.activation_checkpointing
    kwargs = config.policy.optimizer.kwargs
    assert (kwargs["lr"], kwargs["betas"]) == (1e-4, [0.5, 0.75])
    assert config.logger.wandb["name"] == "b64-${policy.generation_batch_size}"


@pytest.mark.parametrize(
    ("policy", "cause"),
    [
        ("{}", "grpo.seed refers to policy.generation_batch_size, which has a default only in"),
        ("{generation_batch_size: '${.megatron_cfg.n}'}", "to policy.megatron_cfg.n, which has a"),
        (
            "{generation_batch_size: '${.generation_batch_size}'}",
            "Recursive interpolation",
        ),
        (
            "{generation_batch_size: ['${policy.generation_batch_size}']}",
            "to parent node",
        ),
    ],
)
def test_a_dropped_key_that_has_no_value_is_named(config, policy, cause):
    assert (
        cause
        in config(f"policy: {policy}", "grpo.seed=${policy.generation_batch_size}", status=2).err
    )


@pytest.mark.parametrize(
    "setting",
    [
        "grpo.async_grpo.max_trajectory_age_steps=4",
        "grpo.dynamic_sampling_max_gen_batches=4",
        "grpo.reward_scaling.target_min=-1",
        "grpo.reward_shaping.max_response_length=${policy.max_total_sequence_length}",
        "grpo.batch_multiplier=2",
        "policy.dtensor_cfg.lora_cfg.dim=64",
        "grpo.max_rollout_turns=2",
        "policy.dtensor_cfg.sequence_parallel=true",
        "policy.dtensor_cfg.async_tensor_parallel=true",
    ],
)
def test_a_setting_of_a_feature_that_is_off_gets_the_notice(config, setting):
    key = setting.partition("=")[0]
    assert config("", setting).err == f"These keys have no effect, given the others: {key}\n"


@pytest.mark.parametrize(
    ("switch", "key", "value"),
    [
        ("dynamic_batching.enabled=true", "policy.sequence_packing.train_mb_tokens", 512),
        ("sequence_packing.enabled=false", "policy.sequence_packing.logprob_mb_tokens", 512),
        ("fp8_cfg.enabled=true", "policy.fp8_cfg.param_all_gather", True),
    ],
)
def test_a_setting_that_another_overrules_gets_the_notice(config, switch, key, value):
    notice = config("", f"policy.{switch}", f"{key}={value}").err
    assert notice == f"These keys have no effect, given the others: {key}\n"


def test_the_choice_of_vllms_asynchronous_engine_gets_the_notice(config):
    key = "policy.generation.vllm_cfg.async_engine"
    assert config("", f"{key}=true").err == f"{NOTICE}{key}\n"


@pytest.mark.parametrize("base", [GRPO, SFT])
def test_token_budgets_may_be_worked_out_from_the_base_files_batch_sizes(recipe, base):
    budget = "policy.sequence_packing.logprob_mb_tokens=${mul:${policy.logprob_batch_size},1024}"
    config = load_config(recipe(base=base), [budget])
    assert config.policy.token_budgets.logprob_mb_tokens == {GRPO: 4096, SFT: 1024}[base]


def test_settings_that_sft_does_not_use_get_a_notice(config):
    keys = ["sft.val_micro_batch_size", "logger.num_val_samples_to_print"]
    err = config("policy: {logprob_batch_size: 2}", *(f"{key}=4" for key in keys), base=SFT).err
    assert err.endswith(f"no effect, given the others: {', '.join(keys)}\n")


@pytest.mark.parametrize(
    ("setting", "feature"),
    [
        ("logger.mlflow.enabled=true", "MLflow"),
        ("logger.mlflow_enabled=true", "MLflow"),
        ("logger.swanlab_enabled=true", "SwanLab"),
        ("policy.generation.vllm_cfg.pipeline_parallel_size=2", "pipeline parallelism"),
        ("policy.generation.backend=megatron", "generation with megatron"),
        ("policy.draft.enabled=true", "training a draft model"),
        ("grpo.invalid_tool_call_advantage=0.0", "for invalid tool calls"),
        ("reward_penalties.penalize_empty_final_answer=true", "a penalty on empty answers"),
        ("on_policy_distillation.enabled=true", "a teacher for each agent"),
        ("policy.reward_model_cfg.enabled=true", "a score head on the policy model"),
        ("data.default.processor=my_processor", "making prompts with that processor"),
        ("data.train.processor=helpsteer3_data_processor", "making prompts with that processor"),
        ("data.train.chat_key=turns", "a chat_key other than messages"),
        ("data.train.max_samples=100", "reading only a source's first rows"),
        ("env.math.verifier_type=english_multichoice", "that verifier"),
        (f"{AUTOMODEL}.num_nextn_predict_layers=1", "Automodel's MTP loss"),
        (f"{AUTOMODEL}.freeze_config.freeze_embeddings=true", "a frozen embedding"),
        (f"{AUTOMODEL}.backend.te_fp8=block", "Automodel's FP8"),
    ],
)
def test_a_feature_that_we_lack_is_refused_by_name(config, setting, feature):
    err = config("", setting, status=2).err
    assert setting in err and f"{feature} is not supported" in err


@pytest.mark.parametrize("name", ["num_hidden_layers", "freeze_config.freeze_lm_head"])
def test_an_unlisted_argument_of_automodels_loader_is_refused(config, name):
    err = config("", f"{AUTOMODEL}.{name}=1", status=2).err
    assert f"{AUTOMODEL}.{name} is not supported, and may change the model" in err


def test_the_notice_names_a_dropped_map_and_not_its_keys(config):
    settings = "{force_hf: true, num_nextn_predict_layers: 0, backend: {attn: te}}"
    assert config("", f"{AUTOMODEL}={settings}").err == f"{NOTICE}{AUTOMODEL}\n"


def test_an_environment_of_nemo_rls_is_dropped_only_if_nothing_uses_it(config):
    text = "env: {geometry3k: {num_workers: 8, reward_functions: [{name: format}]}}"
    assert config(text) == (config().out, f"{NOTICE}env.geometry3k\n")
    for source in ("default.env_name=geometry3k", "train=[{data_path: a, env_name: geometry3k}]"):
        err = config(text, f"data.{source}", status=2).err
        assert "NeMo RL's geometry3k environment is not supported" in err
    err = config("env: {sliding_puzzle_game: {cfg: {max_moves: 15}}}", status=2).err
    assert "NeMo RL's sliding_puzzle_game environment is not supported" in err


def test_an_environment_of_your_own_may_have_the_name_of_one_of_nemo_rls(recipe):
    text = "env: {code: {rewards: [{path: math}]}}\ndata: {default: {env_name: code}}"
    assert list(load_config(recipe(text)).env.own) == ["code"]


def test_excluded_modules_alone_mean_all_the_other_linear_layers(recipe):
    settings = "{enabled: true, match_all_linear: false, exclude_modules: ['*out_proj*']}"
    policy = load_config(recipe(), [f"policy.dtensor_cfg.lora_cfg={settings}"]).policy
    lora = policy.dtensor_cfg.lora_cfg
    assert lora.match_all_linear and lora.exclude_modules == ["*out_proj*"]


def test_null_is_an_empty_map_where_nemo_rl_reads_it_so(config):
    keys = ["policy.hf_config_overrides", "policy.generation.vllm_kwargs", "logger.tensorboard"]
    assert config("", *(f"{key}=null" for key in keys)) == config()


def test_a_whole_recipe_keeps_its_meaning_and_fused_adam_is_not_imported(recipe, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformer_engine", None)  # Importing it now fails.
    text = f"""
policy:
  max_total_sequence_length: 4096
  train_micro_batch_size: 2
  make_sequence_length_divisible_by: ${{policy.dtensor_cfg.tensor_parallel_size}}
  dtensor_cfg: {{_v2: true, expert_parallel_size: 8, env_vars: {{_override_: true, OMP_NUM_THREADS: 1}}}}
  sequence_packing: {{enabled: false}}
  dynamic_batching:
    enabled: true
    train_mb_tokens: ${{mul:${{policy.max_total_sequence_length}}, ${{policy.train_micro_batch_size}}}}
  optimizer: {{name: {FUSED_ADAM}, kwargs: {{_override_: true, lr: 1e-6, master_weights: true}}}}
  scheduler: {{name: torch.optim.lr_scheduler.ConstantLR, kwargs: {{factor: 1.0}}}}
  generation: {{vllm_cfg: {{precision: "${{policy.precision}}"}}}}
checkpointing: {{checkpoint_must_save_by: "00:03:45:00"}}
cluster: {{gpus_per_node: 8, num_nodes: 2}}
"""  # noqa: E501
    policy = yaml.safe_load(to_yaml(load_config(recipe(text))))["policy"]
    kwargs = {"lr": 1e-6, "master_weights": True}
    optimizer = {"name": FUSED_ADAM, "kwargs": kwargs, "decay_norms_and_biases": True}
    assert policy["optimizer"] == optimizer
    assert policy["dynamic_batching"]["train_mb_tokens"] == 8192
    assert policy["dtensor_cfg"]["env_vars"] == {"OMP_NUM_THREADS": "1"}
    assert policy["generation"]["vllm_cfg"]["precision"] == "bfloat16"
    assert len(policy["scheduler"]) == 1
