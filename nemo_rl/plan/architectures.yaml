# These are the shapes of the models that the shipped configs name, so that planning them needs no
# hub. Each entry has only those settings of transformers' config that decide the text model's size.
# If transformers cannot build the text model alone, the entry has the vision tower's too.

google/gemma-3-1b-it:
  model_type: gemma3_text
  vocab_size: 262144
  hidden_size: 1152
  intermediate_size: 6912
  num_hidden_layers: 26
  num_attention_heads: 4
  num_key_value_heads: 1
  head_dim: 256
  sliding_window: 512
  max_position_embeddings: 32768

google/gemma-3-27b-it:
  model_type: gemma3_text
  vocab_size: 262208
  hidden_size: 5376
  intermediate_size: 21504
  num_hidden_layers: 62
  num_attention_heads: 32
  num_key_value_heads: 16
  head_dim: 128
  sliding_window: 1024
  max_position_embeddings: 131072

Qwen/Qwen3.5-35B-A3B-Base: &qwen3_5
  model_type: qwen3_5_moe_text
  vocab_size: 248320
  hidden_size: 2048
  num_hidden_layers: 40
  num_attention_heads: 16
  num_key_value_heads: 2
  head_dim: 256
  linear_num_key_heads: 16
  linear_num_value_heads: 32
  num_experts: 256
  num_experts_per_tok: 8
  moe_intermediate_size: 512
  shared_expert_intermediate_size: 512
  max_position_embeddings: 262144

Qwen/Qwen3.5-35B-A3B: *qwen3_5

Qwen/Qwen3-Next-80B-A3B-Instruct:
  model_type: qwen3_next
  vocab_size: 151936
  hidden_size: 2048
  num_hidden_layers: 48
  num_attention_heads: 16
  num_key_value_heads: 2
  head_dim: 256
  linear_num_key_heads: 16
  linear_num_value_heads: 32
  num_experts: 512
  num_experts_per_tok: 10
  moe_intermediate_size: 512
  shared_expert_intermediate_size: 512
  max_position_embeddings: 262144

Qwen/Qwen3-235B-A22B:
  model_type: qwen3_moe
  vocab_size: 151936
  hidden_size: 4096
  num_hidden_layers: 94
  num_attention_heads: 64
  num_key_value_heads: 4
  head_dim: 128
  num_experts: 128
  num_experts_per_tok: 8
  moe_intermediate_size: 1536
  max_position_embeddings: 40960

Qwen/Qwen2.5-VL-7B-Instruct:
  model_type: qwen2_5_vl
  text_config:
    vocab_size: 152064
    hidden_size: 3584
    intermediate_size: 18944
    num_hidden_layers: 28
    num_attention_heads: 28
    num_key_value_heads: 4
    max_position_embeddings: 128000
  vision_config:
    hidden_size: 1280
    intermediate_size: 3420
    depth: 32
    out_hidden_size: 3584

Qwen/Qwen3-VL-8B-Instruct:
  model_type: qwen3_vl
  text_config:
    vocab_size: 151936
    hidden_size: 4096
    intermediate_size: 12288
    num_hidden_layers: 36
    num_attention_heads: 32
    num_key_value_heads: 8
    max_position_embeddings: 262144
  vision_config:
    hidden_size: 1152
    intermediate_size: 4304
    depth: 27
    out_hidden_size: 4096

Qwen/Qwen3-VL-30B-A3B-Instruct:
  model_type: qwen3_vl_moe
  tie_word_embeddings: false
  text_config:
    vocab_size: 151936
    hidden_size: 2048
    num_hidden_layers: 48
    num_attention_heads: 32
    num_key_value_heads: 4
    head_dim: 128
    num_experts: 128
    num_experts_per_tok: 8
    moe_intermediate_size: 768
    max_position_embeddings: 262144
  vision_config:
    hidden_size: 1152
    intermediate_size: 4304
    depth: 27
    out_hidden_size: 2048

zai-org/GLM-4-9B-0414:
  model_type: glm4
  vocab_size: 151552
  hidden_size: 4096
  intermediate_size: 13696
  num_hidden_layers: 40
  num_attention_heads: 32
  num_key_value_heads: 2
  max_position_embeddings: 32768

MiniMaxAI/MiniMax-M2.7:
  model_type: minimax_m2
  vocab_size: 200064
  hidden_size: 3072
  intermediate_size: 1536
  num_hidden_layers: 62
  num_attention_heads: 48
  num_key_value_heads: 8
  head_dim: 128
  rotary_dim: 64
  num_local_experts: 256
  num_experts_per_tok: 8
  max_position_embeddings: 204800

zai-org/GLM-4.5-Air:
  model_type: glm4_moe
  vocab_size: 151552
  hidden_size: 4096
  intermediate_size: 10944
  num_hidden_layers: 46
  num_attention_heads: 96
  num_key_value_heads: 8
  head_dim: 128
  attention_bias: true
  first_k_dense_replace: 1
  n_routed_experts: 128
  num_experts_per_tok: 8
  moe_intermediate_size: 1408
  max_position_embeddings: 131072

mistralai/Mistral-7B-Instruct-v0.3: &mistral
  model_type: mistral
  vocab_size: 32768
  hidden_size: 4096
  intermediate_size: 14336
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: 8
  sliding_window: null
  max_position_embeddings: 32768

mistralai/Mixtral-8x7B-Instruct-v0.1:
  <<: *mistral
  model_type: mixtral
  vocab_size: 32000
  num_local_experts: 8
  num_experts_per_tok: 2

openai/gpt-oss-20b:
  model_type: gpt_oss
  vocab_size: 201088
  hidden_size: 2880
  intermediate_size: 2880
  num_hidden_layers: 24
  num_attention_heads: 64
  num_key_value_heads: 8
  head_dim: 64
  sliding_window: 128
  num_local_experts: 32
  num_experts_per_tok: 4
  max_position_embeddings: 131072

deepseek-ai/DeepSeek-V3:
  model_type: deepseek_v3
  vocab_size: 129280
  hidden_size: 7168
  intermediate_size: 18432
  num_hidden_layers: 61
  num_attention_heads: 128
  num_key_value_heads: 128
  q_lora_rank: 1536
  kv_lora_rank: 512
  qk_nope_head_dim: 128
  qk_rope_head_dim: 64
  v_head_dim: 128
  first_k_dense_replace: 3
  n_routed_experts: 256
  num_experts_per_tok: 8
  moe_intermediate_size: 2048
  max_position_embeddings: 163840

zai-org/GLM-4.7-Flash:
  model_type: glm4_moe_lite
  vocab_size: 154880
  hidden_size: 2048
  intermediate_size: 10240
  num_hidden_layers: 47
  num_attention_heads: 20
  num_key_value_heads: 20
  q_lora_rank: 768
  kv_lora_rank: 512
  qk_nope_head_dim: 192
  qk_rope_head_dim: 64
  v_head_dim: 256
  n_routed_experts: 64
  num_experts_per_tok: 4
  moe_intermediate_size: 1536
  max_position_embeddings: 202752

google/gemma-2-2b-it:
  model_type: gemma2
  vocab_size: 256000
  hidden_size: 2304
  intermediate_size: 9216
  num_hidden_layers: 26
  num_attention_heads: 8
  num_key_value_heads: 4
  head_dim: 256
  sliding_window: 4096
  max_position_embeddings: 8192

google/gemma-4-26B-A4B-it:
  model_type: gemma4_text
  vocab_size: 262144
  hidden_size: 2816
  hidden_size_per_layer_input: 0
  intermediate_size: 2112
  num_hidden_layers: 30
  num_attention_heads: 16
  num_key_value_heads: 8
  num_global_key_value_heads: 2
  attention_k_eq_v: true
  head_dim: 256
  global_head_dim: 512
  sliding_window: 1024
  enable_moe_block: true
  num_experts: 128
  top_k_experts: 8
  moe_intermediate_size: 704
  final_logit_softcapping: 30.0
  max_position_embeddings: 262144

nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16:
  model_type: nemotron_h
  vocab_size: 131072
  hidden_size: 2688
  hybrid_override_pattern: MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME
  num_attention_heads: 32
  num_key_value_heads: 2
  head_dim: 128
  mamba_num_heads: 64
  n_routed_experts: 128
  num_experts_per_tok: 6
  moe_intermediate_size: 1856
  moe_shared_expert_intermediate_size: 3712
  intermediate_size: 1856
  max_position_embeddings: 262144

HuggingFaceTB/SmolLM2-360M-Instruct:
  model_type: llama
  vocab_size: 49152
  hidden_size: 960
  intermediate_size: 2560
  num_hidden_layers: 32
  num_attention_heads: 15
  num_key_value_heads: 5
  tie_word_embeddings: true
  max_position_embeddings: 8192
