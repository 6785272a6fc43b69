"""These tables list the keys of an enabled `megatron_cfg` that are not translated, by job.

Those that are translated are in `megatron_sections`.
"""

from nemo_rl.config.from_nemo_rl.kinds import Lacking, Rule, Switched, dropped, under

OWN_MTP = "set it to 0, and train the head apart from the trunk with policy.train_mtp_head=true"

_KERNELS = dropped(
    "apply_rope_fusion",
    "attention_backend",
    "bias_activation_fusion",
    "bias_dropout_fusion",
    "cuda_graph_impl",
    "cuda_graph_modules",
    "cuda_graph_warmup_steps",
    "fused_linear_logprobs_chunk_size",
    "gradient_accumulation_fusion",
    "moe_grouped_gemm",
    "moe_permute_fusion",
    "moe_router_fusion",
    "use_fused_linear_logprobs",
    "use_fused_weighted_squared_relu",
)
_MEMORY = dropped(
    "defer_fp32_logits",
    "empty_unused_memory_level",
    "fine_grained_activation_offloading",
    "offload_modules",
    "recompute_granularity",
    "recompute_method",
    "recompute_modules",
    "recompute_num_layers",
)
_COMMUNICATION = dropped(
    "moe_flex_dispatcher_backend",
    "moe_hybridep_num_sms",
    "moe_shared_expert_overlap",
    "use_gloo_process_groups",
) | under(
    "distributed_data_parallel_config",
    rules=dropped(
        "average_in_collective",
        "data_parallel_sharding_strategy",
        "grad_reduce_in_fp32",
        "overlap_grad_reduce",
        "overlap_param_gather",
        "use_custom_fsdp",
    ),
)
_LAYOUT: dict[str, Rule] = {
    # Our stages are balanced by their cost.
    **dropped(
        "num_layers_in_first_pipeline_stage",
        "num_layers_in_last_pipeline_stage",
        "pipeline_model_parallel_layout",
    ),
    "expert_tensor_parallel_size": Lacking(
        "expert tensor parallelism",
        off=(1, None),
        instead="set it to 1, and raise expert_model_parallel_size by the same factor",
    ),
}
_ROUNDING = dropped("moe_router_dtype", "pipeline_dtype")
_BOOKKEEPING = dropped(
    "checkpoint.async_save",
    "checkpoint.ckpt_assume_constant_structure",
    "converter_type",
    "force_reconvert_from_hf",
    "moe_per_layer_logging",
    "scheduler.override_opt_param_scheduler",  # A resumed run always follows its config.
    "train_iters",
)
_MODEL: dict[str, Rule] = {
    "model_overrides": Lacking(
        "overriding Megatron's model config", ({}, None), "use hf_config_overrides"
    ),
    "mtp_num_layers": Lacking("Megatron's MTP loss", instead=OWN_MTP),
    # Only an MTP loss reads these.
    **dropped("mtp_detach_heads", "mtp_loss_scaling_factor", "mtp_use_repeated_layer"),
    "fp8_cfg": Switched(),
}
_OPTIMIZER: dict[str, Rule] = {
    **dropped(
        "bf16",
        "exp_avg_dtype",
        "exp_avg_sq_dtype",
        "main_grads_dtype",
        "main_params_dtype",
        "optimizer_offload_fraction",
        "overlap_cpu_optimizer_d2h_h2d",
        "params_dtype",
        "store_param_remainders",
        "use_distributed_optimizer",
        "use_precision_aware_optimizer",
    ),
    "fp16": Lacking("training in float16"),
}
_PEFT: dict[str, Rule] = {
    **dropped("a2a_experimental", "lora_dtype"),
    "lora_B_init_method": Lacking("an adapter that does not start at zero", ("zero",)),
}

MEGATRON: dict[str, Rule] = {
    **_KERNELS,
    **_MEMORY,
    **_COMMUNICATION,
    **_LAYOUT,
    **_ROUNDING,
    **_BOOKKEEPING,
    **_MODEL,
    **under("optimizer", rules=_OPTIMIZER),
    "peft": Switched(),
    **under("peft", rules=_PEFT),
}
