defaults: ../../grpo_math_1B.yaml

grpo:
  max_num_steps: 400

policy:
  model_name: google/gemma-3-1b-it

checkpointing:
  checkpoint_dir: results/grpo-gemma3-1b-it-1n8g-fsdp2tp1

logger:
  log_dir: logs/grpo-gemma3-1b-it-1n8g-fsdp2tp1

cluster:
  gpus_per_node: 8
