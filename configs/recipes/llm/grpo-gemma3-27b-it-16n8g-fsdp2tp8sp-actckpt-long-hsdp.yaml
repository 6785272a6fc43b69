# This recipe trains two copies of the model (HSDP), each sharded over 8 nodes.
defaults: grpo-gemma3-27b-it-16n8g-fsdp2tp8sp-actckpt-long.yaml

policy:
  dtensor_cfg:
    dp_replicate_size: 2

checkpointing:
  checkpoint_dir: results/grpo-gemma3-27b-it-16n8g-fsdp2tp8sp-actckpt-long-hsdp

logger:
  log_dir: logs/grpo-gemma3-27b-it-16n8g-fsdp2tp8sp-actckpt-long-hsdp
