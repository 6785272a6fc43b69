"""These tests cover MXFP8's rounding, and the kernel, FP8 and CUDA graph settings we refuse."""

import importlib.util
import math
from types import SimpleNamespace

import pytest
import torch

from fixtures import tiny
from nemo_rl.config.load import QUICK_START, load_config
from nemo_rl.config.policy import PolicyConfig
from nemo_rl.errors import UserError
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.kernels import mxfp8, te
from nemo_rl.kernels.attention import Segments
from nemo_rl.kernels.grouped import aligned_groups
from nemo_rl.plan.planning import make_plan
from nemo_rl.plan.precision import _has_fusable_experts, check_for_model, check_for_run
from tests.plans import plan_of, plan_offline_with_cached_shapes

MXFP8 = "policy.fp8_cfg={enabled: true, recipe: mxfp8}"
FUSED = (
    "policy.backend.te_op_fuser=true",
    "policy.backend.glu_interleave_size=32",
    "policy.dtensor_cfg.env_vars.NVTE_CUTEDSL_FUSED_GROUPED_MLP=1",
    "policy.backend.experts=te",
    MXFP8,
)


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    plan_offline_with_cached_shapes(monkeypatch)


def rounded(values):
    return mxfp8.dequantize(*mxfp8.quantize(values), values.dtype)


def test_a_value_keeps_three_bits_and_each_block_has_its_own_scale():
    values = torch.zeros(96)
    values[[0, 1, 2, 32, 33]] = torch.tensor([500, 1.3, 1e-4, 1.3 * 2**-40, -1.07 * 2**-40])
    # 500 is past E4M3's 448, and is not clipped. The last block is zero.
    expected = torch.zeros(96)
    expected[[0, 1, 32, 33]] = torch.tensor([512, 1.25, 1.25 * 2**-40, -1.125 * 2**-40])
    assert torch.equal(rounded(values), expected)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_rounding_hides_no_value_that_is_not_finite(value):
    assert not rounded(torch.tensor([value] + [1.0] * 31)).isfinite().all()


def test_all_three_matmuls_round_both_operands():
    """1.3 becomes 1.25, and 1.07 becomes 1.125."""
    rows, weight = (torch.full(shape, 1.3, requires_grad=True) for shape in ((3, 40), (5, 40)))
    output = mxfp8.linear(rows, weight)
    output.backward(torch.full_like(output, 1.07))
    found = [tensor.unique().item() for tensor in (output, rows.grad, weight.grad)]
    assert found == [40 * 1.25 * 1.25, 5 * 1.125 * 1.25, 3 * 1.125 * 1.25]


def test_aligned_groups_keep_their_rows_and_account_for_every_row_of_padding():
    random = torch.Generator().manual_seed(0)
    for _ in range(100):
        counts = torch.randint(10, (4,), generator=random)
        rows = torch.rand(counts.sum(), 2, generator=random)
        padded, sizes, places = aligned_groups(rows, counts, 4)
        assert torch.equal(padded[places], rows) and not (sizes % 4).any()
        groups = zip(padded.split(sizes.tolist()), rows.split(counts.tolist()), strict=True)
        for group, own in groups:
            assert torch.equal(group[: len(own)], own) and not group[len(own) :].any()


@pytest.mark.parametrize("left_out", range(len(FUSED)))
def test_a_part_of_the_fused_mlps_settings_is_refused_and_the_rest_named(left_out):
    assert load_config(QUICK_START, FUSED).policy.backend.te_op_fuser
    missing = FUSED[left_out].removeprefix("policy.").partition("=")[0]
    with pytest.raises(UserError, match=f"and needs {missing}"):
        load_config(QUICK_START, FUSED[:left_out] + FUSED[left_out + 1 :])


@pytest.mark.parametrize(
    ("recipe", "overrides", "message"),
    [
        ("grpo-gpt-oss*", ["policy.backend.attn=te"], "which has attention sinks"),
        ("grpo-gemma2*", ["policy.cuda_graph_scope=[attn]"], "no CUDA graph can capture"),
        ("grpo-smollm2*", [MXFP8], "on H100: its recipes are tensorwise and blockwise"),
        ("grpo-smollm2*", [MXFP8, "cluster.gpu_type=A100"], "on A100: it has no FP8"),
        ("grpo-smollm2*", ["policy.fp8_cfg={enabled: true, emulate: true}"], "set recipe=mxfp8"),
        ("grpo-smollm2*", [MXFP8, "policy.fp8_cfg.num_last_layers_in_bf16=32"], "has only 32"),
        ("grpo-smollm2*", ["policy={precision: float32, backend: {attn: te}}"], "needs precision"),
        ("grpo-smollm2*", ["policy.cuda_graph_scope=moe_router"], "has no experts"),
        ("grpo-smollm2*", ["policy.cuda_graph_scope=[mlp]"], "'attn', 'moe_router' or"),
        ("grpo-smollm2*", ["policy.generation.vllm_cfg.precision=fp8"], "importance_sampling"),
        ("sft-qwen3.5*", ["policy.backend.gdn=cudnn", "cluster.gpu_type=A100"], "GPU, not A100"),
        ("grpo-nanov3*", FUSED, "needs SwiGLU experts"),
    ],
)
def test_what_cannot_run_is_refused_by_the_plan(recipe, overrides, message):
    with pytest.raises(UserError, match=message):
        plan_of(recipe, *overrides)


@pytest.mark.parametrize("override", ["policy.fp8_cfg.emulate=true", "cluster.gpu_type=GB200"])
def test_mxfp8_is_planned_for_blackwell_or_emulated_anywhere(override):
    assert not plan_of("grpo-smollm2*", MXFP8, override).problems


def test_attention_is_captured_under_context_parallelism_too():
    overrides = "policy.cuda_graph_scope=[attn]", "policy.dtensor_cfg.context_parallel_size=2"
    assert not plan_of("grpo-nanov3*", *overrides).problems


def test_graphs_of_attention_are_refused_if_tp_puts_a_collective_in_it(tmp_path):
    tiny.model_config("minimax_m2").save_pretrained(tmp_path)
    model = ModelConfig.read(tmp_path, {})
    graphed = {"model_name": "model", "cuda_graph_scope": ["attn"]}
    check_for_model(PolicyConfig(**graphed), model)
    with pytest.raises(UserError, match="need an all-reduce"):
        check_for_model(PolicyConfig(**graphed, dtensor_cfg={"tensor_parallel_size": 2}), model)


def test_mixtrals_experts_can_be_fused_though_their_width_has_another_key(tmp_path):
    tiny.model_config("mixtral", hidden_size=256, intermediate_size=512).save_pretrained(tmp_path)
    assert _has_fusable_experts(ModelConfig.read(tmp_path, {}))


def test_a_model_of_no_declared_family_keeps_the_torch_backend(tmp_path):
    tiny.model_config("phi3").save_pretrained(tmp_path)
    overrides = [f"policy.model_name={tmp_path}", "policy.backend.linear=te"]
    with pytest.raises(UserError, match="needs a declared family"):
        make_plan(load_config(QUICK_START, overrides))


@pytest.mark.parametrize(
    ("override", "device", "message"),
    [
        ("policy.backend.rms_norm=te", "cuda", "3rdparty/transformer_engine/install.sh"),
        ("policy.fp8_cfg.enabled=true", "cuda", "3rdparty/transformer_engine/install.sh"),
        (MXFP8, "cpu", "on a CPU: it has no FP8. .*emulate=true"),
    ],
)
def test_a_run_names_what_it_lacks(monkeypatch, override, device, message):
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    with pytest.raises(UserError, match=message):
        check_for_run(load_config(QUICK_START, [override]).policy, device)


def test_attention_is_refused_on_an_older_cudnn(monkeypatch):
    library = SimpleNamespace(pytorch=SimpleNamespace(get_cudnn_version=lambda: (9, 14, 0)))
    monkeypatch.setattr(te, "_library", lambda: library)
    states = torch.zeros(3, 4, 2, 256)
    with pytest.raises(UserError, match=r"has loaded 9\.14, whose gradients may be wrong"):
        te.attention(*states, Segments([4], [4], torch.arange(4)), 1.0, None)


def test_fp8_keys_that_do_nothing_are_named():
    config = load_config(QUICK_START, ["policy.fp8_cfg.recipe=blockwise"])
    assert config.idle_keys == ["policy.fp8_cfg.recipe"]
