"""The estimates of arithmetic and memory, against counts for stock transformers."""

import re

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from fixtures import tiny
from nemo_rl.batch.packing import pack
from nemo_rl.models.causal_lm import CausalLM
from tests.oracle import batch_of

TOKENS = 64
CPU = torch.device("cpu")
# Multiplications for each token, but for those of matrices. Attention has 4 heads of 32, and a
# query is multiplied with each key that it sees, and then with each value.
FULL = 2 * 4 * 32 * (TOKENS + 1) / 2
WINDOW_OF_4 = 2 * 4 * 32 * (1 + 2 + 3 + 4 * (TOKENS - 3)) / TOKENS
RECURRENT = 2 * 4 * 16 * 32 + 4 * (2 * 2 * 16 + 4 * 32)  # A write, a read, and four taps.


@pytest.mark.parametrize(
    ("family", "mixing"),
    [
        ("llama", 2 * FULL),
        ("gemma3_text", WINDOW_OF_4 + FULL),
        ("qwen3_moe", 2 * FULL),
        ("qwen3_5_moe", RECURRENT + FULL),
        ("qwen3_next", RECURRENT + FULL),
        ("qwen2_5_vl", FULL),  # Its two blocks have heads of half the size.
        ("qwen3_vl", 3 * FULL),
        ("glm4_moe", 2 * FULL),
        ("gemma4", WINDOW_OF_4 + FULL * 512 / 32),
        ("glm4", 2 * FULL),
        ("minimax_m2", 2 * FULL),
        ("mixtral", 2 * FULL),
        ("deepseek_v3", 2 * FULL * (32 + 16) / (32 + 32)),
        ("gpt_oss", WINDOW_OF_4 + FULL),
        ("nemotron_h", RECURRENT + FULL),
    ],
)
def test_only_chosen_experts_and_visible_keys_count(family, mixing):
    config, batch = tiny.model_config(family), batch_of([(1, TOKENS)])
    hf_model = tiny.from_config(config, experts_implementation="eager")
    with FlopCounterMode(display=False) as counter:
        hf_model(batch.tokens[None, :-1].long(), use_cache=False)
    counts = counter.get_flop_counts()["Global"]
    matrices = counts[torch.ops.aten.mm] + counts.get(torch.ops.aten.addmm, 0)
    ours = CausalLM(config).costs.training_flops(pack(*batch.samples(), CPU))
    assert ours == 3 * (matrices + 2 * mixing * TOKENS)


@pytest.mark.parametrize(
    ("family", "window"), [("mistral", 4), ("mixtral", 4), ("phi3", 4), ("llama", None)]
)
def test_a_window_in_the_config_counts_if_the_model_uses_it(family, window):
    assert CausalLM(tiny.model_config(family, sliding_window=4)).costs.windows == [window] * 2


def test_a_shared_prompt_counts_once():
    costs = CausalLM(tiny.model_config("llama")).costs
    sample, mask = torch.arange(TOKENS + 1) % 50, torch.arange(TOKENS + 1) > 32
    once, shared = (costs.training_flops(pack([sample] * n, [mask] * n, CPU)) for n in (1, 2))
    prompt = costs.training_flops(pack([sample[:33]], [mask[:33]], CPU))
    assert shared == 2 * once - prompt


@pytest.mark.parametrize(
    "family", ["llama", "qwen3_moe", "qwen3_5_moe_text", "qwen3_next", "nemotron_h", "deepseek_v3"]
)
def test_what_a_generator_holds(family):
    config = tiny.model_config(family)
    hf_model, costs = tiny.from_config(config), CausalLM(config).costs
    assert costs.parameters == hf_model.num_parameters() - config.hidden_size  # But the last norm.
    layers = hf_model(torch.arange(10)[None], use_cache=True).cache.layers
    cached = [layer for layer in layers if getattr(layer, "keys", None) is not None]
    assert 10 * costs.cached_per_token == sum(
        layer.keys.numel() + layer.values.numel() for layer in cached
    )


def test_a_towers_windows_count_only_the_keys_in_them():
    config = tiny.model_config("qwen2_5_vl")
    visual = tiny.from_config(config, attn_implementation="eager").model.visual
    with FlopCounterMode(display=False) as counter:
        visual(torch.zeros(96, 96), torch.tensor([[1, 8, 12]]))
    counts = counter.get_flop_counts().items()
    in_blocks = sum(sum(it.values()) for name, it in counts if re.search(r"blocks\.\d+$", name))
    assert CausalLM(config, tower="frozen").costs.tower.flops(24) == in_blocks
