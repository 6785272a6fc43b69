defaults: ../../distillation.yaml

distillation:
  max_num_epochs: 1
  max_num_steps: 100

teacher:
  model_name: google/gemma-3-27b-it
  dtensor_cfg:
    tensor_parallel_size: 2

policy:
  model_name: google/gemma-3-1b-it
  max_total_sequence_length: 2048
  precision: bfloat16
  optimizer:
    kwargs:
      lr: 1.0e-5
  generation:
    backend: vllm

data:
  train:
    dataset_name: OpenMathInstruct-2
  default:
    env_name: math
    prompt_file: examples/prompts/cot.txt

checkpointing:
  checkpoint_dir: results/distillation-gemma3-27b-to-1b-it-1n8g-fsdp2tp1-teachertp2

logger:
  log_dir: logs/distillation-gemma3-27b-to-1b-it-1n8g-fsdp2tp1-teachertp2

cluster:
  gpus_per_node: 8
