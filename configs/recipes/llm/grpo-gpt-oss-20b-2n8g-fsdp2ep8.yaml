defaults: ../../grpo_math_1B.yaml

grpo:
  max_num_steps: 20

policy:
  model_name: openai/gpt-oss-20b
  max_total_sequence_length: 4096
  dtensor_cfg:
    expert_parallel_size: 8
    activation_checkpointing: true
  generation:
    vllm_cfg:
      tensor_parallel_size: 4

checkpointing:
  checkpoint_dir: results/grpo-gpt-oss-20b-2n8g-fsdp2ep8

logger:
  log_dir: logs/grpo-gpt-oss-20b-2n8g-fsdp2ep8

cluster:
  num_nodes: 2
  gpus_per_node: 8
