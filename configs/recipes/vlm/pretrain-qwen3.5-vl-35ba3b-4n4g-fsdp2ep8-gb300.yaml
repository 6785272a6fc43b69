# You supply the data: set data.train.data_path to rows of `text`, and of `messages` with images,
# enough for 512,000 samples.
defaults: ../../pretrain.yaml

policy:
  model_name: Qwen/Qwen3.5-35B-A3B
  freeze_vision_tower: false
  router_aux_loss_coef: 1.0e-3
  backend:
    linear: te
    experts: te
  dtensor_cfg:
    expert_parallel_size: 8

checkpointing:
  checkpoint_dir: results/pretrain-qwen3.5-vl-35ba3b-4n4g-fsdp2ep8-gb300

logger:
  log_dir: logs/pretrain-qwen3.5-vl-35ba3b-4n4g-fsdp2ep8-gb300

cluster:
  num_nodes: 4
  gpus_per_node: 4
  gpu_type: GB300
