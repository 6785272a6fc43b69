"""A key that the trainer or vLLM would not follow is refused with a way out that works."""

import logging

import pytest

from fixtures import tiny
from nemo_rl.config.load import load_config
from nemo_rl.config.policy import PolicyConfig
from nemo_rl.errors import UserError
from nemo_rl.hf.config_keys import training_settings
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.models.families import tower_of
from nemo_rl.plan.checks import check_model
from nemo_rl.plan.planning import make_plan
from nemo_rl.run import generation

POLICY = PolicyConfig(model_name="model", max_total_sequence_length=32)
WINDOW = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}
MIXED = ["full_attention", "sliding_attention"]
ROPE = "rope_parameters"
YARN = {f"{ROPE}.rope_type": "yarn", f"{ROPE}.factor": 8.0}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def raw_with(family, changes):
    """Return a tiny model's config.json, with `changes` at their dotted paths."""
    raw = tiny.model_config(family).to_dict()
    for path, value in changes.items():
        *sections, key = path.split(".")
        section = raw
        for name in sections:
            section = section[name]
        section[key] = value
    return raw


def suggested_overrides(config_file, refusal):
    """Return what a command line makes of the last word of the `refusal`."""
    return load_config(config_file, [str(refusal.value).split()[-1]]).policy.hf_config_overrides


def opened(raw, overrides):
    model = ModelConfig.of(raw, overrides, "model")
    return model.with_tower(frozen=False) if tower_of(model.parsed) else model


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("minimax_m2", "attn_type_list", [0, 1]),
        slow("gemma3", "logit_scale", 0.5),
        slow("qwen3_5", "text_config.attn_output_gate", False),
        slow("deepseek_v3", "scoring_func", "softmax"),
    ],
)
def test_a_key_that_transformers_ignores_is_refused(config_file, family, key, value):
    raw = raw_with(family, {key: value})
    with pytest.raises(UserError, match=f"sets {key.removeprefix('text_config.')}=") as refusal:
        ModelConfig.of(raw, {}, "model")
    ModelConfig.of(raw, suggested_overrides(config_file, refusal), "model")


@pytest.mark.parametrize(
    "settings", [{"chunk_size": 16}, {"chunk_size": 64, "original_max_position_embeddings": 16}]
)
def test_dual_chunk_attention_is_refused_where_it_is_not_ordinary(config_file, settings):
    raw = raw_with("llama", {"dual_chunk_attention_config": settings | {"local_size": 4}})
    model = ModelConfig.of(raw, {}, "model")
    check_model(model, load_config(config_file, ["policy.max_total_sequence_length=16"]))
    longer = load_config(config_file, ["policy.max_total_sequence_length=17"])
    with pytest.raises(UserError, match=r"16 tokens .* dual_chunk_attention_config") as refusal:
        check_model(model, longer)
    check_model(ModelConfig.of(raw, suggested_overrides(config_file, refusal), "model"), longer)


@pytest.mark.parametrize(
    ("family", "key", "value", "others"),
    [
        ("gpt_oss", "swiglu_limit", 5.0, {}),
        slow("gpt_oss", "swiglu_alpha", 1.0, {}),
        slow("gpt_oss", "rms_norm_eps", 1e-6, {}),
        slow("gpt_oss", "attention_bias", False, {}),
        slow("gpt_oss", "layer_types", MIXED, {}),
        slow("gpt_oss", f"{ROPE}.rope_type", "linear", {}),
        slow("gpt_oss", f"{ROPE}.attention_factor", 1.0, {}),
        slow("gpt_oss", f"{ROPE}.mscale_all_dim", 1.0, {f"{ROPE}.mscale": 1.0}),
        slow("deepseek_v3", "rope_interleave", False, {}),
        slow("glm4_moe_lite", "rope_interleave", False, {}),
        slow("deepseek_v3", "attention_bias", True, {}),
        slow("deepseek_v3", f"{ROPE}.rope_type", "linear", {}),
        slow("deepseek_v3", f"{ROPE}.attention_factor", 1.5, {}),
        slow("deepseek_v3", f"{ROPE}.truncate", False, {}),
        slow("deepseek_v3", f"{ROPE}.mscale", 0.7, {f"{ROPE}.mscale_all_dim": 0}),
        slow("glm4_moe_lite", f"{ROPE}.mscale_all_dim", 0.7, YARN),
        slow("mixtral", "hidden_act", "gelu", {}),
        slow("minimax_m2", "hidden_act", "gelu", {}),
        slow("qwen3_moe", "hidden_act", "gelu", {}),
        slow("qwen3_vl_moe", "text_config.hidden_act", "gelu", {}),
        slow("gemma4", "text_config.hidden_activation", "silu", {}),
        slow("gemma4_text", "num_experts", 8, {}),
        slow("nemotron_h", "time_step_limit", [0.0, 0.1], {}),
        slow("nemotron_h", "mlp_hidden_act", "silu", {}),
        slow("nemotron_h", "mlp_bias", True, {}),
        slow("qwen3_next", "attention_bias", True, {}),
        slow("qwen3_5", "text_config.attention_bias", True, {}),
        slow("qwen3", "layer_types", MIXED, WINDOW),
        slow("llama", "sliding_window", 31, {"use_sliding_window": False}),
        slow("glm4_moe", "sliding_window", 31, {}),
        *(
            slow(family, key, value, {})
            for family in ("qwen2_5_vl", "qwen3_vl", "qwen3_5")
            for key, value in ((f"vision_config.{ROPE}.rope_theta", 50.0), ("rms_norm_eps", 0.1))
        ),
    ],
)
def test_what_vllm_would_compute_otherwise_is_refused(config_file, family, key, value, others):
    raw = raw_with(family, {key: value} | others)
    model = opened(raw, {})
    with pytest.raises(UserError, match=f"has {key.removeprefix('text_config.')}=") as refusal:
        model.check_for_vllm(POLICY)
    opened(raw, suggested_overrides(config_file, refusal)).check_for_vllm(POLICY)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {}) for family in tiny.FAMILIES),
        ("qwen3", WINDOW | {"sliding_window": 32, "layer_types": MIXED}),
        ("qwen3", WINDOW | {"layer_types": ["sliding_attention"] * 2}),
        ("glm4_moe", {"sliding_window": 32}),
        ("minimax_m2", {"attn_type_list": [1] * 62}),
        ("qwen3_vl", {f"vision_config.{ROPE}.rope_theta": 50.0}),  # The run has no images.
    ],
)
def test_vllm_takes_what_it_computes_as_the_trainer_does(family, changes):
    ModelConfig.of(raw_with(family, changes), {}, "model").check_for_vllm(POLICY)


def test_only_a_run_with_vllm_is_refused_for_it(tmp_path, monkeypatch):
    folder = tiny.save_model(tmp_path / "model", sliding_window=8, use_sliding_window=False)
    config = load_config(tiny.write_config(tmp_path, folder))
    assert generation.read_generation_inputs(config)[1].backend == "transformers"
    monkeypatch.setattr(generation, "choose_backend", lambda *_: "vllm")
    with pytest.raises(UserError, match=r"sliding_window=8, from which vLLM"):
        generation.read_generation_inputs(config)
    with pytest.raises(UserError, match=r"sliding_window=8, from which vLLM"):
        make_plan(
            load_config(tiny.write_config(tmp_path, folder), ["policy.generation.backend=vllm"])
        )


@pytest.mark.parametrize("rate", [0.0, 0.1])
def test_a_run_names_the_dropout_that_it_ignores(config_file, caplog, monkeypatch, rate):
    monkeypatch.setattr(logging.getLogger("nemo_rl"), "propagate", True)
    config = load_config(config_file, [f"policy.hf_config_overrides.attention_dropout={rate}"])
    with caplog.at_level(logging.INFO, "nemo_rl"):
        generation.read_generation_inputs(config)
    line = f"Training ignores attention_dropout={rate} in the model's config."
    assert {it for it in caplog.messages if "ignores" in it} == ({line} if rate else set())


def test_settings_for_training_are_found_in_the_parts_that_run():
    text = {"router_jitter_noise": 0.01, "router_aux_loss_coef": 0.02, "resid_pdrop": 0.1}
    raw = {
        "text_config": text | {"hidden_dropout": 0.0, "bias_dropout_fusion": True},
        "vision_config": {"attention_dropout": 0.3},
    }
    assert training_settings(raw, with_tower=False) == text
    with_tower = text | {"vision_config.attention_dropout": 0.3}
    assert training_settings(raw, with_tower=True) == with_tower
