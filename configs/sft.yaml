# This config fine-tunes on SQuAD, on one GPU. A recipe names it in `defaults`, and holds only what
# differs. docs/reference/configuration.md describes every key.

sft:
  max_num_epochs: 1
  max_num_steps: 60
  seed: 42
  val_period: 10
  val_batches: 8
  val_global_batch_size: 32
  val_micro_batch_size: 1
  val_at_start: true
  val_at_end: false
  only_unmask_final: false

policy:
  model_name: meta-llama/Llama-3.2-1B
  tokenizer:
    name: ${policy.model_name}
    # This base model has no chat template. Set this to null for a model that has its own.
    chat_template: >-
      {{- bos_token or '' -}}
      {%- set labels = {'system': 'Context', 'user': 'Question'} -%}
      {%- for message in messages -%}
      {%- if message.role == 'assistant' -%}
      {{ ' ' ~ message.content.strip() }}
      {%- else -%}
      {{ ('' if loop.first else ' ') ~ labels[message.role] ~ ': ' ~ message.content.strip() }}
      {{- ' Answer:' if message.role == 'user' -}}
      {%- endif -%}
      {%- endfor -%}
  train_global_batch_size: 32
  train_micro_batch_size: 1
  logprob_batch_size: ${sft.val_micro_batch_size}
  max_total_sequence_length: 1024
  precision: auto
  max_grad_norm: 1.0
  optimizer:
    name: torch.optim.AdamW
    kwargs:
      lr: 5.0e-6
      weight_decay: 0.1
      betas: [0.9, 0.98]
      eps: 1.0e-5
  scheduler: null

data:
  max_input_seq_length: ${policy.max_total_sequence_length}
  add_bos: null
  add_eos: true
  add_generation_prompt: false
  shuffle: true
  train:
    dataset_name: squad
    split: train
  validation:
    dataset_name: squad
    split: validation

checkpointing:
  enabled: true
  checkpoint_dir: results/sft
  metric_name: val:val_loss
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
