# You supply the data: set data.train.data_path to 640 or more math problems with images, in one of
# the forms of docs/guides/images.md.
defaults: ../../grpo_math_1B.yaml

grpo:
  max_num_steps: 20
  val_period: 0

policy:
  model_name: Qwen/Qwen3-VL-8B-Instruct
  freeze_vision_tower: false
  max_total_sequence_length: 4096
  dtensor_cfg:
    context_parallel_size: 2
    activation_checkpointing: true

data:
  train:
    _override_: true
    data_path: problems_with_images.jsonl

checkpointing:
  checkpoint_dir: results/grpo-qwen3-vl-8b-1n8g-fsdp2cp2
  metric_name: null

logger:
  log_dir: logs/grpo-qwen3-vl-8b-1n8g-fsdp2cp2

cluster:
  gpus_per_node: 8
