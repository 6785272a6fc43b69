defaults: grpo-qwen3.5-35ba3b-2n8g-fsdp2ep16cp2.yaml

loss_fn:
  sequence_level_importance_ratios: true
  token_level_loss: false
  ratio_clip_min: 3.0e-4
  ratio_clip_max: 4.0e-4
  reference_policy_kl_penalty: 0

policy:
  train_global_batch_size: 128
  router_replay:
    enabled: true  # One different choice of expert could move a sample's ratio past these clips.

checkpointing:
  checkpoint_dir: results/grpo-qwen3.5-35ba3b-2n8g-fsdp2ep16cp2-gspo

logger:
  log_dir: logs/grpo-qwen3.5-35ba3b-2n8g-fsdp2ep16cp2-gspo
