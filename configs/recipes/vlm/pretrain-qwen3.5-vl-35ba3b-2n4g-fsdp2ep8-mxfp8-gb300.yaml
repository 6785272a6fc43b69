defaults: pretrain-qwen3.5-vl-35ba3b-4n4g-fsdp2ep8-gb300.yaml

policy:
  backend:
    dispatcher: fused
    dispatcher_num_sms: 32
    gdn: cudnn
    te_op_fuser: true
    glu_interleave_size: 32
  fp8_cfg:
    enabled: true
    recipe: mxfp8
    param_all_gather: true
  dtensor_cfg:
    env_vars:
      _override_: true
      NVTE_CUTEDSL_FUSED_GROUPED_MLP: "1"

checkpointing:
  checkpoint_dir: results/pretrain-qwen3.5-vl-35ba3b-2n4g-fsdp2ep8-mxfp8-gb300

logger:
  log_dir: logs/pretrain-qwen3.5-vl-35ba3b-2n4g-fsdp2ep8-mxfp8-gb300

cluster:
  num_nodes: 2
