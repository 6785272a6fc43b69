# This config pretrains from random weights. Set policy.model_name to a model whose architecture and
# tokenizer you want, and data.train.data_path to your rows. docs/guides/pretraining.md explains both.
defaults: sft.yaml

sft:
  max_num_steps: 1000
  val_period: 0
  val_at_start: false

policy:
  model_name: HuggingFaceTB/SmolLM2-360M-Instruct
  init: random
  tokenizer:
    chat_template: null
  train_global_batch_size: 512
  max_total_sequence_length: 4096
  optimizer:
    kwargs:
      lr: 3.0e-4
      betas: [0.9, 0.95]
      eps: 1.0e-8
  scheduler:
    name: torch.optim.lr_scheduler.LinearLR
    kwargs:
      start_factor: 0.01
      total_iters: 100

data:
  train:
    _override_: true
    data_path: pretraining_rows.jsonl
  validation: null

checkpointing:
  checkpoint_dir: results/pretrain
  metric_name: null
  save_period: 100
