ppo:
  max_num_epochs: 1
  max_num_steps: 4
  seed: 42
  val_period: 0
  val_at_start: false
  val_at_end: false
  num_prompts_per_step: 2
  num_generations_per_prompt: 4
  max_val_samples: 256
  val_num_generations_per_prompt: 1
  val_batch_size: 256
  max_gen_kl_error: 0.1
  max_rollout_turns: 1
  seq_logprob_error_threshold: null
  use_dynamic_sampling: false
  dynamic_sampling_max_gen_batches: 10
  batch_multiplier: 1.0
  overlong_filtering: false
  reward_shaping:
    enabled: false
    overlong_buffer_length: 128
    overlong_buffer_penalty: 1.0
    max_response_length: null
    stop_properly_penalty_coef: null
  reward_scaling:
    enabled: false
    source_min: 0.0
    source_max: 1.0
    target_min: 0.0
    target_max: 1.0
  ppo_epochs: 2
  policy_training_start_step: 1
  adv_estimator:
    name: gae
    gae_gamma: 1.0
    gae_lambda: 0.95
    gae_lambda_value: null
    gae_lambda_policy: null
    length_adaptive_alpha: 0.0
    normalize_advantages: true
  async_ppo:
    enabled: false
    max_trajectory_age_steps: 1
    in_flight_weight_updates: false
policy:
  model_name: ../format_2/model
  init: pretrained
  hf_config_overrides: {}
  train_global_batch_size: 8
  train_micro_batch_size: 4
  logprob_batch_size: null
  max_total_sequence_length: 32
  precision: float32
  logprob_chunk_size: null
  max_grad_norm: 1.0
  router_aux_loss_coef: 0.0
  freeze_vision_tower: true
  scheduler: null
  cuda_graph_scope: []
  backend:
    attn: torch
    linear: torch
    experts: torch
    rms_norm: torch
    gdn: auto
    dispatcher: auto
    dispatcher_num_sms: 20
    te_op_fuser: false
    glu_interleave_size: null
  fp8_cfg:
    enabled: false
    recipe: tensorwise
    param_all_gather: false
    emulate: false
    num_first_layers_in_bf16: 0
    num_last_layers_in_bf16: 0
  router_replay:
    enabled: false
  optimizer:
    name: torch.optim.AdamW
    kwargs:
      lr: 0.03
  tokenizer:
    name: null
    chat_template: null
    chat_template_kwargs: null
  dtensor_cfg:
    dp_replicate_size: 1
    activation_checkpointing: false
    cpu_offload: false
    env_vars: {}
    tensor_parallel_size: 1
    sequence_parallel: false
    async_tensor_parallel: false
    context_parallel_size: 1
    expert_parallel_size: 1
    pipeline_parallel_size: 1
    virtual_pipeline_parallel_size: 1
    lora_cfg:
      enabled: false
      dim: 8
      alpha: 32.0
      dropout: 0.0
      target_modules: []
      exclude_modules: []
      match_all_linear: true
  sequence_packing:
    enabled: true
    train_mb_tokens: auto
    logprob_mb_tokens: auto
  dynamic_batching:
    enabled: false
    train_mb_tokens: auto
    logprob_mb_tokens: auto
  generation:
    backend: transformers
    max_new_tokens: 6
    temperature: 1.0
    top_p: 1.0
    top_k: null
    val_temperature: null
    val_top_p: null
    val_top_k: null
    stop_token_ids: null
    stop_strings: null
    vllm_kwargs: {}
    vllm_cfg:
      tensor_parallel_size: 1
      expert_parallel_size: 1
      gpu_memory_utilization: 0.6
      engines_per_gpu: auto
      max_model_len: null
      enforce_eager: false
      precision: null
      kv_cache_dtype: auto
      env_vars: {}
      async_engine: false
      pipeline_parallel_size: 1
    colocated:
      enabled: true
      always_sleep: false
      resources:
        gpus_per_node: null
        num_nodes: null
data:
  max_input_seq_length: null
  shuffle: false
  train:
    name: null
    dataset_name: null
    data_path: rows.jsonl
    input_key: null
    output_key: null
    subset: null
    split: null
    split_validation_size: null
    seed: null
    repeat: 1
    prompt_file: null
    system_prompt_file: null
    continue_final_message: false
    env_name: task
  validation: null
  default:
    name: null
    dataset_name: null
    data_path: null
    input_key: null
    output_key: null
    subset: null
    split: null
    split_validation_size: null
    seed: null
    repeat: 1
    prompt_file: null
    system_prompt_file: null
    continue_final_message: false
    env_name: null
checkpointing:
  enabled: true
  checkpoint_dir: saved
  metric_name: val:accuracy
  higher_is_better: null
  keep_top_k: 3
  save_period: 2
  checkpoint_must_save_by: null
  async_save: auto
  save_consolidated: false
  save_optimizer: true
  resume_with_changes: false
logger:
  log_dir: logs
  wandb_enabled: false
  tensorboard_enabled: false
  monitor_gpus: true
  profile_steps: []
  num_val_samples_to_print: 0
  wandb: {}
  tensorboard:
    log_dir: null
cluster:
  gpus_per_node: 1
  num_nodes: 1
  device: cpu
  emulate_gpus: false
  in_process: true
  gpu_type: null
  host_memory_gib: null
  check_memory: true
  max_restarts: 2
  hang_timeout_seconds: 3600.0
env:
  math:
    num_workers: 8
    timeout_seconds: 5.0
    math_verify_impl: hf_math_verify
  python:
    num_workers: 8
    timeout_seconds: 60.0
    concurrency: 256
    reward: null
  task:
    num_workers: 1
    timeout_seconds: 60.0
    concurrency: 256
    rewards:
    - path: format
      name: null
      weight: 1.0
      kwargs:
        pattern: .*\d.*\d.*
      per: sample
    class_path: null
    tools: []
    mcp_servers: {}
    max_tool_result_characters: 20000
    agent: null
    openenv: null
    verifiers: null
    kwargs: {}
    max_turns: null
    keep_reasoning: false
eval:
  num_tests_per_prompt: null
  k_value: null
  metric: pass@k
  seed: 42
  save_path: null
  baseline: null
  temperature: null
  top_p: null
  top_k: null
  correct_threshold: null
  correct_reward: null
loss_fn:
  path: null
  kwargs: {}
  entropy_coef: 0.0
  reference_policy_kl_penalty: 0.01
  load_reference: false
  use_kl_in_reward: false
  reference_policy_kl_type: k3
  kl_input_clamp_value: 20.0
  kl_output_clamp_value: 10.0
  use_on_policy_kl_approximation: false
  ratio_clip_min: 0.2
  ratio_clip_max: 0.2
  token_level_loss: true
  force_on_policy_ratio: false
  use_importance_sampling_correction: false
  ratio_clip_c: null
  sequence_level_importance_ratios: false
  use_cispo: false
  truncated_importance_sampling_type: null
  truncated_importance_sampling_ratio: null
  truncated_importance_sampling_ratio_min: null
value:
  model_name: null
  hf_config_overrides: null
  train_global_batch_size: null
  train_micro_batch_size: null
  logprob_batch_size: null
  precision: auto
  max_grad_norm: 1.0
  optimizer: null
  scheduler: null
  dtensor_cfg: null
  backend: null
  sequence_packing: null
  dynamic_batching: null
  tokenizer:
    name: null
value_loss_fn:
  scale: 0.4
  cliprange: 0.2
