"""The layer shapes of the real models, as config settings, and random models that have them."""

import copy

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from tests import tiny

GEMMA3_1B = {
    "model_type": "gemma3_text",
    "vocab_size": 262_144,
    "hidden_size": 1152,
    "intermediate_size": 6912,
    "num_hidden_layers": 26,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "sliding_window": 512,
    "query_pre_attn_scalar": 256,
    "max_position_embeddings": 32_768,
}
GEMMA3_27B = {
    "model_type": "gemma3_text",
    "vocab_size": 262_208,
    "hidden_size": 5376,
    "intermediate_size": 21_504,
    "num_hidden_layers": 62,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "head_dim": 128,
}
QWEN3_5_35B = {
    "model_type": "qwen3_5_moe_text",
    "vocab_size": 248_320,
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "num_experts": 256,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_experts_per_tok": 8,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
    },
}
NEMOTRON_30B = {
    "model_type": "nemotron_h",
    "hidden_size": 2688,
    "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
    "num_key_value_heads": 2,
    "mamba_num_heads": 64,
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
    "intermediate_size": 1856,
    "routed_scaling_factor": 2.5,
    "max_position_embeddings": 262_144,
}

# Cut in depth and in experts, to train on one GPU.
QWEN3_5_SLICE = {
    "model_type": "qwen3_5_moe",
    "text_config": QWEN3_5_35B | {"num_hidden_layers": 4, "num_experts": 64},
    "vision_config": {"depth": 1, "out_hidden_size": 2048},
}
NEMOTRON_SLICE = NEMOTRON_30B | {"hybrid_override_pattern": "MEMEM*E", "n_routed_experts": 32}


def save_random_model(folder, settings, device="cuda"):
    """Its tokens are the numbers up to its vocabulary's size."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**copy.deepcopy(settings))
    with torch.device(device):
        model = tiny.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    del model
    torch.cuda.empty_cache()
    numbers = range(config.get_text_config().vocab_size)
    core = Tokenizer(models.WordLevel({str(number): number for number in numbers}, "3"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(folder)
    return folder
