# This config distills SmolLM2-360M into SmolLM2-135M on GSM8K's questions, on one GPU. A recipe names
# it in `defaults`, and holds only what differs. docs/reference/configuration.md describes every key.

distillation:
  num_prompts_per_step: 128
  num_generations_per_prompt: 1
  topk_logits_k: 64
  max_num_epochs: 10
  max_num_steps: 200
  seed: 42
  val_period: 20
  val_at_start: true
  val_at_end: true
  max_val_samples: 256

loss_fn:
  kl_type: mixed
  mixed_kl_weight: 0.5
  zero_outside_topk: null

teacher:
  model_name: HuggingFaceTB/SmolLM2-360M-Instruct

policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  train_global_batch_size: ${mul:${distillation.num_prompts_per_step},${distillation.num_generations_per_prompt}}
  train_micro_batch_size: 4
  max_total_sequence_length: 512
  precision: auto
  max_grad_norm: 1.0
  optimizer:
    name: torch.optim.AdamW
    kwargs:
      lr: 2.0e-5
      weight_decay: 0.01
      betas: [0.9, 0.999]
      eps: 1.0e-8
  scheduler:
    name: torch.optim.lr_scheduler.LinearLR
    kwargs:
      start_factor: 0.1
      total_iters: 10
  generation:
    backend: auto
    temperature: 1.0

data:
  shuffle: true
  train:
    dataset_name: GSM8K
    split_validation_size: 0.05

checkpointing:
  enabled: true
  checkpoint_dir: results/distillation
  metric_name: val:loss
  keep_top_k: 3
  save_period: 20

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
