"""Weights in from a Hugging Face folder, and through a checkpoint."""

import pytest
import torch

from tests import tiny
from tests.distributed.ranks import make_trainer, run_on_ranks, update, whole, whole_state
from tests.oracle import assert_near, random_batch


def _loaded(folder):
    trainer = make_trainer(folder)
    return whole_state(trainer), whole(trainer, trainer.model.named_buffers())


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_loaded_tensor_equals_the_file(tmp_path, family):
    """M4, from several bfloat16 files onto ranks that no dimension divides by."""
    folder = tiny.save_model(tmp_path, family, torch.bfloat16, shard_size="40KB")
    stock = tiny.stock_model(folder)
    for weights, buffers in run_on_ranks(3, _loaded, folder):
        torch.testing.assert_close(weights, dict(stock.named_parameters()), rtol=0, atol=0)
        torch.testing.assert_close(buffers, dict(stock.named_buffers()), rtol=0, atol=0)


def _train(folder, resume_from, seeds, save_to):
    schedule = {"name": "torch.optim.lr_scheduler.ExponentialLR", "kwargs": {"gamma": 0.5}}
    trainer = make_trainer(folder, scheduler=schedule, optimizer={"kwargs": {"lr": 1e-3}})
    if resume_from:
        trainer.resume(resume_from, seeds[0])
    for seed in seeds:
        update(trainer, random_batch(4, 2, seed))
        trainer.schedule.advance()
    if save_to:
        trainer.save(save_to, with_optimizer=True)
    return whole_state(trainer)


def test_a_checkpoint_resumes_on_another_number_of_ranks(model_folder, tmp_path):
    unbroken = run_on_ranks(2, _train, model_folder, None, [0, 1, 2, 3], None)[0]
    run_on_ranks(2, _train, model_folder, None, [0, 1], tmp_path)
    resumed = run_on_ranks(3, _train, model_folder, tmp_path, [2, 3], None)[0]
    assert any(name.endswith("/exp_avg_sq") for name in resumed)
    assert_near(resumed, unbroken, 1e-4)
