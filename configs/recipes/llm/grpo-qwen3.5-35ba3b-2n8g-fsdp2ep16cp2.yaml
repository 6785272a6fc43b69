defaults: ../../grpo_math_1B.yaml

grpo:
  max_num_steps: 20

policy:
  model_name: Qwen/Qwen3.5-35B-A3B-Base
  max_total_sequence_length: 4096
  dtensor_cfg:
    expert_parallel_size: 16
    context_parallel_size: 2
  generation:
    vllm_cfg:
      tensor_parallel_size: 8

checkpointing:
  checkpoint_dir: results/grpo-qwen3.5-35ba3b-2n8g-fsdp2ep16cp2

logger:
  log_dir: logs/grpo-qwen3.5-35ba3b-2n8g-fsdp2ep16cp2

cluster:
  num_nodes: 2
  gpus_per_node: 8
