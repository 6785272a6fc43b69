# This config teaches a 135M model to pick the larger of two numbers, in minutes on a laptop.
# With a GPU, the same file trains in bfloat16 and generates with vLLM.

grpo:
  num_prompts_per_step: 8
  num_generations_per_prompt: 8
  max_num_steps: 30
  val_period: 0
  val_at_start: true
  val_at_end: true

loss_fn:
  reference_policy_kl_penalty: 0

policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  train_global_batch_size: ${mul:${grpo.num_prompts_per_step},${grpo.num_generations_per_prompt}}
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
  checkpoint_dir: results/quickstart
  save_period: 30
