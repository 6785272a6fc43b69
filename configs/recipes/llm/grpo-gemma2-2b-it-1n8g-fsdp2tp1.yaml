defaults: ../../grpo_math_1B.yaml

grpo:
  max_num_steps: 20

policy:
  model_name: google/gemma-2-2b-it
  max_total_sequence_length: 4096
  dtensor_cfg:
    activation_checkpointing: true

checkpointing:
  checkpoint_dir: results/grpo-gemma2-2b-it-1n8g-fsdp2tp1

logger:
  log_dir: logs/grpo-gemma2-2b-it-1n8g-fsdp2tp1

cluster:
  gpus_per_node: 8
