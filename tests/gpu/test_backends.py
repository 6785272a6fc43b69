"""Transformer Engine, FP8 and CUDA graphs, against the torch backend on the same GPU."""

from functools import partial
from unittest.mock import Mock

import pytest
import torch

from nemo_rl.errors import UserError
from nemo_rl.kernels import flash_hopper, mxfp8, selection, te
from nemo_rl.kernels.attention import Segments, packed_attention
from nemo_rl.kernels.grouped import grouped_linear
from nemo_rl.models import block_graphs
from nemo_rl.parallel import fp8_gather
from nemo_rl.sampling import Sampling
from tests.distributed.cases import SCOPES, TE
from tests.distributed.ranks import loss_and_gradients, make_trainer
from tests.gpu.support import assert_near, needs_te, save_model
from tests.oracle import random_batch

pytestmark = pytest.mark.usefixtures("process_group")
# How far a result may be from the torch backend's, relative to its norm.
TOLERANCES = {None: 0.02, "tensorwise": 0.13, "blockwise": 0.1, "mxfp8": 0.1}
COUNTS = [70, 0, 1, 300]


@pytest.fixture(params=TOLERANCES)
def recipe(request):
    if request.param == "mxfp8" and torch.cuda.get_device_capability()[0] != 10:
        pytest.skip("needs Blackwell")
    return request.param


def random(*shape):
    return torch.randn(*shape, device="cuda", dtype=torch.bfloat16)


def output_and_gradients(function, inputs):
    leaves = [tensor.clone().requires_grad_() for tensor in inputs]
    output = function(*leaves)
    torch.manual_seed(1)
    gradients = torch.autograd.grad(output, leaves, random(*output.shape))
    return dict(enumerate(tensor.detach().float().cpu() for tensor in (output, *gradients)))


def assert_alike(function, reference, *inputs, recipe=None):
    actual, expected = (output_and_gradients(kernel, inputs) for kernel in (function, reference))
    assert_near(actual, expected, TOLERANCES[recipe])
    if recipe:
        assert (actual[0] - expected[0]).norm() > 0.01 * expected[0].norm(), "it was not FP8"


@needs_te
@pytest.mark.parametrize("sizes", [(512, 256, 384), (96, 48, 40)])
def test_linear(recipe, sizes):
    tokens, inputs, outputs = sizes
    operands = random(tokens, inputs), random(outputs, inputs)
    ours = partial(te.linear, recipe=recipe)
    assert_alike(ours, torch.nn.functional.linear, *operands, recipe=recipe)


@needs_te
def test_experts_of_which_one_is_idle_and_one_all_zero(recipe):
    counts, weights = torch.tensor(COUNTS, device="cuda"), random(4, 192, 128)
    weights[0] = 0

    def reference(rows, weights):
        return torch.cat([*map(torch.nn.functional.linear, rows.split(COUNTS), weights)])

    ours = partial(te.grouped_linear, counts=counts, recipe=recipe)
    assert_alike(ours, reference, random(sum(COUNTS), 128), weights, recipe=recipe)


@needs_te
def test_the_op_fusers_mlp(recipe):
    """It is one kernel only in MXFP8, with NVTE_CUTEDSL_FUSED_GROUPED_MLP=1."""
    if recipe == "blockwise":
        pytest.skip("the op fuser finds no cuBLAS kernel for it, and no config asks for it")
    counts = torch.tensor(COUNTS, device="cuda") + 1

    def reference(rows, gate_up, down):
        gate, up = grouped_linear(rows, gate_up, counts).chunk(2, dim=1)
        return grouped_linear(torch.nn.functional.silu(gate) * up, down, counts)

    operands = random(sum(COUNTS) + 4, 256), random(4, 256, 256) / 16, random(4, 256, 128)

    def ours(rows, gate_up, down):
        return te.GroupedSwiglu(gate_up, down, recipe, interleave=32)(rows, counts)

    assert_alike(ours, reference, *operands, recipe=recipe)


@needs_te
@pytest.mark.parametrize("zero_centered", [False, True])
def test_two_norms_of_one_width_keep_their_own_weights(zero_centered):
    def twice(norm):
        return lambda rows, first, second: norm(norm(rows, first), second)

    def reference(rows, weight):
        return torch.nn.functional.rms_norm(rows, (256,), weight + zero_centered, 1e-6)

    ours = partial(te.rms_norm, eps=1e-6, zero_centered=zero_centered)
    assert_alike(twice(ours), twice(reference), random(96, 256), random(256), random(256))


@needs_te
@pytest.mark.parametrize("head_dim", [128, 256])
@pytest.mark.parametrize("window", [None, 48])
@pytest.mark.parametrize("kind", ["packed", "shared prompt", "two-way"])
def test_attention(head_dim, window, kind):
    shared = 0 if kind == "packed" else 60
    index = torch.cat([torch.arange(100), torch.arange(shared), torch.arange(100, 256)]).cuda()
    segments = Segments([100, 155, 1], [100, 155 + shared, 1], index)
    segments.causal = kind != "two-way"
    options = {"segments": segments, "scale": 0.07, "window": window}
    states = (random(256, heads, head_dim) for heads in (4, 2, 2))
    assert_alike(partial(te.attention, **options), partial(packed_attention, **options), *states)


def test_the_all_gathers_compiled_rounding_is_torchaos():
    for rows in (64, 1000):
        values = random(rows, 32) * random(rows, 1).mul(8).exp()
        values[0] = 0
        compiled = fp8_gather._dequantize(*fp8_gather._quantize(values), torch.bfloat16)
        expected = mxfp8.dequantize(*mxfp8.quantize(values.cpu()), torch.bfloat16)
        assert torch.equal(compiled.cpu(), expected)


def gradients(folder, **settings):
    """Over several micro-batches, some of a size. With them, a pass that takes no gradient."""
    trainer = make_trainer(folder, "cuda:0", precision="bfloat16", **settings)
    batch = random_batch(8, 4, longest=40)
    logprobs = trainer.logprobs([batch], Sampling()).sampled
    return loss_and_gradients(trainer, batch, 256)[1] | {"logprobs": logprobs}


@needs_te
@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_moe", "qwen3_5_moe", "nemotron_h"])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_models_gradients_on_every_te_backend(tmp_path, family, checkpointed):
    folder, layout = save_model(tmp_path, family), {"activation_checkpointing": checkpointed}
    assert_near(gradients(folder, backend=TE, dtensor_cfg=layout), gradients(folder), 0.05)


@pytest.mark.parametrize("backend", [{}, pytest.param(TE, marks=needs_te)], ids=["torch", "te"])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_cuda_graphs_change_no_gradient(tmp_path, monkeypatch, backend, checkpointed):
    monkeypatch.setattr(block_graphs, "_MOST_WEIGHTS", 0)
    folder = save_model(tmp_path, "qwen3_moe")
    settings = {"backend": backend, "dtensor_cfg": {"activation_checkpointing": checkpointed}}
    graphed = gradients(folder, cuda_graph_scope=SCOPES, **settings)
    assert_near(graphed, gradients(folder, **settings), 0.02)


@pytest.mark.parametrize(
    ("family", "checkpointed"), [("qwen3_moe", False), ("qwen3_moe", True), ("gemma3_text", False)]
)
def test_nor_does_one_graph_for_each_block(tmp_path, monkeypatch, family, checkpointed):
    has_experts = family == "qwen3_moe"
    if has_experts and not selection.captures_grouped_matmuls(torch.device("cuda")):
        pytest.skip("needs Hopper")
    replay = Mock(wraps=block_graphs.replay_on_row)
    monkeypatch.setattr(block_graphs, "replay_on_row", replay)
    folder, layout = save_model(tmp_path, family), {"activation_checkpointing": checkpointed}
    scopes = SCOPES if has_experts else ["attn"]
    graphed = gradients(folder, cuda_graph_scope=scopes, dtensor_cfg=layout)
    assert replay.called
    assert_near(graphed, gradients(folder, dtensor_cfg=layout), 0.02)


def test_flash_attention_4_can_be_captured(tmp_path, monkeypatch):
    folder = save_model(tmp_path, "qwen3_moe", head_dim=64)
    expected = gradients(folder)
    monkeypatch.setattr(flash_hopper, "MIN_KEYS", 0)
    assert_near(gradients(folder, cuda_graph_scope=SCOPES), expected, 0.02)


def test_a_worker_refuses_a_recipe_that_its_gpu_lacks(tmp_path):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    with pytest.raises(UserError, match="its recipes are tensorwise and blockwise"):
        gradients(save_model(tmp_path, "qwen3_moe"), fp8_cfg={"enabled": True, "recipe": "mxfp8"})


@needs_te
def test_nor_in_fp8(tmp_path):
    """FP8 makes more of any difference in rounding that comes before it."""
    folder, fp8 = save_model(tmp_path, "qwen3_moe"), {"enabled": True, "recipe": "blockwise"}
    layout, rounded = {"activation_checkpointing": True}, gradients(folder, fp8_cfg=fp8)
    assert_near(rounded, gradients(folder), 0.3)
    graphed = gradients(folder, cuda_graph_scope=SCOPES, fp8_cfg=fp8, dtensor_cfg=layout)
    assert_near(graphed, rounded, 0.1)
