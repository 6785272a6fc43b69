defaults: ../../grpo_math_1B.yaml

grpo:
  max_num_steps: 20

policy:
  model_name: MiniMaxAI/MiniMax-M2.7
  max_total_sequence_length: 4096
  dtensor_cfg:
    expert_parallel_size: 64
    activation_checkpointing: true
  generation:
    vllm_cfg:
      tensor_parallel_size: 8

checkpointing:
  checkpoint_dir: results/grpo-minimax-m2.7-16n8g-fsdp2ep64-h200

logger:
  log_dir: logs/grpo-minimax-m2.7-16n8g-fsdp2ep64-h200

cluster:
  num_nodes: 16
  gpus_per_node: 8
  gpu_type: H200
