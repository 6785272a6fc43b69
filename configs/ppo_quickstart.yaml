# This config teaches the quick start's task with PPO: a 135M model picks the larger of two numbers.
# With a GPU, the same file trains in bfloat16 and generates with vLLM.

ppo:
  num_prompts_per_step: 8
  num_generations_per_prompt: 8
  ppo_epochs: 2
  policy_training_start_step: 3
  max_num_steps: 30
  val_period: 0
  val_at_start: true
  val_at_end: true

loss_fn:
  reference_policy_kl_penalty: 0

policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  train_global_batch_size: ${mul:${ppo.num_prompts_per_step},${ppo.num_generations_per_prompt}}
  train_micro_batch_size: 4
  max_total_sequence_length: 256
  precision: auto
  optimizer:
    kwargs:
      lr: 1.0e-5
  generation:
    backend: auto
    max_new_tokens: 4
    val_temperature: 0

value:
  optimizer:
    kwargs:
      lr: 5.0e-5

data:
  train:
    dataset_name: larger_number
    split: train
  validation:
    dataset_name: larger_number
    split: validation
  default:
    env_name: first_integer
    system_prompt_file: examples/prompts/brief.txt

checkpointing:
  checkpoint_dir: results/ppo_quickstart
  save_period: 30
