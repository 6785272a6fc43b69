defaults: pretrain-qwen3-235b-a22b-16n4g-fsdp2ep32-mxfp8-gb200.yaml

checkpointing:
  checkpoint_dir: results/pretrain-qwen3-235b-a22b-16n4g-fsdp2ep32-mxfp8-gb300

logger:
  log_dir: logs/pretrain-qwen3-235b-a22b-16n4g-fsdp2ep32-mxfp8-gb300

cluster:
  gpu_type: GB300
