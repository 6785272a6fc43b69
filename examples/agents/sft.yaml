# This config teaches SmolLM2 to write tool calls, which it was not trained to do. Run it from the
# top of the repository, after write_data.py. docs/guides/ecosystem.md has the commands.

sft:
  max_num_steps: 24
  val_period: 0
  val_at_start: false

policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  tokenizer:
    chat_template: examples/templates/smollm2_tools.jinja
  train_global_batch_size: 4
  train_micro_batch_size: 4
  max_total_sequence_length: 384
  precision: auto
  optimizer:
    kwargs:
      lr: 1.0e-4
  # At a constant rate, how often the model calls the tool swings from step to step.
  scheduler:
    name: torch.optim.lr_scheduler.LinearLR
    kwargs: {start_factor: 1.0, end_factor: 0.0, total_iters: "${sft.max_num_steps}"}

data:
  add_eos: false
  shuffle: false  # The rows take turns to call and to guess, so every batch is balanced.
  train:
    data_path: results/agents/lessons.jsonl

checkpointing:
  checkpoint_dir: results/agents/sft
  save_period: ${sft.max_num_steps}
