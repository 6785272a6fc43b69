defaults: ../../grpo_math_1B.yaml

grpo:
  max_num_steps: 20

policy:
  model_name: zai-org/GLM-4.5-Air
  max_total_sequence_length: 4096
  dtensor_cfg:
    expert_parallel_size: 32
    activation_checkpointing: true
  generation:
    vllm_cfg:
      tensor_parallel_size: 8

checkpointing:
  checkpoint_dir: results/grpo-glm4.5-air-8n8g-fsdp2ep32

logger:
  log_dir: logs/grpo-glm4.5-air-8n8g-fsdp2ep32

cluster:
  num_nodes: 8
  gpus_per_node: 8
