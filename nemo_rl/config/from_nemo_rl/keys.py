"""These tables list the keys that only NeMo RL has, by job. Megatron's are in `megatron_keys`.

A key may be `dropped` only if no value of it changes what is computed, apart from rounding.
"""

from nemo_rl.config.from_nemo_rl.kinds import Lacking, Rule, Switched, Translated, dropped, under
from nemo_rl.config.from_nemo_rl.megatron_keys import MEGATRON, OWN_MTP

MODELS = ("policy", "teacher", "value")
"""In NeMo RL, each of these sections has the keys of `policy`."""

_UNSET = (None,)  # A number is not off, even if it is 0.

# These are in each algorithm's own section.
_VALIDATION: dict[str, Rule] = {
    "val_start_at": Lacking("delaying validation", off=(-1, 0, None)),
    "stop_at_validation_metric": Lacking("stopping at a validation score", _UNSET),
    "stop_at_validation_threshold": Lacking("stopping at a validation score", _UNSET),
}
_ADVANTAGES: dict[str, Rule] = {
    **dropped("calculate_advantages_on_gpu"),
    "invalid_tool_call_advantage": Lacking("a fixed advantage for invalid tool calls", _UNSET),
    "malformed_thinking_advantage": Lacking("a fixed advantage for malformed thinking", _UNSET),
    "skip_reference_policy_logprobs_calculation": Translated(),
}
_ASYNCHRONY: dict[str, Rule] = {
    # An in-flight update always recomputes the caches, and a failure restarts the run.
    **dropped("recompute_kv_cache_after_weight_updates", "max_generation_failures"),
    "warmup_generation_lead_steps": Lacking(
        "another age limit during the critic's warm-up", _UNSET, only_if=("enabled", True)
    ),
    "drop_incomplete_targets_on_restore": Lacking(
        "skipping unfinished rollouts on a resume", only_if=("enabled", True)
    ),
}

_OWN_LOSS = "write it as a loss of your own, in loss_fn.path"
_LOSS: dict[str, Rule] = {
    "disable_ppo_ratio": Lacking("a loss without the probability ratio", instead=_OWN_LOSS),
    "positive_example_nll_weight": Lacking("an NLL term on correct samples", instead=_OWN_LOSS),
}
_OWN_REWARD = "write it as a reward of your own, in env.NAME.rewards"
_REWARD_PENALTIES: dict[str, Rule] = {
    **dropped("token_ids"),  # Only the penalties read these.
    "penalize_duplicated_reasoning": Lacking(
        "a penalty on repeated reasoning", instead=_OWN_REWARD
    ),
    "penalize_empty_final_answer": Lacking("a penalty on empty answers", instead=_OWN_REWARD),
    "penalize_unwanted_tokens": Lacking("a penalty on unwanted tokens", instead=_OWN_REWARD),
    "penalize_malformed_think_tag": Lacking("a penalty on bad think tags", instead=_OWN_REWARD),
}

# These are in each of `MODELS`.
_BATCHING = dropped(
    "generation_batch_size",
    "make_sequence_length_divisible_by",
    "dynamic_batching.sequence_length_round",
    "sequence_packing.algorithm",
    "sequence_packing.fuse_loss",
    "sequence_packing.microbatch_order",
    "sequence_packing.sequence_length_round",
)
_TRAINER: dict[str, Rule] = {
    **dropped(
        "activation_checkpointing_enabled",
        "offload_optimizer_for_logprob",
        "refit_buffer_size_gb",
        "tokenizer.use_fastokens",
    ),
    "draft": Switched(Lacking("training a draft model")),
    "quant_cfg": Lacking("quantization-aware training", _UNSET),
    "reward_model_cfg": Translated(),
    "megatron_cfg": Switched(),
}
# Automodel's loader takes any field of a model's config here too, so an unlisted key is refused.
_AUTOMODEL: dict[str, Rule] = {
    **dropped(
        "attn_implementation",
        "backend",
        "force_hf",
        "sdpa_method",
        "trust_remote_code",
        "use_liger_kernel",
        "use_sdpa_patching",
    ),
    "num_nextn_predict_layers": Lacking("Automodel's MTP loss", instead=OWN_MTP),
    "backend.dispatcher": Translated(),
    "backend.dispatcher_num_sms": Translated(),
    "backend.enable_deepep": Translated(),
    "backend.fake_balanced_gate": Lacking("routing by a fake, balanced gate"),
    "backend.te_fp8": Lacking("Automodel's FP8", _UNSET, "use policy.fp8_cfg"),
    "freeze_config": Translated(),
    **dropped("freeze_config.freeze_audio_tower"),  # No row has audio.
    "freeze_config.freeze_embeddings": Lacking("a frozen embedding"),
    "freeze_config.freeze_language_model": Lacking("a frozen language model"),
    "freeze_config.freeze_vision_tower": Translated(),
}
_DTENSOR: dict[str, Rule] = {
    **dropped(
        "_v2",
        "clear_cache_every_n_steps",
        "defer_fsdp_grad_sync",
        "lora_cfg.use_triton",
        "moe_parallelizer",
    ),
    "enabled": Translated(),
    "custom_parallel_plan": Lacking(
        "a parallel plan of your own", _UNSET, "set it to null, since each family has a plan"
    ),
    "lora_cfg.dropout_position": Translated(),
    "automodel_kwargs": Translated(),
    **under("automodel_kwargs", rules=_AUTOMODEL),
}
# A teacher is not trained, and both side models read the policy's samples.
_SIDE_MODEL = dropped(
    "generation",
    "max_total_sequence_length",
    "tokenizer.chat_template",
    "tokenizer.chat_template_kwargs",
)
_TEACHER = dropped(
    "max_grad_norm",
    "optimizer",
    "scheduler",
    "train_global_batch_size",
    "train_micro_batch_size",
    "megatron_cfg.optimizer",
    "megatron_cfg.scheduler",
)

# These are in `policy.generation`, which an eval.yaml has at its top level.
_GENERATION: dict[str, Rule] = {
    **dropped("port_range_high", "port_range_low"),
    # These set up other engines, which `backend` refuses.
    **dropped("mcore_generation_config", "sglang_cfg"),
    # These set up features that are refused.
    **dropped("real_quant_export_cpu_offload", "refit_cfg"),
    "quant_cfg": Lacking("quantization-aware training", _UNSET),
    "refit_transport": Lacking("another transport for weights", _UNSET),
}
_IN_FP8 = ("precision", "fp8")
_VLLM: dict[str, Rule] = {
    **dropped(
        "distributed_executor_backend",
        "enable_prefix_caching",
        "enable_vllm_metrics_logger",
        "http_refit_api_key_env_var",
        "http_refit_server_port",
        "reset_encoder_cache_after_weight_update",
        "skip_tokenizer_init",
        "use_deep_gemm",
        "use_tqdm",
        "vllm_metrics_logger_interval",
        "zmq_refit_server_port",
    ),
    "expose_http_server": Lacking("vLLM's HTTP server", instead="use env.NAME.agent"),
    # Only that server reads these.
    **dropped("http_server_serving_chat_kwargs", "reasoning_parser_plugin", "tool_parser_plugin"),
    "logprobs_mode": Lacking(
        "reporting other log-probabilities than those sampled from", ("processed_logprobs", None)
    ),
    "num_first_layers_in_bf16": Lacking("keeping some of vLLM's layers in bf16", only_if=_IN_FP8),
    "num_last_layers_in_bf16": Lacking("keeping some of vLLM's layers in bf16", only_if=_IN_FP8),
    "quantization_ignored_layer_kws": Lacking(
        "keeping some of vLLM's layers in bf16", ([], None), only_if=_IN_FP8
    ),
    "pow2_activation_scaling_factors": Lacking("rounding FP8's scales", only_if=_IN_FP8),
    "pow2_weight_scaling_factors": Lacking("rounding FP8's scales", only_if=_IN_FP8),
}

# Each of these applies the prompt files and the chat template to a row, as we do.
_OUR_PROCESSORS = (
    "math_data_processor",
    "math_hf_data_processor",
    "preference_preprocessor",
    "sft_processor",
    "vlm_hf_data_processor",
)
_SOURCE: dict[str, Rule] = {
    **dropped("use_preserving_dataset"),  # Rows of different shapes are always kept as they are.
    "processor": Lacking(
        "making prompts with that processor",
        (*_OUR_PROCESSORS, None),
        "rows are read by their columns, so write its prompts into your rows or into prompt_file, "
        "set it to null, and check the result with nemo-rl preview",
    ),
    "chat_key": Lacking("a chat_key other than messages", ("messages",), "use input_key"),
    "system_key": Lacking(
        "a system_key other than system", ("system", None), "rename the column to system"
    ),
    "tool_key": Lacking(
        "a tool_key other than tools", ("tools",), "rename or remove the column in your rows"
    ),
    "system_prompt": Lacking("a system prompt in the config", _UNSET, "use system_prompt_file"),
    "max_samples": Lacking("reading only a source's first rows", _UNSET),
}
_DATA: dict[str, Rule] = {
    **dropped("num_workers"),
    "processor": _SOURCE["processor"],  # An eval.yaml has its source's keys here.
    **under("default", "train", "validation", rules=_SOURCE),
    "use_multiple_dataloader": Lacking("a loader for each data set"),
}
_LOGGER: dict[str, Rule] = {
    **dropped("gpu_monitoring", "wandb.log_nemo_gym_full_result_tables"),
    "mlflow": Switched(Lacking("MLflow")),
    "mlflow_enabled": Lacking("MLflow"),
    "swanlab": Switched(Lacking("SwanLab")),
    "swanlab_enabled": Lacking("SwanLab"),
}
_TOP_LEVEL: dict[str, Rule] = {
    **dropped(
        "checkpointing.model_save_format",
        "cluster.master_port_range_high",
        "cluster.master_port_range_low",
        "cluster.segment_size",
        "generation.num_prompts_per_step",
        "tokenizer.use_fastokens",
    ),
    "data_plane": Switched(Lacking("the data plane")),
    "env.math.verifier_type": Lacking(
        "that verifier", ("math", None), "list multiple_choice in env.NAME.rewards"
    ),
    "env.should_use_nemo_gym": Lacking("NeMo Gym"),
    "on_policy_distillation": Switched(
        Lacking(
            "a teacher for each agent",
            instead="name one in teacher.model_name, and set grpo.adv_estimator.name=opd",
        )
    ),
}

RULES: dict[str, Rule] = {
    **under("grpo", "ppo", "distillation", rules=_VALIDATION),
    **under("grpo", "ppo", rules=_ADVANTAGES),
    **under("grpo.async_grpo", "ppo.async_ppo", rules=_ASYNCHRONY),
    **under("loss_fn", rules=_LOSS),
    **under("reward_penalties", rules=_REWARD_PENALTIES),
    **under(*MODELS, rules=_BATCHING | _TRAINER),
    **under(*(f"{model}.dtensor_cfg" for model in MODELS), rules=_DTENSOR),
    **under(*(f"{model}.megatron_cfg" for model in MODELS), rules=MEGATRON),
    **under("teacher", "value", rules=_SIDE_MODEL),
    **under("teacher", rules=_TEACHER),
    **under("policy.generation", "generation", rules=_GENERATION),
    **under("policy.generation.vllm_cfg", "generation.vllm_cfg", rules=_VLLM),
    **under("data", rules=_DATA),
    **under("logger", rules=_LOGGER),
    **_TOP_LEVEL,
}
"""This maps each dotted key, without its list indices, to what becomes of it."""

SECTIONS = ("data_plane", "on_policy_distillation", "reward_penalties")
"""Only NeMo RL has these top-level sections."""
