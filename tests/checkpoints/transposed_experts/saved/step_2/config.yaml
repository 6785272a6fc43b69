sft:
  max_num_epochs: 1
  max_num_steps: 4
  seed: 42
  val_period: 0
  val_at_start: false
  val_at_end: false
  val_batches: 8
  val_global_batch_size: 32
  val_micro_batch_size: 1
  only_unmask_final: false
policy:
  model_name: model
  init: pretrained
  hf_config_overrides: {}
  train_global_batch_size: 2
  train_micro_batch_size: 4
  logprob_batch_size: null
  max_total_sequence_length: 32
  precision: float32
  logprob_chunk_size: null
  max_grad_norm: 1.0
  router_aux_loss_coef: 0.0
  router_bias_update_rate: null
  freeze_moe_router: false
  freeze_vision_tower: true
  train_mtp_head: false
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
  refuse_models_with:
    experts: null
    router_bias: null
  optimizer:
    name: torch.optim.AdamW
    kwargs:
      lr: 0.03
    decay_norms_and_biases: true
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
      lora_A_init: uniform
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
    env_name: null
  validation:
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
    env_name: null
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
  add_bos: null
  add_eos: true
  add_generation_prompt: false
  pack_text: null
checkpointing:
  enabled: true
  checkpoint_dir: saved
  metric_name: val:val_loss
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
