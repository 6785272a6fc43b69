"""The loss, the norm and every gradient on four NCCL ranks, against stock transformers."""

import pytest
import torch

from fixtures import tiny
from tests.distributed.cases import EVERYTHING, SCOPES, TE, axes
from tests.distributed.ranks import loss_and_gradients, make_trainer, update, whole_state
from tests.gpu.several.setups import DEVICE, no_dry_run, on_ranks, save_model
from tests.gpu.support import assert_near, assert_same_outcome, needs_te
from tests.oracle import hf_gradients, hf_gradients_and_norm, random_batch

pytestmark = pytest.mark.slow

BATCH = random_batch(5, 4, longest=60)
HSDP = axes(replicas=2, tp=2, ep=2, cpu_offload=True)
FSDP_AND_CP = axes(cp=2, ep=4)
STAGES = axes(pp=2, cp=2, ep=2, activation_checkpointing=True)
FUSED = axes(tp=2, sp=True, ep=4, dispatcher="fused")
FUSED_STAGES = STAGES | {"dispatcher": "fused"}


def _outcomes(folder, *all_settings):
    trainers = (make_trainer(folder, DEVICE, **settings) for settings in all_settings)
    return [loss_and_gradients(trainer, BATCH, 512) for trainer in trainers]


def _gradients(folder, *all_settings):
    return [gradients for _, gradients, _ in _outcomes(folder, *all_settings)]


def under(layout, family, **settings):
    """Return a trainer's settings. A family with no experts leaves out EP."""
    if family not in tiny.WITH_EXPERTS:
        layout = layout | {"expert_parallel_size": 1}
    return {"dtensor_cfg": layout, "precision": "bfloat16"} | settings


def relative_error(actual, expected):
    """Return the error of all the gradients together."""
    norm = torch.nn.utils.get_total_norm
    return norm([actual[name] - expected[name] for name in expected]) / norm(expected.values())


@pytest.mark.parametrize(
    "family", ["llama", "gemma3_text", "qwen3_moe", "qwen3_5_moe", "nemotron_h"]
)
def test_no_layout_changes_a_gradient_in_float32(tmp_path, family):
    folder = save_model(tmp_path, family)
    every_layout = EVERYTHING, HSDP, FSDP_AND_CP, STAGES
    if family in tiny.WITH_EXPERTS:
        every_layout += FUSED, FUSED_STAGES
    layouts = [under(layout, family, precision="float32") for layout in every_layout]
    expected = hf_gradients_and_norm(folder, BATCH)
    for of_rank in on_ranks(4, _outcomes, folder, *layouts):
        for outcome in of_rank:
            assert_same_outcome(outcome, expected)


@pytest.mark.parametrize(
    "backend", [{}, pytest.param(TE, marks=[needs_te, no_dry_run])], ids=["torch", "te"]
)
@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_moe", "nemotron_h"])
def test_the_fast_kernels_stay_near_under_every_axis(tmp_path, family, backend):
    folder = save_model(tmp_path, family)
    (gradients,) = on_ranks(4, _gradients, folder, under(EVERYTHING, family, backend=backend))[0]
    assert_near(gradients, hf_gradients(folder, BATCH)[1], 0.05)


@pytest.mark.parametrize(("family", "gdn"), [("qwen3_5_moe", "cudnn"), ("nemotron_h", "auto")])
def test_they_stay_near_with_stages_the_fused_dispatcher_and_cudnn(tmp_path, family, gdn):
    folder = save_model(tmp_path, family)
    settings = under(FUSED_STAGES, family, backend={"gdn": gdn})
    (gradients,) = on_ranks(4, _gradients, folder, settings)[0]
    assert_near(gradients, hf_gradients(folder, BATCH)[1], 0.05)


@pytest.mark.parametrize(
    ("fp8", "kernels"),
    [
        pytest.param({"recipe": "mxfp8", "emulate": True}, {}, id="emulated"),
        pytest.param(
            {"recipe": "blockwise"},
            {"backend": TE, "cuda_graph_scope": SCOPES},
            marks=[needs_te, no_dry_run],
            id="te",
        ),
    ],
)
def test_weights_gathered_in_fp8_stay_near_under_every_axis(tmp_path, fp8, kernels):
    folder = save_model(tmp_path, "qwen3_moe")
    fp8 = fp8 | {"enabled": True, "param_all_gather": True}
    settings = under(EVERYTHING, "qwen3_moe", fp8_cfg=fp8, **kernels)
    (gradients,) = on_ranks(4, _gradients, folder, settings)[0]
    expected = hf_gradients(folder, BATCH)[1]
    assert 0.04 < relative_error(gradients, expected) < 0.2, "bfloat16 alone gives less"
    assert_near(gradients, expected, 0.4)


def _saved_and_resumed(folder, checkpoint):
    saving = make_trainer(folder, DEVICE, dtensor_cfg=EVERYTHING)
    update(saving, BATCH)
    saving.save(checkpoint, with_optimizer=True)
    resuming = make_trainer(folder, DEVICE, dtensor_cfg=HSDP)
    resuming.resume(checkpoint, 1)
    return whole_state(saving), whole_state(resuming)


def test_a_checkpoint_resumes_exactly_under_another_layout(tmp_path):
    folder = save_model(tmp_path, "qwen3_moe")
    for saved, resumed in on_ranks(4, _saved_and_resumed, folder, tmp_path / "checkpoint"):
        torch.testing.assert_close(resumed, saved, rtol=0, atol=0)
