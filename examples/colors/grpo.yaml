# This config teaches a 135M model to answer a question rightly, in one plain sentence. It sums a
# reward of your own and a built-in one. Run it from the top of the repository; it needs no GPU.
# docs/guides/reward-cookbook.md has the commands that audit, train and evaluate it.

grpo:
  num_prompts_per_step: 8
  num_generations_per_prompt: 8
  max_num_steps: 24
  val_period: 0

loss_fn:
  reference_policy_kl_penalty: 0

policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  train_global_batch_size: ${mul:${grpo.num_prompts_per_step},${grpo.num_generations_per_prompt}}
  max_total_sequence_length: 128
  precision: auto
  optimizer:
    kwargs:
      lr: 2.0e-5
  generation:
    backend: auto
    max_new_tokens: 6

data:
  train:
    name: colors
    data_path: examples/colors/rows.csv  # The rows are one sentence, filled in at random.
    split_validation_size: 0.25
  default:
    env_name: colors
    system_prompt_file: examples/prompts/brief.txt

env:
  colors:
    num_workers: 1
    rewards:
      - path: examples/colors/rewards.py:right_color
        weight: 0.5
      - path: format
        weight: 0.5
        kwargs: {pattern: 'The \w+ is \w+\.'}

eval:
  num_tests_per_prompt: 4
  metric: mean_reward

checkpointing:
  checkpoint_dir: results/colors
  save_period: 24
