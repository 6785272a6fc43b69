defaults: ../../sft.yaml

sft:
  max_num_steps: 100

policy:
  model_name: deepseek-ai/DeepSeek-V3
  tokenizer:
    chat_template: null
  train_global_batch_size: 2048
  max_total_sequence_length: 4096
  dtensor_cfg:
    pipeline_parallel_size: 4
    expert_parallel_size: 64
    activation_checkpointing: true

data:
  train:
    dataset_name: tulu3_sft_mixture
    split_validation_size: 0.05
  validation: null

checkpointing:
  checkpoint_dir: results/sft-deepseek-v3-64n8g-fsdp2pp4ep64

logger:
  log_dir: logs/sft-deepseek-v3-64n8g-fsdp2pp4ep64

cluster:
  num_nodes: 64
  gpus_per_node: 8
