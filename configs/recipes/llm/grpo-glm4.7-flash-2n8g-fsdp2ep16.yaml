defaults: ../../grpo_math_1B.yaml

grpo:
  max_num_steps: 20

policy:
  model_name: zai-org/GLM-4.7-Flash
  max_total_sequence_length: 4096
  dtensor_cfg:
    expert_parallel_size: 16
    activation_checkpointing: true
  generation:
    vllm_cfg:
      tensor_parallel_size: 4

checkpointing:
  checkpoint_dir: results/grpo-glm4.7-flash-2n8g-fsdp2ep16

logger:
  log_dir: logs/grpo-glm4.7-flash-2n8g-fsdp2ep16

cluster:
  num_nodes: 2
  gpus_per_node: 8
