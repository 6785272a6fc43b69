"""Every parameter's gradient against stock transformers."""

import pytest
import torch

from fixtures import tiny
from nemo_rl.batch.batch import Batch
from nemo_rl.losses.base import Loss
from nemo_rl.sampling import Sampling
from tests.distributed.cases import LAYOUTS, SAVING, axes, case
from tests.distributed.ranks import (
    assert_equal_to_hf,
    loss_and_gradients,
    make_trainer,
    own_micro_batches,
    run_on_ranks,
)
from tests.oracle import (
    assert_near,
    batch_of,
    hf_gradients,
    hf_logprobs,
    random_batch,
)

BATCH = random_batch(4, 3, longest=40)
# One family adds FSDP on 8 ranks. The others here have the same layers as a family that is split.
QUICK_LAYOUTS = {
    "nemotron_h": "fsdp2 tp2 sp cp2 ep4",
    "gemma3_text": "one rank",
    "qwen3_5_text": "one rank",
    "qwen3_5_moe_text": "one rank",
    "qwen3_next": "one rank",
    "mistral": "one rank",
    "mixtral": "one rank",
    "glm4_moe": "one rank",
    "gpt_oss": "one rank",
    "deepseek_v3": "one rank",
    "glm4_moe_lite": None,
    "gemma2": None,
    "gemma4_text": None,
    "gemma4": "one rank",
}


def _is_quick(family, layout):
    """Every family runs once, and most of them under all axes on 4 ranks."""
    return layout == QUICK_LAYOUTS.get(family, "tp2 sp cp2 ep2")


CASES = [
    case(family, layout, quick=_is_quick(family, layout))
    for family in tiny.FAMILIES
    for layout in LAYOUTS
    if family in tiny.WITH_EXPERTS or not (layout.startswith(("ep", "tp2 ep")))
]


@pytest.mark.parametrize(("family", "layout"), CASES)
def test_no_layout_changes_a_gradient(model_and_oracle, family, layout):
    """A family with no experts leaves out EP."""
    ranks, settings = LAYOUTS[layout]
    if family not in tiny.WITH_EXPERTS:
        settings = settings | {"expert_parallel_size": 1}
    folder, oracle = model_and_oracle(family)
    assert_equal_to_hf(folder, BATCH, ranks, 160, settings, oracle=oracle)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gpt_oss", {"swiglu_limit": 0.3, "swiglu_alpha": 3.0, "attention_bias": False}),
        ("deepseek_v3", {"rope_interleave": False, "attention_bias": True, "n_shared_experts": 2}),
    ],
)
def test_nor_does_a_setting_that_the_usual_tiny_model_lacks(tmp_path, family, changes):
    ranks, settings = LAYOUTS["tp2 sp cp2 ep2"]
    assert_equal_to_hf(tiny.save_model(tmp_path, family, **changes), BATCH, ranks, 160, settings)


def _in_bfloat16(folder, batch, settings):
    trainer = make_trainer(folder, dtensor_cfg=settings, precision="bfloat16")
    return loss_and_gradients(trainer, batch, 160)[1]


@pytest.mark.parametrize("family", [case("qwen3_5_moe", quick=True), case("nemotron_h")])
def test_all_axes_in_bfloat16_stay_near(tmp_path, family):
    """Every token goes to all experts, or rounding would change some choices."""
    folder = tiny.save_model(tmp_path, family, num_experts_per_tok=8)
    batch, settings = random_batch(4, 3, longest=40), axes(tp=2, sp=True, cp=2, ep=2, **SAVING)
    gradients = run_on_ranks(4, _in_bfloat16, folder, batch, settings)[0]
    assert_near(gradients, hf_gradients(folder, batch)[1], 0.05)


def test_ranks_with_too_few_samples_finish_with_the_same_gradient(model_folder):
    """Three samples fill three of the four micro-batches, or three of four ranks."""
    batch = batch_of([(5, 15)] * 3)
    for ranks in (2, 4):
        assert_equal_to_hf(model_folder, batch, ranks, 20, {})


def _stated_losses(logprobs, batch):
    losses = batch["advantages"] + 0 * logprobs.sampled
    return Loss(losses.sum(), batch.target_counts.sum(), {})


def _mean_loss(folder, budgets):
    prompts = [torch.tensor([5]), torch.tensor([6])]
    batch = Batch.of(prompts, [torch.tensor([7]), torch.tensor([7, 8, 9])])
    batch = batch.with_columns("target", advantages=torch.tensor([4.0, 0.0, 0.0, 0.0]))
    trainer = make_trainer(folder)
    return [
        trainer.update(own_micro_batches(trainer, batch, budget), Sampling(), _stated_losses).loss
        for budget in budgets
    ]


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_token_mean_is_over_the_whole_update(model_folder, ranks):
    """A mean for each micro-batch would give 2."""
    assert run_on_ranks(ranks, _mean_loss, model_folder, [3, 100]) == [[1.0, 1.0]] * ranks


def _logprobs(folder, batch):
    trainer = make_trainer(folder, frozen_models=["reference"])
    return [trainer.logprobs([batch], Sampling(), name).sampled for name in trainer.runners]


def test_policy_and_reference_start_with_stock_logprobs(model_folder):
    batch = random_batch(3, 3)
    expected = hf_logprobs(tiny.hf_model(model_folder), batch).detach()
    for logprobs in run_on_ranks(2, _logprobs, model_folder, batch)[0]:
        torch.testing.assert_close(logprobs, expected)
