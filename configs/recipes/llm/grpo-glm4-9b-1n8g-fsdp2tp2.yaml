defaults: ../../grpo_math_1B.yaml

grpo:
  max_num_steps: 20

policy:
  model_name: zai-org/GLM-4-9B-0414
  max_total_sequence_length: 4096
  dtensor_cfg:
    tensor_parallel_size: 2
    activation_checkpointing: true

checkpointing:
  checkpoint_dir: results/grpo-glm4-9b-1n8g-fsdp2tp2

logger:
  log_dir: logs/grpo-glm4-9b-1n8g-fsdp2tp2

cluster:
  gpus_per_node: 8
