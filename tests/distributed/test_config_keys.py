"""Every key of a family's config is followed as transformers follows it, or is refused by name.

The keys are those of transformers' config class, and those that only vLLM's model reads. A release
of transformers that adds a key fails here, until the key is put into one of these tables.
"""

import copy
import json
import re

import pytest
import torch
import transformers

from fixtures import tiny
from nemo_rl.cli import main
from nemo_rl.cluster import local_ranks
from nemo_rl.errors import UserError
from nemo_rl.hf import stock
from nemo_rl.hf.model_config import ModelConfig
from tests.distributed import ranks  # noqa: F401 (It makes the ranks start quickly.)

# These are sizes and lists of layers, which the tiny models and check-model's shrinking change.
SHAPES = re.compile(
    r".*(_size|_dim|_heads|_rank|_experts|_layers|layer_types|block_type)|n_groups|per_layer_config"
    r"|num_experts_per_tok|max_position_embeddings|vocab_size_per_layer_input"
)
WITHOUT_EFFECT = {
    "the model runs without noise": "attention_dropout hidden_dropout router_jitter_noise",
    "policy.router_aux_loss_coef sets that loss": "router_aux_loss_coef",
    "it is for initialization": "initializer_range rescale_prenorm_residual time_step_min "
    "time_step_max time_step_floor",
    "it is for generation": "use_cache bos_token_id eos_token_id num_logits_to_keep "
    "mamba_ssm_cache_dtype",
    "it changes only rounding or speed": "pretraining_tp use_mamba_kernels residual_in_fp32 "
    "moe_shared_expert_overlap",
    "other keys take its place": "expand _sliding_window_pattern",
    "it needs num_kv_shared_layers, which is refused": "use_double_wide_mlp",
}
# A key that is true or false is inverted, and any other gets its value here.
OTHER_VALUES = {
    "hidden_act": "gelu",
    "hidden_activation": "silu",
    "mlp_hidden_act": "silu",
    "mamba_hidden_act": "gelu",
    "rms_norm_eps": 0.01,
    "layer_norm_epsilon": 0.01,
    "pad_token_id": 5,
    "sliding_window": 3,
    "query_pre_attn_scalar": 7,
    "attn_logit_softcapping": 0.3,
    "final_logit_softcapping": 0.7,
    "use_bidirectional_attention": True,
    "hidden_size_per_layer_input": 8,
    "num_kv_shared_layers": 2,
    "decoder_sparse_step": 2,
    "mlp_only_layers": [0],
    "first_k_dense_replace": 0,
    "n_shared_experts": 2,
    "routed_scaling_factor": 1.7,
    "n_group": 4,
    "topk_group": 2,
    "moe_latent_size": 16,
    "swiglu_alpha": 1.0,
    "swiglu_limit": 0.2,
    "conv_kernel": 3,
    "linear_conv_kernel_dim": 3,
    "time_step_limit": [0.2, 0.3],
    # transformers' config classes have none of the rest.
    "logit_scale": 0.5,
    "llama_4_scaling": {"beta": 0.1},
    "shared_expert_intermediate_size": 16,
    "output_gate_type": "sigmoid",
    "scoring_func": "softmax",
    "topk_method": "greedy",
    "moe_layer_freq": 2,
    "index_topk": 8,
    **dict.fromkeys(("bias", "qkv_bias", "attention_bias", "mlp_bias", "layer_scale"), True),
    **dict.fromkeys(("ada_rms_norm_t_cond", "use_sliding_window"), True),
    **dict.fromkeys(("attn_output_gate", "qk_norm", "norm_topk_prob", "use_routing_bias"), False),
}
_GATED = "attn_output_gate output_gate_type layer_scale qkv_bias"
_ROUTER = "scoring_func topk_method moe_layer_freq index_topk llama_4_scaling"
READ_BY_VLLM = {
    "llama": "qkv_bias logit_scale sliding_window",
    "mistral": "attention_bias mlp_bias bias qkv_bias logit_scale llama_4_scaling "
    "ada_rms_norm_t_cond",
    "qwen3": "qk_norm",
    "qwen3_moe": "shared_expert_intermediate_size",
    "qwen3_vl": "qk_norm use_sliding_window",
    "qwen3_vl_moe": "norm_topk_prob shared_expert_intermediate_size use_sliding_window",
    "gemma4": "attn_logit_softcapping",
    "qwen3_5": _GATED,
    "qwen3_5_moe": f"{_GATED} norm_topk_prob mlp_only_layers decoder_sparse_step",
    "qwen3_next": _GATED,
    "minimax_m2": "attention_bias scoring_func use_routing_bias",
    "deepseek_v3": _ROUTER,
    "glm4_moe_lite": f"{_ROUTER} first_k_dense_replace",
}
# These keys have an effect only together with others, or take other values in these families.
_WINDOW = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}
_GROUPS = {"n_group": 4, "topk_group": 2}
TOGETHER = {
    **{
        (family, key): _WINDOW for family in ("qwen3", "qwen3_moe", "qwen2_5_vl") for key in _WINDOW
    },
    **{(family, key): _GROUPS for family in tiny.WITH_EXPERTS for key in _GROUPS},
    ("llama", "qkv_bias"): {"qkv_bias": False},
    ("qwen3_vl_moe", "sliding_window"): None,  # It needs use_sliding_window, which is refused.
    ("nemotron_h", "pad_token_id"): None,  # Its embedding treats that token like any other.
    ("qwen3_moe", "mlp_only_layers"): {"mlp_only_layers": [1]},
    ("qwen3_moe", "decoder_sparse_step"): {"decoder_sparse_step": 3, "num_hidden_layers": 3},
    ("gemma4", "use_bidirectional_attention"): {"use_bidirectional_attention": "all"},
    ("gemma4_text", "use_bidirectional_attention"): {"use_bidirectional_attention": "all"},
    ("gemma4_text", "attention_k_eq_v"): {
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 2,
    },
    ("gemma4_text", "enable_moe_block"): tiny.FAMILIES["gemma4"],
}
_ORIGINAL = {"original_max_position_embeddings": 16}
ROTARY_CHANGES = [
    {"partial_rotary_factor": 0.75},
    {"rope_theta": 50.0},
    {"rope_type": "linear", "factor": 2.0},
    {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1, "high_freq_factor": 4} | _ORIGINAL,
    {"rope_type": "yarn", "factor": 32.0} | _ORIGINAL,
]


def config_with(family, changes):
    config = tiny.model_config(family, **changes)
    config.tie_word_embeddings = changes.get("tie_word_embeddings", config.tie_word_embeddings)
    return config


def changes_of(family):
    """Yield each key that may change what the family computes, with a change of it."""
    config = tiny.model_config(family)
    text = config.get_text_config()
    exempt = {
        *" ".join(WITHOUT_EFFECT.values()).split(),
        *transformers.PreTrainedConfig().to_dict(),
    }
    declared = type(text)().to_dict().keys() - exempt
    for key in [*sorted(declared), *READ_BY_VLLM.get(family, "").split()]:
        value = (text.to_dict() | config.to_dict()).get(key)
        if key == "rope_parameters":
            for change in ROTARY_CHANGES:
                rope = copy.deepcopy(text.rope_parameters)
                rope.get("sliding_attention", rope).update(change)
                yield next(iter(change)), {key: rope}
        elif (family, key) in TOGETHER:
            if change := TOGETHER[family, key]:
                yield key, change
        elif isinstance(value, bool):
            yield key, {key: not value}
        elif key in OTHER_VALUES and (key not in declared or not key.endswith("intermediate_size")):
            yield key, {key: OTHER_VALUES[key]}
        else:
            assert SHAPES.fullmatch(key), f"no table says what {key} does"


def outcome_in_transformers(config):
    """Return the names of the model's outputs, its logits and its embedding's gradient."""
    torch.manual_seed(0)
    config._attn_implementation = "eager"
    model = stock.revealing_model(config).eval()
    output = model(torch.arange(24)[None], use_cache=False)
    (gradient,) = torch.autograd.grad(output.logits.sum(), model.get_input_embeddings().weight)
    return list(output), output.logits.tolist(), gradient.tolist()


@pytest.mark.slow
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_key_is_followed_or_refused(family, tmp_path, monkeypatch, capsys):
    unchanged = outcome_in_transformers(config_with(family, {}))
    followed, faults = {}, []
    for key, change in changes_of(family):
        config = config_with(family, change)
        try:
            ModelConfig.of(config.to_dict(), {}, "the model")
        except UserError as error:
            if key not in str(error):
                faults.append(f"{key} is refused by another name: {error}")
            continue
        if outcome_in_transformers(config) == unchanged:
            faults.append(f"{change} is accepted, and changes nothing")
        followed |= change
    assert not faults, "\n".join(faults)

    monkeypatch.setattr(local_ranks, "start_fork_server", lambda _: None)
    (tmp_path / "config.json").write_text(json.dumps(config_with(family, followed).to_dict()))
    has_experts = ModelConfig.read(tmp_path, {}).dimensions.experts
    axes = ["--tp", "2", "--sp", *(["--ep", "2"] if has_experts else [])]
    assert main(["check-model", str(tmp_path), *axes]) == 0, (followed, capsys.readouterr())
