defaults: ../../dpo.yaml

policy:
  model_name: Qwen/Qwen3.5-35B-A3B
  max_total_sequence_length: 4096
  dtensor_cfg:
    expert_parallel_size: 16
    context_parallel_size: 2
    activation_checkpointing: true
  optimizer:
    kwargs:
      lr: 1.0e-6

checkpointing:
  checkpoint_dir: results/dpo-qwen3.5-35ba3b-2n8g-fsdp2ep16cp2

logger:
  log_dir: logs/dpo-qwen3.5-35ba3b-2n8g-fsdp2ep16cp2

cluster:
  num_nodes: 2
  gpus_per_node: 8
