# This config trains a reward model on Tulu 3's preference pairs, on one GPU. A recipe names it in
# `defaults`, and holds only what differs. docs/reference/configuration.md describes every key.

rm:
  max_num_epochs: 1
  max_num_steps: 300
  seed: 42
  val_period: 50
  val_batches: 8
  val_global_batch_size: 32
  val_at_start: true
  val_at_end: false

policy:
  model_name: HuggingFaceTB/SmolLM2-360M-Instruct
  train_global_batch_size: 128
  train_micro_batch_size: 2
  max_total_sequence_length: 2048
  precision: auto
  max_grad_norm: 1.0
  optimizer:
    name: torch.optim.AdamW
    kwargs:
      lr: 2.0e-5
      weight_decay: 0.1
  scheduler:
    name: torch.optim.lr_scheduler.LinearLR
    kwargs:
      start_factor: 0.1
      total_iters: 10

data:
  train:
    dataset_name: Tulu3Preference
    split_validation_size: 0.01

checkpointing:
  checkpoint_dir: results/rm
  metric_name: val:loss
  keep_top_k: 3
  save_period: 50

cluster:
  gpus_per_node: 1
  num_nodes: 1
