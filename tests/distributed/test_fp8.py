"""Emulated MXFP8, weights gathered in FP8, and gradients that are not finite."""

import math
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from fixtures import tiny
from nemo_rl.batch.batch import Batch
from nemo_rl.errors import RunStopped
from nemo_rl.kernels import mxfp8
from nemo_rl.losses.cross_entropy import cross_entropy_loss
from nemo_rl.models.layers.dense import Linear
from nemo_rl.sampling import Sampling
from tests.distributed.cases import axes, case
from tests.distributed.ranks import (
    full_tensors,
    loss_and_gradients,
    make_trainer,
    run_on_ranks,
    spoil,
    update,
    whole_state,
)
from tests.oracle import assert_near, hf_gradients, random_batch

EMULATED = {"enabled": True, "recipe": "mxfp8", "emulate": True}
GATHERED = EMULATED | {"param_all_gather": True}
BATCH = random_batch(4, 3, longest=40)


def _gradients(folder, settings):
    return loss_and_gradients(make_trainer(folder, **settings), BATCH, 160)[1]


def flat(tensors):
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


@pytest.mark.parametrize(
    "family",
    [
        "qwen3_moe",
        *(case(family) for family in ("gemma3", "qwen3_5_moe", "nemotron_h")),
    ],
)
def test_gradients_are_rounded_and_stay_near_under_every_axis(tmp_path, family):
    """Every token goes to all experts, or rounding would change some choices."""
    has_experts = family in tiny.WITH_EXPERTS
    folder = tiny.save_model(
        tmp_path, family, **({"num_experts_per_tok": 8} if has_experts else {})
    )
    layout = axes(tp=2, sp=True, cp=2, ep=1 + has_experts, activation_checkpointing=True)
    settings = {"fp8_cfg": GATHERED, "dtensor_cfg": layout}
    gradients = run_on_ranks(4, _gradients, folder, settings)[0]
    expected = hf_gradients(folder, BATCH)[1]
    assert 0.02 < (flat(gradients) - flat(expected)).norm() / flat(expected).norm() < 0.2
    assert_near(gradients, expected, 0.4)


def _losses(folder, fp8):
    """Each reply counts up from its prompt, by a stride that it must pick up."""
    trainer = make_trainer(
        folder, precision="bfloat16", fp8_cfg=fp8, optimizer={"kwargs": {"lr": 2e-3}}
    )
    random, losses = torch.Generator().manual_seed(0), []
    for _ in range(40):
        first, stride = (torch.randint(1, limit, (8, 1), generator=random) for limit in (50, 4))
        rows = (first + stride * torch.arange(17)) % tiny.VOCAB
        batch = Batch.of([*rows[:, :1]], [*rows[:, 1:]])
        losses.append(trainer.update([batch], Sampling(), cross_entropy_loss).loss)
    return torch.tensor(losses)


def _both_curves(folder):
    return _losses(folder, {}), _losses(folder, EMULATED)


@pytest.mark.parametrize(
    "family",
    [
        *(case(family) for family in ("qwen3_moe", "gemma3_text", "nemotron_h")),
    ],
)
def test_training_tracks_bfloat16(tmp_path, family):
    plain, rounded = run_on_ranks(1, _both_curves, tiny.save_model(tmp_path, family))[0]
    assert plain[-1] < plain[0] / 2 and not torch.equal(plain, rounded)
    torch.testing.assert_close(
        *(losses.view(4, 10).mean(1) for losses in (rounded, plain)), rtol=0.02, atol=0
    )


def _linear_layers_in_fp8(folder):
    fp8 = EMULATED | {"num_first_layers_in_bf16": 1, "num_last_layers_in_bf16": 1}
    model = make_trainer(folder, fp8_cfg=fp8).policy.model
    kernels = {
        name: getattr(module, "grouped_linear", None) for name, module in model.named_modules()
    }
    return {
        name
        for name, module in model.named_modules()
        if isinstance(module, Linear) or kernels[name] is mxfp8.grouped_linear
    }


def test_routers_gates_the_head_and_the_outer_blocks_are_left_out(tmp_path):
    shape = {"num_hidden_layers": 3, "layer_types": ["linear_attention"] * 2 + ["full_attention"]}
    folder = tiny.save_model(tmp_path, "qwen3_5_moe", **shape)
    assert run_on_ranks(1, _linear_layers_in_fp8, folder)[0] == {
        *(
            f"model.layers.1.linear_attn.{name}"
            for name in ("in_proj_qkv", "in_proj_z", "out_proj")
        ),
        *(f"model.layers.1.mlp.shared_expert.{name}_proj" for name in ("gate", "up", "down")),
        "model.layers.1.mlp.experts",
    }


def _gathered(folder, fp8, precision):
    """Each block's weights as its pass sees them, and the bytes that this rank sent for them."""
    trainer = make_trainer(folder, fp8_cfg=fp8, precision=precision)
    update(trainer, BATCH, cross_entropy_loss)
    masters = full_tensors(
        trainer, trainer.policy.model.model.layers.named_parameters("model.layers")
    )
    with patch.object(dist, "all_gather_single", wraps=dist.all_gather_single) as gather:
        for unit in trainer.policy.model.blocks:
            unit.unshard()
    sent = sum(call.args[0].nbytes for call in gather.call_args_list) / dist.get_world_size()
    seen = dict(trainer.policy.model.model.layers.named_parameters("model.layers"))
    return masters, {name: weight.detach().clone() for name, weight in seen.items()}, sent


def _gathered_both_ways(folder):
    return [_gathered(folder, fp8, "bfloat16") for fp8 in (EMULATED, GATHERED)]


def test_the_all_gather_sends_fp8_layers_in_half_the_bytes_and_all_else_exactly(tmp_path):
    """Three ranks divide no dimension, so FSDP pads every shard."""
    folder = tiny.save_model(tmp_path, "qwen3_moe")
    (*_, plain), (masters, seen, sent) = run_on_ranks(3, _gathered_both_ways, folder)[0]
    assert 0.5 < sent / plain < 0.54
    for name, master in masters.items():
        expected = master.bfloat16()
        if "proj" in name:
            expected = mxfp8.dequantize(*mxfp8.quantize(expected), torch.bfloat16)
        assert torch.equal(seen[name], expected), name


def _bad_updates(folder, phase):
    trainer = make_trainer(folder, fp8_cfg=GATHERED, dtensor_cfg=axes(ep=2))
    update(trainer, BATCH)
    before = whole_state(trainer)
    if dist.get_rank() == 1:
        trainer.policy.model.blocks[1].mlp.experts.register_forward_hook(partial(spoil, phase))
    applied = [update(trainer, BATCH).applied for _ in range(2)]
    with pytest.raises(RunStopped) as stop:
        update(trainer, BATCH)
    torch.testing.assert_close(whole_state(trainer), before, rtol=0, atol=0)
    return applied, str(stop.value)


@pytest.mark.parametrize("phase", [case("forward"), "backward"])
def test_one_ranks_bad_expert_stops_all_and_its_layer_is_named(tmp_path, phase):
    """Blocks on both sides of it get bad gradients too, or those before it."""
    folder = tiny.save_model(tmp_path, "qwen3_moe", num_hidden_layers=3)
    for applied, message in run_on_ranks(2, _bad_updates, folder, phase):
        assert applied == [False, False]
        assert f"the first layer that went bad is model.layers.1, in the {phase} pass" in message


def _with_a_bad_weight(folder, name):
    trainer = make_trainer(folder, fp8_cfg=GATHERED, dtensor_cfg=axes(ep=2))
    if dist.get_rank() == 1:
        trainer.policy.model.local_shards()[name].values[0] = math.nan
    assert not any(update(trainer, BATCH).applied for _ in range(2))
    with pytest.raises(RunStopped) as stop:
        update(trainer, BATCH)
    return str(stop.value)


@pytest.mark.parametrize("name", ["model.layers.1.mlp.experts.down_proj", case("lm_head.weight")])
def test_a_weight_that_is_not_finite_on_one_rank_is_named(tmp_path, name):
    folder = tiny.save_model(tmp_path, "qwen3_moe", tie_word_embeddings=False)
    for message in run_on_ranks(2, _with_a_bad_weight, folder, name):
        assert f"{name} is itself not finite" in message


def _with_idle_and_zero_experts(folder):
    trainer = make_trainer(folder, fp8_cfg=GATHERED, dtensor_cfg=axes(ep=2))
    held = trainer.policy.model.local_shards()
    held["model.layers.1.mixer.gate.e_score_correction_bias"].values[:2] = 9
    held["model.layers.1.mixer.experts.up_proj"].values[0] = 0
    return loss_and_gradients(trainer, BATCH, 160)[1]


def test_zero_blocks_and_a_rank_whose_experts_get_no_token_stay_finite(tmp_path):
    gradients = run_on_ranks(
        4, _with_idle_and_zero_experts, tiny.save_model(tmp_path, "nemotron_h")
    )
    assert flat(gradients[0]).isfinite().all()
    by_expert = gradients[0]["model.layers.1.mixer.experts.down_proj"].flatten(1).any(1)
    assert by_expert.tolist() == [False, True, *[False] * 6]
