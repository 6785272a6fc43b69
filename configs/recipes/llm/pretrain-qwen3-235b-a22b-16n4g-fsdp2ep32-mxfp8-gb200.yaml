# You supply the data: set data.train.data_path to rows of `text`, with 2.1 billion tokens or more.
defaults: ../../pretrain.yaml

policy:
  model_name: Qwen/Qwen3-235B-A22B
  router_aux_loss_coef: 1.0e-3
  cuda_graph_scope: [attn, moe_router, moe_preprocess]
  backend:
    attn: te
    linear: te
    experts: te
  fp8_cfg:
    enabled: true
    recipe: mxfp8
  dtensor_cfg:
    pipeline_parallel_size: 2
    expert_parallel_size: 32
    activation_checkpointing: true

checkpointing:
  checkpoint_dir: results/pretrain-qwen3-235b-a22b-16n4g-fsdp2ep32-mxfp8-gb200

logger:
  log_dir: logs/pretrain-qwen3-235b-a22b-16n4g-fsdp2ep32-mxfp8-gb200

cluster:
  num_nodes: 16
  gpus_per_node: 4
  gpu_type: GB200
