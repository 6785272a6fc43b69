# This config trains on GSM8K with the tool in calculator.py. Run it from the top of the repository.
defaults: ../configs/grpo_math_1B.yaml

policy:
  model_name: Qwen/Qwen2.5-1.5B-Instruct
  max_total_sequence_length: 1024
  precision: auto
  generation:
    max_new_tokens: 256

data:
  train:
    dataset_name: GSM8K
  default:
    env_name: calculator
    prompt_file: null

env:
  calculator:
    tools: [examples/calculator.py:calculate]
    max_turns: 4
    rewards: [{path: math}]

checkpointing:
  checkpoint_dir: results/calculator
