# The first stage learns to reply with a row's `output`, which is a number alone.

defaults: common.yaml

sft:
  max_num_steps: 4
  val_period: 0
  val_batches: 1
  val_at_end: true

policy:
  train_global_batch_size: 16

data:
  add_generation_prompt: true
  add_eos: false  # The chat template ends each reply.

checkpointing:
  checkpoint_dir: results/pipeline/sft
  save_period: ${sft.max_num_steps}
