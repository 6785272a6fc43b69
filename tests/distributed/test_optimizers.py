"""Each of torch's optimizers either trains and resumes, or is refused before the run starts."""

import pytest
import torch

from nemo_rl.config.policy import PolicyConfig
from nemo_rl.errors import UserError
from nemo_rl.policy.optimizer import check_optimizer
from tests.distributed.ranks import lora_trainer, make_trainer, run_on_ranks, update
from tests.oracle import random_batch

OPTIMIZERS = sorted(
    kind for kind in torch.optim.__all__ if kind[0].isupper() and kind != "Optimizer"
)
REFUSED = ["Adafactor", "LBFGS", "Muon", "Rprop", "SparseAdam"]


def settings(kind):
    return {"optimizer": {"name": f"torch.optim.{kind}", "kwargs": {"lr": 1e-3}}}


def is_refused(kind, lora=False):
    layout = {"lora_cfg": {"enabled": lora}}
    try:
        check_optimizer(PolicyConfig(model_name="any", dtensor_cfg=layout, **settings(kind)))
    except UserError as error:
        return f"torch.optim.{kind}" in str(error)
    return False


def test_optimizers_that_would_fail_in_the_first_step_are_refused():
    assert [kind for kind in OPTIMIZERS if is_refused(kind)] == REFUSED
    assert not is_refused("Muon", lora=True)


def _fails(build, model, kind, checkpoint):
    try:
        trainer = build(model, **settings(kind))
        update(trainer, random_batch(2, 2))
    except (RuntimeError, TypeError, UserError):
        return True
    trainer.save(checkpoint, with_optimizer=True)
    trainer.resume(checkpoint, 1)
    update(trainer, random_batch(2, 2))
    return False


def _failing(model, folder):
    assert not _fails(lora_trainer, model, "Muon", folder / "adapters")
    return [kind for kind in OPTIMIZERS if _fails(make_trainer, model, kind, folder / kind)]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_only_the_refused_optimizers_fail(tmp_path, model_folder, ranks):
    assert run_on_ranks(ranks, _failing, model_folder, tmp_path)[0] == REFUSED
