# You supply the data: set data.train.data_path to 640 or more math problems with images, in one of
# the forms of docs/guides/images.md.
defaults: grpo-qwen3-vl-8b-1n8g-fsdp2cp2.yaml

policy:
  model_name: Qwen/Qwen3-VL-30B-A3B-Instruct
  dtensor_cfg:
    context_parallel_size: 1
    expert_parallel_size: 16
  generation:
    vllm_cfg:
      tensor_parallel_size: 4

checkpointing:
  checkpoint_dir: results/grpo-qwen3-vl-30ba3b-2n8g-fsdp2ep16

logger:
  log_dir: logs/grpo-qwen3-vl-30ba3b-2n8g-fsdp2ep16

cluster:
  num_nodes: 2
