# You supply the data: set data.train.data_path to at least 400 long rows of `text`, `messages` or
# `input_ids`. A row is cut at 225,280 tokens, and short rows are not joined into longer samples.
defaults: ../../sft.yaml

sft:
  max_num_steps: 50
  val_period: 0
  val_at_start: false

policy:
  model_name: nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16
  tokenizer:
    chat_template: null
  train_global_batch_size: 8  # Each context-parallel group gets one row.
  max_total_sequence_length: 225280
  dtensor_cfg:
    expert_parallel_size: 4
    context_parallel_size: 8
    activation_checkpointing: true

data:
  train:
    _override_: true
    data_path: long_rows.jsonl
  validation: null

checkpointing:
  checkpoint_dir: results/sft-nanov3-30ba3b-8n8g-fsdp2ep4cp8-long
  metric_name: null

logger:
  log_dir: logs/sft-nanov3-30ba3b-8n8g-fsdp2ep4cp8-long

cluster:
  num_nodes: 8
  gpus_per_node: 8
