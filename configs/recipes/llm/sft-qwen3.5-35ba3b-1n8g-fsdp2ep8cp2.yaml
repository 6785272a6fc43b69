defaults: ../../sft.yaml

sft:
  max_num_steps: 200

policy:
  model_name: Qwen/Qwen3.5-35B-A3B-Base
  tokenizer:
    chat_template: null
  train_global_batch_size: 128
  max_total_sequence_length: 2048
  backend:
    attn: te
    linear: te
    experts: te
  dtensor_cfg:
    expert_parallel_size: 8
    context_parallel_size: 2
    activation_checkpointing: true
  optimizer:
    name: torch.optim.Adam
    kwargs:
      lr: 1.0e-5
      weight_decay: 0.0
      eps: 1.0e-7

data:
  train:
    dataset_name: tulu3_sft_mixture
    split_validation_size: 0.05
  validation: null

checkpointing:
  checkpoint_dir: results/sft-qwen3.5-35ba3b-1n8g-fsdp2ep8cp2

logger:
  log_dir: logs/sft-qwen3.5-35ba3b-1n8g-fsdp2ep8cp2

cluster:
  gpus_per_node: 8
