defaults: ../../grpo_math_1B.yaml

grpo:
  max_num_steps: 10

policy:
  model_name: nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16
  max_total_sequence_length: 2048
  dtensor_cfg:
    expert_parallel_size: 8
    context_parallel_size: 2
  generation:
    vllm_cfg:
      tensor_parallel_size: 4

checkpointing:
  checkpoint_dir: results/grpo-nanov3-30ba3b-2n8g-fsdp2ep8cp2

logger:
  log_dir: logs/grpo-nanov3-30ba3b-2n8g-fsdp2ep8cp2

cluster:
  num_nodes: 2
  gpus_per_node: 8
