"""These tests check how a model's config is overridden, and which models are refused."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from fixtures import tiny
from nemo_rl.errors import UserError
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.hf.pretrained import HfCheckpoint
from nemo_rl.models.causal_lm import CausalLM
from nemo_rl.models.families import FAMILIES

YARN = {"rope_type": "yarn", "factor": 4.0}
ALTERNATING = ["full_attention", "sliding_attention"] * 16
LLAMA = {"model_type": "llama", "num_hidden_layers": 2}
GEMMA3 = {"model_type": "gemma3", "text_config": {"num_hidden_layers": 1}}


@pytest.mark.parametrize(
    "in_file",
    [{"rope_theta": 1e6}, {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}],
    ids=["transformers 4", "transformers 5"],
)
@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"rope_scaling": YARN}, YARN | {"rope_theta": 1e6}),
        ({"rope_parameters": YARN}, YARN | {"rope_theta": 1e6}),
        ({"rope_theta": 5e6}, {"rope_type": "default", "rope_theta": 5e6}),
    ],
)
def test_a_rotary_override_changes_only_what_it_names(tmp_path, in_file, overrides, expected):
    raw = {"model_type": "qwen3", "num_hidden_layers": 1} | in_file
    (tmp_path / "config.json").write_text(json.dumps(raw))
    config = ModelConfig.read(tmp_path, overrides)
    assert config.parsed.rope_parameters.items() >= expected.items()
    assert config.changes == {"rope_parameters": expected}


@pytest.mark.parametrize(
    ("config", "overrides", "cause"),
    [
        (
            {"model_type": "gemma4_text", "per_layer_config": {0: {"intermediate_size": 8}}},
            {},
            "not supported: its intermediate_size differs between layers",
        ),
        (
            {"model_type": "llama4"},
            {},
            "llama4 model, which is not supported: .*chunk of 8192 tokens",
        ),
        ({"model_type": "qwen2_vl"}, {}, "no family declares how to load its text model"),
        ({"model_type": "chatglm", "auto_map": {}}, {}, "chatglm, unknown .*its own repository"),
        ({"model_type": "mistral", "layer_types": ALTERNATING}, {}, "layer_types give some layers"),
        ({"model_type": "mixtral", "layer_types": ALTERNATING, "sliding_window": 8}, {}, "window"),
        ({"model_type": "mistral", "llama_4_scaling": {"beta": 0.1}}, {}, "sets llama_4_scaling"),
        (LLAMA | {"per_layer_config": {"1": {"intermediate_size": 8}}}, {}, "differs between"),
        ({"model_type": ["llama"]}, {}, "unknown to transformers"),
        (LLAMA | {"torch_dtype": "auto"}, {}, "no model can be built .*auto"),
        (LLAMA, {"vocab_size": -1}, "no model can be built .*negative"),
        (LLAMA, {"pad_token_id": 10**6}, "no model can be built .*Padding_idx"),
        (GEMMA3, {"text_config": 3}, "text_config=3 must be a map"),
    ],
)
def test_a_config_that_gives_no_model_is_refused_with_the_cause(config, overrides, cause):
    with pytest.raises(UserError, match=cause):
        ModelConfig.of(config, overrides, "model")


@pytest.mark.parametrize("model_type", ["llama", "phi3"])
def test_a_model_whose_tokens_see_later_ones_is_refused(model_type):
    with pytest.raises(UserError, match="sets is_causal=False"):
        ModelConfig.of(LLAMA | {"model_type": model_type, "is_causal": False}, {}, "model")


@pytest.mark.parametrize("keys", [{"max_position_embeddings": 8}, {"use_sliding_window": False}])
def test_a_llama_may_have_only_a_window_that_hides_nothing(keys):
    in_file = LLAMA | {"sliding_window": 8}
    assert ModelConfig.of(in_file | keys, {}, "model").costs.windows == [None] * 2
    with pytest.raises(UserError, match="sets sliding_window=8"):
        ModelConfig.of(in_file, {}, "model")
    assert ModelConfig.of(in_file, {"sliding_window": None}, "model").costs.windows == [None] * 2


def test_only_the_mtp_blocks_that_glm_declares_may_follow_its_blocks(tmp_path):
    file = tiny.save_model(tmp_path, "glm4_moe") / "model.safetensors"
    save_file(load_file(file) | {"model.layers.2.enorm.weight": torch.ones(64)}, file)
    opened = HfCheckpoint.open(tmp_path, ModelConfig.read(tmp_path, {}))
    assert opened.tensors.keys() - opened.trained.keys() == {"model.layers.2.enorm.weight"}
    with pytest.raises(UserError, match=r"no place for its tensor model\.layers\.2\."):
        HfCheckpoint.open(tmp_path, ModelConfig.read(tmp_path, {"num_nextn_predict_layers": 0}))


@pytest.mark.parametrize(("kind", "window"), [("full_attention", None), ("sliding_attention", 8)])
def test_mistral_takes_layer_types_that_repeat_its_one_window(kind, window):
    in_file = {"model_type": "mistral", "layer_types": [kind] * 32, "sliding_window": window}
    assert ModelConfig.of(in_file, {}, "model").costs.windows == [window] * 32


FLAT_QWEN = {
    "model_type": "qwen2_5_vl",
    "num_hidden_layers": 2,
    "rope_theta": 123.0,
    "rope_scaling": {"type": "mrope", "mrope_section": [32, 16, 16]},
    "tie_word_embeddings": True,
    "vision_config": {"depth": 1},
}


def test_an_override_keeps_the_text_settings_that_a_file_has_at_its_top():
    assert ModelConfig.of(FLAT_QWEN, {}, "model").raw == FLAT_QWEN
    plain = ModelConfig.of(FLAT_QWEN, {}, "model").parsed
    changed = ModelConfig.of(FLAT_QWEN, {"text_config": {"rms_norm_eps": 0.5}}, "model").parsed
    plain.text_config.rms_norm_eps = 0.5
    assert changed.to_dict() == plain.to_dict()
    with pytest.raises(UserError, match="has no key rms_norm_eps"):
        ModelConfig.of(FLAT_QWEN, {"rms_norm_eps": 0.5}, "model")


def test_vllm_is_told_the_multimodal_rotary_settings_that_transformers_assumes():
    def with_rope(**rope):
        text = {"num_hidden_layers": 1, "rope_theta": 123.0, "rope_scaling": rope or None}
        in_file = {"model_type": "qwen3_vl", "text_config": text, "vision_config": {"depth": 1}}
        return ModelConfig.of(in_file, {}, "model")

    model = with_rope()
    assumed = CausalLM(model.parsed).model.rotary_emb.mrope_section
    stated = {"rope_type": "default", "mrope_section": assumed, "mrope_interleaved": True}
    assert assumed == [24, 20, 20]
    assert model.changes["text_config"]["rope_parameters"] == stated | {"rope_theta": 123.0}
    assert with_rope(**stated).changes == {}
    with pytest.raises(UserError, match="mrope_interleaved=False, which transformers ignores"):
        with_rope(**stated | {"mrope_interleaved": False})


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("deepseek_v3", {"scoring_func": "softmax"}, "computes only with scoring_func=sigmoid"),
        ("deepseek_v3", {"moe_layer_freq": 2}, "computes only with moe_layer_freq=1"),
        ("gemma4_text", {"hidden_size_per_layer_input": 8}, "an embedding of its own"),
        ("gemma4_text", {"num_kv_shared_layers": 2}, "keys and values of earlier ones"),
        ("deepseek_v3", {"index_topk": 2048}, "sets index_topk=2048"),
        ("deepseek_v3", {"model_type": "glm_moe_dsa"}, "an indexer picks the 2048 keys"),
    ],
)
def test_a_variant_that_the_trainer_would_compute_otherwise_is_refused(family, changes, reason):
    with pytest.raises(UserError, match=reason):
        ModelConfig.of(tiny.model_config(family).to_dict() | changes, {}, "model")


def test_every_family_has_a_tiny_model():
    """Those are what the tests of gradients, of names and of config keys run."""
    assert FAMILIES.keys() == tiny.FAMILIES.keys()
