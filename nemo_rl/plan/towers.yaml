# These settings add the vision tower to the multimodal models of architectures.yaml.

google/gemma-3-27b-it:
  model_type: gemma3
  mm_tokens_per_image: 256
  vision_config:
    hidden_size: 1152
    intermediate_size: 4304
    num_hidden_layers: 27
    num_attention_heads: 16
    image_size: 896
    patch_size: 14
    vision_use_head: false

Qwen/Qwen3.5-35B-A3B-Base: &qwen3_5
  model_type: qwen3_5_moe
  vision_config:
    hidden_size: 1152
    intermediate_size: 4304
    depth: 27
    num_heads: 16
    patch_size: 16
    out_hidden_size: 2048
    num_position_embeddings: 2304

Qwen/Qwen3.5-35B-A3B: *qwen3_5
