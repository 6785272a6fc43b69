# This config trains with PPO on math problems, on one GPU. A recipe names it in `defaults`, and
# holds only what differs. docs/reference/configuration.md describes every key.

ppo:
  num_prompts_per_step: 32
  num_generations_per_prompt: 16
  max_num_epochs: 1
  max_num_steps: 1000000
  seed: 42
  ppo_epochs: 4
  policy_training_start_step: 10
  val_period: 10
  adv_estimator:
    gae_gamma: 1.0
    gae_lambda: 0.95
    gae_lambda_value: 1.0  # The reward then reaches the first tokens of a long reply.

loss_fn:
  reference_policy_kl_penalty: 0
  ratio_clip_min: 0.2
  ratio_clip_max: 0.28
  ratio_clip_c: 10

value_loss_fn:
  scale: 0.4
  cliprange: 0.2

policy:
  model_name: Qwen/Qwen2.5-1.5B
  train_global_batch_size: 512
  max_total_sequence_length: 512
  precision: bfloat16
  optimizer:
    kwargs:
      lr: 1.0e-6
      weight_decay: 0.01
  generation:
    backend: vllm

value:
  optimizer:
    kwargs:
      lr: 1.0e-5
      weight_decay: 0.01

data:
  train:
    dataset_name: OpenMathInstruct-2
    split_validation_size: 0.05
  default:
    env_name: math
    prompt_file: examples/prompts/cot.txt

checkpointing:
  checkpoint_dir: results/ppo
  save_period: 10

cluster:
  gpus_per_node: 1
  num_nodes: 1
