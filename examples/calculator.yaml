# This config trains on GSM8K with the tool in calculator.py. Run it from the top of the repository.
defaults: ../configs/grpo_math_1B.yaml

grpo:
  max_rollout_turns: 4

policy:
  model_name: Qwen/Qwen2.5-1.5B-Instruct
  max_total_sequence_length: 1024
  precision: auto
  generation:
    max_new_tokens: 256
    stop_strings: [</calc>]  # A reply ends at its tool call, so that the tool can answer.

data:
  train:
    dataset_name: GSM8K
  default:
    env_name: calculator
    prompt_file: null
    system_prompt_file: examples/prompts/calculator.txt

env:
  calculator:
    class_path: examples/calculator.py:Calculator
    kwargs: {max_calls: 3}

checkpointing:
  checkpoint_dir: results/calculator
