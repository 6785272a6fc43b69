defaults: ../../ppo_math_1B.yaml

ppo:
  max_num_steps: 200

policy:
  model_name: google/gemma-3-1b-it

checkpointing:
  checkpoint_dir: results/ppo-gemma3-1b-it-1n8g-fsdp2tp1

logger:
  log_dir: logs/ppo-gemma3-1b-it-1n8g-fsdp2tp1

cluster:
  gpus_per_node: 8
