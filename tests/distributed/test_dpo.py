"""DPO's gradients under every axis equal those of plain transformers, one sample at a time."""

import pytest
import torch

from fixtures import tiny
from nemo_rl.config.dpo_run import DPOConfig
from nemo_rl.losses.dpo import DPOLoss
from tests.distributed.cases import EVERYTHING, axes, case
from tests.distributed.ranks import loss_and_gradients, make_trainer, run_on_ranks
from tests.oracle import assert_near, hf_dpo_loss, hf_logprobs, pair_batch

PAIRS = pair_batch(7)
LAYOUTS = {"tp2 sp cp2 ep2": EVERYTHING, "fsdp2 pp2": axes(pp=2)}


def _gradients(folder, batch, layout):
    trainer = make_trainer(folder, dtensor_cfg=layout)
    segments = trainer.policy.model.pack(*batch.select([0, 1]).samples()).segments
    shared = sum(segments.key_lengths) - sum(segments.query_lengths)
    loss_fn = DPOLoss(DPOConfig(reference_policy_kl_penalty=0.3, sft_loss_weight=0.1))
    return *loss_and_gradients(trainer, batch, 200, loss_fn=loss_fn)[:2], shared


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        case(family, layout, quick=(family, layout) == ("qwen3_5_moe", "tp2 sp cp2 ep2"))
        for family in ("gemma3_text", "qwen3_5_moe", "nemotron_h")
        for layout in LAYOUTS
    ],
)
def test_no_layout_changes_a_gradient_and_a_prompt_is_computed_once(tmp_path, family, layout):
    folder = tiny.save_model(tmp_path / "model", family)
    model, settings = tiny.hf_model(folder), LAYOUTS[layout]
    if family not in tiny.WITH_EXPERTS:
        settings = settings | {"expert_parallel_size": 1}
    logprobs = hf_logprobs(model, PAIRS)
    noise = torch.randn(len(logprobs), generator=torch.Generator().manual_seed(0))
    reference = logprobs.detach() + 0.3 * noise
    expected_loss = hf_dpo_loss(PAIRS, logprobs, reference, beta=0.3, sft_weight=0.1)
    expected_loss.backward()
    expected = tiny.text_tensors((name, it.grad) for name, it in model.named_parameters())

    batch = PAIRS.with_columns("target", reference_logprobs=reference)
    for loss, gradients, shared in run_on_ranks(4, _gradients, folder, batch, settings):
        assert loss == pytest.approx(expected_loss.item(), rel=1e-5)
        assert_near(gradients, expected, 1e-4)
        # Each sample computes the prompt's last token, which predicts its own first target.
        assert shared == PAIRS.lengths[0] - PAIRS.target_counts[0] - 1
