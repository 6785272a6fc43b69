# You supply the data: set data.train.data_path to 640 or more math problems with images, in one of
# the forms of docs/guides/images.md.
defaults: ../../grpo_math_1B.yaml

grpo:
  max_num_steps: 20
  val_period: 0

policy:
  model_name: Qwen/Qwen2.5-VL-7B-Instruct
  freeze_vision_tower: false
  max_total_sequence_length: 4096
  dtensor_cfg:
    tensor_parallel_size: 2
    activation_checkpointing: true

data:
  train:
    _override_: true
    data_path: problems_with_images.jsonl

checkpointing:
  checkpoint_dir: results/grpo-qwen2.5-vl-7b-1n8g-fsdp2tp2
  metric_name: null

logger:
  log_dir: logs/grpo-qwen2.5-vl-7b-1n8g-fsdp2tp2

cluster:
  gpus_per_node: 8
