ppo:
  num_prompts_per_step: 2
  num_generations_per_prompt: 4
  ppo_epochs: 2
  policy_training_start_step: 1
  max_num_steps: 4
  val_period: 0
policy:
  model_name: ../format_2/model
  train_global_batch_size: 8
  max_total_sequence_length: 32
  precision: float32
  optimizer: {kwargs: {lr: 0.03}}
  generation: {backend: transformers, max_new_tokens: 6}
data: {shuffle: false, train: {data_path: rows.jsonl, env_name: task}}
env: {task: {num_workers: 1, rewards: [{path: format, kwargs: {pattern: '.*\d.*\d.*'}}]}}
checkpointing: {checkpoint_dir: saved, save_period: 2}
cluster: {device: cpu}
