"""Every parameter's gradient against stock transformers."""

import pytest
import torch

from nemo_rl.data.batch import Batch
from nemo_rl.kernels.sampling import Sampling
from nemo_rl.policy.objective import Loss
from tests import tiny
from tests.distributed.ranks import loss_and_gradients, make_trainer, my_share, run_on_ranks
from tests.oracle import assert_near, random_batch, stock_gradients, stock_logprobs

LAYOUTS = {
    "one rank": (1, {}),
    "fsdp3": (3, {}),
    "hsdp2x2": (4, {"dp_replicate_size": 2}),
    "checkpointed": (2, {"activation_checkpointing": True}),
    "offloaded": (2, {"cpu_offload": True}),
}
CASES = [
    pytest.param(
        family, layout, marks=() if family == "llama" or "3" in layout else pytest.mark.slow
    )
    for family in tiny.FAMILIES
    for layout in LAYOUTS
]


def _gradients(folder, batch, budget, settings):
    trainer = make_trainer(folder, dtensor_cfg=settings, logprob_chunk_size=7)
    return loss_and_gradients(trainer, batch, budget)


def _assert_equal_to_stock(folder, batch, ranks, budget, settings):
    expected_loss, expected = stock_gradients(folder, batch)
    expected_norm = torch.nn.utils.get_total_norm(expected.values()).item()
    for loss, gradients, norm in run_on_ranks(ranks, _gradients, folder, batch, budget, settings):
        assert loss == pytest.approx(expected_loss, rel=1e-5)
        assert norm == pytest.approx(expected_norm, rel=1e-5)
        assert_near(gradients, expected, 1e-4)


@pytest.mark.parametrize(("family", "layout"), CASES)
def test_no_layout_changes_a_gradient(tmp_path, family, layout):
    ranks, settings = LAYOUTS[layout]
    folder = tiny.save_model(tmp_path, family)
    _assert_equal_to_stock(folder, random_batch(5, 4), ranks, 40, settings)


def test_ranks_with_too_few_samples_finish_with_the_same_gradient(model_folder):
    """H1. Three samples fill three of the four micro-batches, or three of four ranks."""
    samples = torch.randint(tiny.VOCAB, (3, 20), generator=torch.Generator().manual_seed(0))
    batch = Batch.of(
        samples[:, :5],
        samples[:, 5:],
        advantages=torch.tensor([1.0, -2.0, 0.5]),
        generation_logprobs=torch.zeros(45),
    )
    for ranks in (2, 4):
        _assert_equal_to_stock(model_folder, batch, ranks, 20, {})


def _stated_losses(logprobs, batch):
    losses = batch.for_each_target(batch.advantages) + 0 * logprobs.sampled
    return Loss(losses.sum(), batch.target_counts.sum(), {})


def _mean_loss(folder, budgets):
    batch = Batch.of(
        [torch.tensor([5]), torch.tensor([6])],
        [torch.tensor([7]), torch.tensor([7, 8, 9])],
        advantages=torch.tensor([4.0, 0.0]),
        generation_logprobs=torch.zeros(4),
    )
    trainer = make_trainer(folder)
    return [trainer.update(my_share(batch, it), Sampling(), _stated_losses).loss for it in budgets]


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_token_mean_is_over_the_whole_update(model_folder, ranks):
    """G1. A mean for each micro-batch would give 2."""
    assert run_on_ranks(ranks, _mean_loss, model_folder, [3, 100]) == [[1.0, 1.0]] * ranks


def _logprobs(folder, batch):
    trainer = make_trainer(folder, with_reference=True)
    return [trainer.logprobs([batch], Sampling(), reference).sampled for reference in (False, True)]


def test_policy_and_reference_start_with_stock_logprobs(model_folder):
    batch = random_batch(3, 3)
    expected = stock_logprobs(tiny.stock_model(model_folder), batch).detach()
    for logprobs in run_on_ranks(2, _logprobs, model_folder, batch)[0]:
        torch.testing.assert_close(logprobs, expected)
