defaults: ../../grpo_math_1B.yaml

grpo:
  max_num_steps: 40
  max_num_epochs: 2  # A smaller, local copy of GSM8K would run out in one epoch.
  val_at_start: true

policy:
  model_name: HuggingFaceTB/SmolLM2-360M-Instruct
  optimizer:
    kwargs:
      lr: 3.0e-5
  scheduler: null
  generation:
    max_new_tokens: 256
    temperature: 0.7

data:
  train:
    dataset_name: GSM8K
  default:
    prompt_file: examples/prompts/math.txt  # With cot.txt, many more replies are cut off.

checkpointing:
  checkpoint_dir: results/grpo-smollm2-360m-instruct-1n1g-fsdp2tp1

logger:
  log_dir: logs/grpo-smollm2-360m-instruct-1n1g-fsdp2tp1
