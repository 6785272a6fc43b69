"""The layer shapes of the real models, as config settings, and random models that have them."""

import copy

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from nemo_rl.models.families import family_of
from nemo_rl.plan.shapes import ARCHITECTURES
from tests import tiny

GEMMA3_1B = ARCHITECTURES["google/gemma-3-1b-it"]
GEMMA3_27B = ARCHITECTURES["google/gemma-3-27b-it"]
QWEN3_5_35B = ARCHITECTURES["Qwen/Qwen3.5-35B-A3B"] | {
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
    },
}
NEMOTRON_30B = ARCHITECTURES["nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"] | {
    "routed_scaling_factor": 2.5
}

# Cut in depth and in experts, to train on one GPU.
QWEN3_5_SLICE = {
    "model_type": "qwen3_5_moe",
    "text_config": QWEN3_5_35B | {"num_hidden_layers": 4, "num_experts": 64},
    "vision_config": {"depth": 1, "out_hidden_size": 2048},
}
NEMOTRON_SLICE = NEMOTRON_30B | {"hybrid_override_pattern": "MEMEM*E", "n_routed_experts": 32}
# Of no real model: small enough to learn bytes in a minute.
SMALL_MOE = {
    "model_type": "qwen3_moe",
    "vocab_size": 256,
    "hidden_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "num_experts": 16,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 256,
    "norm_topk_prob": True,
}


def save_random_model(folder, settings, device="cuda"):
    """Its tokens are the numbers up to its vocabulary's size."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**copy.deepcopy(settings))
    with torch.device(device):
        model = tiny.from_config(config, dtype=torch.bfloat16)
    for name, weight in model.named_parameters():
        if name.endswith(family_of(config.model_type).float32_weights):
            weight.data = weight.data.float()  # As the real checkpoints hold them.
    model.save_pretrained(folder)
    del model
    torch.cuda.empty_cache()
    numbers = range(config.get_text_config().vocab_size)
    core = Tokenizer(models.WordLevel({str(number): number for number in numbers}, "3"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(folder)
    return folder
