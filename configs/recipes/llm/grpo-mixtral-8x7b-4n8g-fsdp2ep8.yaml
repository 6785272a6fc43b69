defaults: ../../grpo_math_1B.yaml

grpo:
  max_num_steps: 20

policy:
  model_name: mistralai/Mixtral-8x7B-Instruct-v0.1
  max_total_sequence_length: 4096
  dtensor_cfg:
    expert_parallel_size: 8
    activation_checkpointing: true
  generation:
    vllm_cfg:
      tensor_parallel_size: 4

checkpointing:
  checkpoint_dir: results/grpo-mixtral-8x7b-4n8g-fsdp2ep8

logger:
  log_dir: logs/grpo-mixtral-8x7b-4n8g-fsdp2ep8

cluster:
  num_nodes: 4
  gpus_per_node: 8
