sft: {max_num_steps: 4, val_period: 0, val_at_start: false}
policy:
  model_name: model
  train_global_batch_size: 2
  max_total_sequence_length: 32
  precision: float32
  optimizer: {kwargs: {lr: 0.03}}
  train_mtp_head: true
data: {shuffle: false, train: {data_path: rows.jsonl}, validation: {data_path: rows.jsonl}}
checkpointing: {checkpoint_dir: saved, save_period: 2}
cluster: {device: cpu}
