# This config trains on Tulu 3's preference pairs, on one GPU. A recipe names it in `defaults`, and
# holds only what differs. docs/reference/configuration.md describes every key.

dpo:
  max_num_epochs: 1
  max_num_steps: 150
  seed: 42
  val_period: 25
  val_batches: 8
  val_global_batch_size: 32
  val_at_start: true
  val_at_end: false
  reference_policy_kl_penalty: 0.05
  preference_loss_weight: 1
  sft_loss_weight: 0
  preference_average_log_probs: false

policy:
  model_name: HuggingFaceTB/SmolLM2-360M-Instruct
  train_global_batch_size: 128
  train_micro_batch_size: 2
  max_total_sequence_length: 1024
  precision: auto
  max_grad_norm: 1.0
  sequence_packing:
    enabled: true
  optimizer:
    name: torch.optim.AdamW
    kwargs:
      lr: 5.0e-6
      weight_decay: 0.1
      betas: [0.9, 0.98]
      eps: 1.0e-5
  scheduler:
    name: torch.optim.lr_scheduler.LinearLR
    kwargs:
      start_factor: 0.1
      total_iters: 20

data:
  shuffle: true
  train:
    dataset_name: Tulu3Preference
    split_validation_size: 0.01

checkpointing:
  enabled: true
  checkpoint_dir: results/dpo
  metric_name: val:loss
  keep_top_k: 3
  save_period: 50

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
