defaults: pretrain-qwen3-235b-a22b-16n4g-fsdp2ep32-mxfp8-gb200.yaml

policy:
  dtensor_cfg:
    # A stage needs 32 GPUs for EP 32, so these 32 make one. The 16n4g recipes have two.
    pipeline_parallel_size: 1

checkpointing:
  checkpoint_dir: results/pretrain-qwen3-235b-a22b-8n4g-fsdp2ep32-mxfp8-gb300

logger:
  log_dir: logs/pretrain-qwen3-235b-a22b-8n4g-fsdp2ep32-mxfp8-gb300

cluster:
  num_nodes: 8
  gpu_type: GB300
