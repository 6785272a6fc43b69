"""Our side of Transformer Engine and of CUDA graphs, with exact stand-ins for what needs a GPU."""

import pytest
import torch
from torch._dynamo.utils import counters

from fixtures import tiny
from nemo_rl.kernels import cuda_graphs, selection
from nemo_rl.models.families import family_of
from nemo_rl.policy.trainer import Trainer
from nemo_rl.sampling import Sampling
from tests import graphs_on_cpu, te_on_cpu
from tests.distributed.cases import ASYNC_TP, EVERYTHING, SCOPES, TE, axes, case
from tests.distributed.ranks import (
    as_on_a_gpu,
    full_tensors,
    loss_and_gradients,
    make_trainer,
    open_checkpoint,
    policy_config,
    run_on_ranks,
)
from tests.oracle import assert_near, batch_of, hf_gradients, random_batch, weighted_likelihood

FUSED = {
    "backend": TE | {"te_op_fuser": True, "glu_interleave_size": 32},
    "fp8_cfg": {"enabled": True, "recipe": "mxfp8"},
}
BATCH = random_batch(4, 3, longest=40)


def exact_trainer(folder, **settings):
    """In float32, which a run may not use with these kernels."""
    te_on_cpu.install()
    config = policy_config(folder, **settings)
    config = config.model_copy(update={"precision": "float32"})
    return Trainer(config, open_checkpoint(folder), torch.device("cpu"))


def _gradients(folder, first, settings):
    if first:
        first()
    trainer = exact_trainer(folder, **settings)
    weights = full_tensors(trainer, trainer.policy.model.state_dict().items())
    return (
        loss_and_gradients(trainer, BATCH, 160)[1],
        weights,
        te_on_cpu.calls + graphs_on_cpu.calls,
    )


def equal_to_hf(folder, ranks, first=None, **settings):
    """Checks the weights as a checkpoint holds them, and the gradients. Returns what was called."""
    gradients, weights, calls = run_on_ranks(ranks, _gradients, folder, first, settings)[0]
    assert_near(gradients, hf_gradients(folder, BATCH)[1], 1e-4)
    hf_model = tiny.text_tensors(tiny.hf_model(folder).state_dict().items())
    assert_near(weights, {name: hf_model[name] for name in weights}, 0)
    return calls


@pytest.mark.parametrize(
    "family", [case(family, quick=family == "qwen3_moe") for family in tiny.FAMILIES]
)
def test_transformer_engine_changes_no_name_and_no_gradient_under_every_axis(tmp_path, family):
    has_experts = family in tiny.WITH_EXPERTS
    layout = EVERYTHING | {"expert_parallel_size": 1 + has_experts}
    backend = dict(TE)
    if family_of(family).unusual_attention:
        del backend["attn"]
    calls = equal_to_hf(tiny.save_model(tmp_path, family), 4, backend=backend, dtensor_cfg=layout)
    assert {kind for kind, _ in calls} == backend.keys() - (set() if has_experts else {"experts"})


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_moe", "nemotron_h"])
def test_nor_inside_compiled_blocks(tmp_path, family):
    assert equal_to_hf(tiny.save_model(tmp_path, family), 1, as_on_a_gpu, backend=TE)


@pytest.mark.slow
def test_async_tp_works_beside_the_kernels_and_graphs_that_it_does_not_refuse(tmp_path):
    settings = {"backend": TE | {"linear": "torch"}, "cuda_graph_scope": SCOPES[1:]}
    folder, layout = tiny.save_model(tmp_path, "qwen3_moe"), ASYNC_TP | {"expert_parallel_size": 2}
    calls = equal_to_hf(folder, 2, graphs_on_cpu.install, dtensor_cfg=layout, **settings)
    assert calls["replayed"] and calls["attn", None]


def test_fp8_pads_widths_and_experts_and_leaves_the_first_block(tmp_path):
    """Under TP, the MLP of block 1 is 48 wide."""
    shape = {"num_hidden_layers": 3, "mlp_only_layers": [1], "moe_intermediate_size": 24}
    fp8 = {"enabled": True, "recipe": "blockwise", "num_first_layers_in_bf16": 1}
    folder = tiny.save_model(tmp_path, "qwen3_moe", **shape)
    calls = equal_to_hf(folder, 2, fp8_cfg=fp8, dtensor_cfg=axes(tp=2, ep=2))
    passes = calls["experts", "Float8BlockScaling"] // (2 * 4)
    assert calls["linear", "Float8BlockScaling"] == passes * (4 + 3 + 4) > 0
    assert len(calls) == 2


@pytest.mark.slow
def test_fp8_and_graphs_follow_their_blocks_onto_pipeline_stages(tmp_path):
    folder = tiny.save_model(tmp_path, "qwen3_moe", num_hidden_layers=4)
    fp8 = {"enabled": True, "recipe": "blockwise", "num_first_layers_in_bf16": 1}
    layout = axes(pp=2, virtual=2, ep=2, activation_checkpointing=True)
    settings = {"fp8_cfg": fp8, "cuda_graph_scope": SCOPES, "dtensor_cfg": layout}
    calls = equal_to_hf(folder, 4, graphs_on_cpu.install, **settings)
    assert calls["experts", "Float8BlockScaling"] and len(calls) > 2


@pytest.mark.slow
def test_the_fused_mlps_interleaving_reaches_no_weight_or_gradient(tmp_path):
    folder = tiny.save_model(tmp_path, "qwen3_5_moe", moe_intermediate_size=64)
    layout = axes(ep=2, env_vars={"NVTE_CUTEDSL_FUSED_GROUPED_MLP": "1"})
    assert equal_to_hf(folder, 2, dtensor_cfg=layout, **FUSED)["fused", "MXFP8BlockScaling"]


@pytest.mark.parametrize("checkpointed", [case(False, quick=True), case(True)])
def test_nor_when_the_fused_dispatcher_delays_its_weight_gradients(tmp_path, checkpointed):
    folder = tiny.save_model(tmp_path, "qwen3_5_moe", moe_intermediate_size=64)
    layout = axes(ep=2, dispatcher="fused", activation_checkpointing=checkpointed)
    layout["env_vars"] = {"NVTE_CUTEDSL_FUSED_GROUPED_MLP": "1"}
    calls = equal_to_hf(folder, 2, dtensor_cfg=layout, **FUSED)
    # Each pass runs the MLP twice, and has two weights.
    assert calls["delayed weight gradients", None] == calls["fused", "MXFP8BlockScaling"] > 0


@pytest.mark.parametrize(
    ("family", "ranks", "layout"),
    [
        case("qwen3_moe", 2, axes(tp=2, sp=True, ep=2, activation_checkpointing=True), quick=True),
        case("gemma3_text", 1, axes()),
        case("minimax_m2", 1, axes()),
        case("qwen3_5_moe", 2, axes(ep=2)),
        case("nemotron_h", 2, axes(tp=2)),
    ],
)
def test_graphs_change_no_gradient(tmp_path, family, ranks, layout):
    scopes = SCOPES if family in tiny.WITH_EXPERTS else ["attn"]
    folder = tiny.save_model(tmp_path, family)
    calls = equal_to_hf(
        folder, ranks, graphs_on_cpu.install, cuda_graph_scope=scopes, dtensor_cfg=layout
    )
    assert calls["replayed"] > calls["captured"] > 0


@pytest.mark.parametrize(
    ("family", "ranks", "layout"),
    [
        *(
            case(family, 2, axes(cp=2), quick=family == "qwen3_5_text")
            for family in tiny.FAMILIES
            if not family_of(family).attends_in_chunks
        ),
        case("qwen3_moe", 4, EVERYTHING),
        case("llama", 4, axes(tp=2, cp=2)),
        case("qwen3", 4, axes(cp=4)),
    ],
)
def test_nor_do_attentions_graphs_between_the_all_to_alls_of_cp(tmp_path, family, ranks, layout):
    """Every family is here, since these graphs assume what may lie before `o_proj`."""
    folder = tiny.save_model(tmp_path, family)
    calls = equal_to_hf(
        folder, ranks, graphs_on_cpu.install, cuda_graph_scope=["attn"], dtensor_cfg=layout
    )
    assert calls["replayed"] > calls["captured"] > 0


def _compiled_with_graphs():
    """A replay here runs the captured function again, since compiled code cannot be traced."""
    as_on_a_gpu()
    selection.captures_graphs, cuda_graphs._record = lambda _: True, lambda work: work


@pytest.mark.slow
@pytest.mark.parametrize(("family", "backend"), [("qwen3_5_text", {}), ("gemma3_text", TE)])
def test_nor_when_they_are_compiled(tmp_path, family, backend):
    settings = {"backend": backend, "cuda_graph_scope": ["attn"], "dtensor_cfg": axes(cp=2)}
    equal_to_hf(tiny.save_model(tmp_path, family), 2, _compiled_with_graphs, **settings)


def _compiled_frames(folder, settings):
    """Return the number of compiled frames after each of some rows."""
    _compiled_with_graphs()
    te_on_cpu.install()
    trainer, frames = make_trainer(folder, precision="bfloat16", **settings), []
    for lengths in ([(9, 200), (3, 150)], [(5, 90)] * 3, [(4, 20)] * 7, [(70, 400)]):
        assert trainer.update([batch_of(lengths)], Sampling(), weighted_likelihood).applied
        frames.append(counters["frames"]["total"])
    return frames


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_moe", "gemma3_text"])
@pytest.mark.parametrize(
    "settings",
    [
        {"backend": TE, "fp8_cfg": {"enabled": True}},
        {"cuda_graph_scope": SCOPES},
        {"cuda_graph_scope": ["attn"], "dtensor_cfg": axes(cp=2)},
    ],
    ids=["te", "graphs", "graphs under cp"],
)
def test_compiling_ends_with_the_second_length_however_many_blocks_there_are(
    tmp_path, family, settings
):
    def frames(layers):
        shape = {"num_hidden_layers": layers, "layer_types": ["full_attention"] * layers}
        folder = tiny.save_model(tmp_path / str(layers), family, **shape)
        ranks = 2 if "dtensor_cfg" in settings else 1
        return run_on_ranks(ranks, _compiled_frames, folder, settings)[0]

    shallow, deep = frames(3), frames(5)
    assert shallow == deep and shallow[1:] == [shallow[1]] * 3


def test_a_size_is_padded_by_less_than_a_quarter_to_one_of_few():
    assert [*map(cuda_graphs.bucket, (1, 5, 9, 4096, 4097))] == [1, 5, 10, 4096, 5120]
    assert all(size <= cuda_graphs.bucket(size) < 1.25 * size for size in range(1, 5000))
    assert len({cuda_graphs.bucket(size) for size in range(1025, 4097)}) == 8
