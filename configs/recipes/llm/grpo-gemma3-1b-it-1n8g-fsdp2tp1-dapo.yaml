defaults: grpo-gemma3-1b-it-1n8g-fsdp2tp1.yaml

grpo:
  max_num_steps: 100
  use_leave_one_out_baseline: false
  use_dynamic_sampling: true
  batch_multiplier: 2
  reward_scaling: {enabled: true, target_min: -1}
  reward_shaping: {enabled: true, overlong_buffer_length: 256}

loss_fn:
  reference_policy_kl_penalty: 0
  ratio_clip_max: 0.28
  ratio_clip_c: 10

policy:
  train_global_batch_size: 128
  max_total_sequence_length: 2048
  generation:
    max_new_tokens: 1536

data:
  max_input_seq_length: 512

checkpointing:
  checkpoint_dir: results/grpo-gemma3-1b-it-1n8g-fsdp2tp1-dapo

logger:
  log_dir: logs/grpo-gemma3-1b-it-1n8g-fsdp2tp1-dapo
