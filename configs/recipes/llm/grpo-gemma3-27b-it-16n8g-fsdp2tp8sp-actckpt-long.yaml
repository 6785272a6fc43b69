defaults: ../../grpo_math_1B.yaml

grpo:
  num_prompts_per_step: 64
  num_generations_per_prompt: 32
  max_num_steps: 20

policy:
  model_name: google/gemma-3-27b-it
  max_total_sequence_length: 16384
  dtensor_cfg:
    tensor_parallel_size: 8
    sequence_parallel: true
    activation_checkpointing: true
  optimizer:
    kwargs:
      lr: 3.0e-7
  generation:
    vllm_cfg:
      tensor_parallel_size: 4

checkpointing:
  checkpoint_dir: results/grpo-gemma3-27b-it-16n8g-fsdp2tp8sp-actckpt-long

logger:
  log_dir: logs/grpo-gemma3-27b-it-16n8g-fsdp2tp8sp-actckpt-long

cluster:
  num_nodes: 16
  gpus_per_node: 8
