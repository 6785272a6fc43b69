# The second stage learns to prefer a row's `output` to its `wrong` number.

defaults: common.yaml

dpo:
  max_num_steps: 3
  val_period: 0
  val_batches: 1
  val_at_end: true
  reference_policy_kl_penalty: 0.5
  sft_loss_weight: 0.5  # Without this, DPO may make both replies less likely.

policy:
  train_global_batch_size: 16

data:
  add_eos: false  # The chat template ends each reply.
  default:
    chosen_key: output
    rejected_key: wrong

checkpointing:
  checkpoint_dir: results/pipeline/dpo
  save_period: ${dpo.max_num_steps}
