defaults: ../../rm.yaml

policy:
  model_name: google/gemma-3-27b-it
  max_total_sequence_length: 4096
  dtensor_cfg:
    tensor_parallel_size: 2
    sequence_parallel: true
    activation_checkpointing: true
  optimizer:
    kwargs:
      lr: 2.0e-6

checkpointing:
  checkpoint_dir: results/rm-gemma3-27b-it-2n8g-fsdp2tp2sp-actckpt

logger:
  log_dir: logs/rm-gemma3-27b-it-2n8g-fsdp2tp2sp-actckpt

cluster:
  num_nodes: 2
  gpus_per_node: 8
