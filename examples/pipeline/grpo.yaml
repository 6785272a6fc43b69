# The third stage samples replies, and rewards those whose first number is the row's `output`.
# `nemo-rl eval` reads this file too.

defaults: common.yaml

grpo:
  num_prompts_per_step: 8
  num_generations_per_prompt: 8
  max_num_steps: 10
  val_period: 0

policy:
  train_global_batch_size: ${mul:${grpo.num_prompts_per_step},${grpo.num_generations_per_prompt}}
  optimizer:
    kwargs:
      lr: 5.0e-6
  generation:
    max_new_tokens: 4
    val_temperature: 0

data:
  default:
    env_name: first_integer

checkpointing:
  checkpoint_dir: results/pipeline/grpo
  save_period: ${grpo.max_num_steps}
