# This config trains with GRPO on math problems, on one GPU. A recipe names it in `defaults`, and
# holds only what differs. docs/reference/configuration.md describes every key.

grpo:
  num_prompts_per_step: 32
  num_generations_per_prompt: 16
  max_num_epochs: 1
  max_num_steps: 1000000
  seed: 42
  normalize_rewards: true
  use_leave_one_out_baseline: true
  val_period: 10
  val_at_start: false
  val_at_end: false
  max_val_samples: 256
  val_batch_size: 256
  max_gen_kl_error: 0.1

loss_fn:
  reference_policy_kl_penalty: 0.01
  reference_policy_kl_type: k3
  ratio_clip_min: 0.2
  ratio_clip_max: 0.2
  token_level_loss: true
  use_importance_sampling_correction: false

policy:
  model_name: Qwen/Qwen2.5-1.5B
  tokenizer:
    name: ${policy.model_name}
  train_global_batch_size: 512
  train_micro_batch_size: 4
  logprob_batch_size: ${policy.train_micro_batch_size}
  max_total_sequence_length: 512
  precision: bfloat16
  max_grad_norm: 1.0
  optimizer:
    name: torch.optim.AdamW
    kwargs:
      lr: 5.0e-6
      weight_decay: 0.01
      betas: [0.9, 0.999]
      eps: 1.0e-8
  scheduler:
    - name: torch.optim.lr_scheduler.LinearLR
      kwargs: {start_factor: 0.1, end_factor: 1.0, total_iters: 50}
    - name: torch.optim.lr_scheduler.ConstantLR
      kwargs: {factor: 1.0, total_iters: 10000000000}
    - milestones: [50]
  generation:
    backend: vllm
    max_new_tokens: ${policy.max_total_sequence_length}
    temperature: 1.0
    top_p: 1.0
    top_k: null
    vllm_cfg:
      tensor_parallel_size: 1
      gpu_memory_utilization: 0.6
      max_model_len: ${policy.max_total_sequence_length}
      enforce_eager: false
    colocated:
      enabled: true

data:
  max_input_seq_length: ${policy.max_total_sequence_length}
  shuffle: true
  train:
    dataset_name: OpenMathInstruct-2
    split_validation_size: 0.05
  validation: null
  default:
    env_name: math
    prompt_file: examples/prompts/cot.txt

env:
  math:
    num_workers: 8
    math_verify_impl: hf_math_verify

checkpointing:
  enabled: true
  checkpoint_dir: results/grpo
  metric_name: val:accuracy
  keep_top_k: 3
  save_period: 10

logger:
  log_dir: logs
  wandb_enabled: false
  tensorboard_enabled: false
  monitor_gpus: true
  wandb:
    project: nemo-rl

cluster:
  gpus_per_node: 1
  num_nodes: 1
