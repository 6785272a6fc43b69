# This config trains the model that sft.yaml saved, inside an agent. Run it from the top of the
# repository; it needs no GPU. docs/guides/ecosystem.md has the commands.

grpo:
  num_prompts_per_step: 4
  num_generations_per_prompt: 8
  max_num_steps: 4
  val_period: 0

loss_fn:
  reference_policy_kl_penalty: 0

policy:
  model_name: results/agents/sft/step_24
  train_global_batch_size: ${mul:${grpo.num_prompts_per_step},${grpo.num_generations_per_prompt}}
  max_total_sequence_length: 384
  precision: auto
  optimizer:
    kwargs:
      lr: 1.0e-5
  generation:
    backend: auto
    max_new_tokens: 40

data:
  train:
    data_path: results/agents/orders.jsonl
    split_validation_size: 0.16
    env_name: shop

env:
  shop:
    agent: examples/agents/openai_client.py:run  # Or examples/agents/agents_sdk.py:run
    num_workers: 1

checkpointing:
  checkpoint_dir: results/agents/grpo
