"""A shrunken config keeps what changes a model's math, and still fits the layout."""

import pytest

from nemo_rl.diagnostics.check_model.command import Axes
from nemo_rl.diagnostics.check_model.shrinking import shrink
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.parallel.layout import check_layout
from nemo_rl.plan.shapes import ARCHITECTURES

NEMOTRON = ARCHITECTURES["nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"]
NEMOTRON = NEMOTRON | {"hybrid_override_pattern": "MEMEM*EME"}  # Fewer blocks build sooner.
ONE_RANK = Axes()


def shrunk(config, axes=ONE_RANK):
    return ModelConfig.of(shrink(ModelConfig.of(config, {}, "real"), axes.layout), {}, "small")


def test_it_keeps_the_blocks_up_to_the_last_new_kind():
    assert shrunk(NEMOTRON).text.hybrid_override_pattern == "MEMEM*"
    assert shrunk(ARCHITECTURES["google/gemma-3-1b-it"]).costs.windows == [8] * 5 + [None]
    late_mlp = {"model_type": "qwen3_moe", "num_hidden_layers": 9, "mlp_only_layers": [4]}
    small = shrunk(late_mlp)
    assert small.dimensions.blocks == 5 and small.routed_layers == [0, 1, 2, 3]


def test_it_keeps_rotary_scaling_biases_and_tied_weights():
    rope = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 5e5}
    kept = {"attention_bias": True, "tie_word_embeddings": True, "head_dim": 128}
    text = shrunk({"model_type": "llama", "rope_parameters": rope} | kept).text
    assert text.rope_parameters.items() >= rope.items()
    assert text.to_dict().items() >= kept.items()


def test_a_router_still_chooses_among_groups_and_within_them():
    text = shrunk(NEMOTRON | {"n_group": 4, "topk_group": 1, "routed_scaling_factor": 2.5}).text
    assert (text.n_group, text.topk_group, text.routed_scaling_factor) == (4, 1, 2.5)
    assert text.n_routed_experts // text.n_group > text.num_experts_per_tok > 1


@pytest.mark.parametrize(
    ("real", "axes", "small"),
    [
        ((32, 8), Axes(), (4, 2)),
        ((32, 32), Axes(cp=4), (4, 4)),
        ((4, 1), Axes(tp=2, cp=2), (4, 1)),
        ((32, 2), Axes(tp=8, cp=2), (16, 2)),
        ((40, 10), Axes(tp=5), (10, 5)),
    ],
)
def test_heads_stay_grouped_as_they_were_and_fit_the_layout(real, axes, small):
    sizes = {"num_attention_heads": real[0], "num_key_value_heads": real[1], "hidden_size": 640}
    config = {"model_type": "llama", "num_hidden_layers": 2, "intermediate_size": 640} | sizes
    dimensions = shrunk(config, axes).dimensions
    assert (dimensions.query_heads, dimensions.kv_heads) == small
    check_layout(axes.layout, axes.ranks, dimensions)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (NEMOTRON, Axes(tp=2, cp=2, ep=2, pp=2, sp=True)),
        (ARCHITECTURES["HuggingFaceTB/SmolLM2-360M-Instruct"], Axes(pp=2)),  # It has 15 heads.
        ({"model_type": "phi3", "num_hidden_layers": 2}, Axes(dp=2)),
    ],
)
def test_the_default_is_every_axis_that_the_model_allows(config, expected):
    assert Axes.most_for(ModelConfig.of(config, {}, "model").dimensions) == expected
