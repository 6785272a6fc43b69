"""These helpers compare the gradients of rows with images against stock transformers."""

import pytest
import torch

from fixtures import tiny
from nemo_rl.config.policy import PolicyConfig
from nemo_rl.policy.trainer import Trainer
from nemo_rl.sampling import Sampling
from tests.distributed.ranks import (
    full_tensors,
    own_micro_batches,
    run_on_ranks,
)
from tests.image_batches import ROWS, batch_of_rows, open_with_tower
from tests.oracle import (
    assert_near,
    hf_gradients,
    hf_inputs,
    weighted_likelihood,
)


def trainer_of(folder, frozen=False, settings=None, precision="float32", frozen_models=()):
    config = PolicyConfig(model_name=str(folder), precision=precision, dtensor_cfg=settings or {})
    return Trainer(config, open_with_tower(folder, frozen), torch.device("cpu"), frozen_models)


def _gradients(folder, batch, settings, frozen, plan, first, precision):
    if first:
        first()
    trainer = trainer_of(folder, frozen, settings, precision)
    if plan:
        micro_batches = [
            batch.select(samples) for samples in plan[trainer.policy.model.mesh.data_rank]
        ]
    else:
        micro_batches = own_micro_batches(trainer, batch, 200)
    sums = trainer.policy.accumulate_gradients(micro_batches, Sampling(), weighted_likelihood)
    weight, named = sums["weight"], trainer.policy.model.named_parameters()
    gradients = full_tensors(
        trainer,
        ((n, parameter.grad / weight) for n, parameter in named if parameter.grad is not None),
    )
    return sums["total"] / weight, gradients, trainer.policy.apply_gradients(weight)


def assert_equal_to_hf(
    folder,
    data,
    ranks,
    settings,
    frozen=False,
    plan=None,
    first=None,
    precision="float32",
    rows=ROWS,
):
    if "moe" not in folder.name:
        settings = settings | {"expert_parallel_size": 1}
    batch, inputs = batch_of_rows(folder, data, rows), hf_inputs(folder, data, rows)
    expected_loss, expected = hf_gradients(folder, batch, inputs, with_tower=not frozen)
    expected_norm = torch.nn.utils.get_total_norm(expected.values()).item()
    # A bias on all keys changes no attention, unless the keys are rotated, as the text's are.
    zeros = [name for name in expected if tiny.is_tower(name) and name.endswith("k_proj.bias")]
    expected = {name: gradient for name, gradient in expected.items() if name not in zeros}
    tolerance = 1e-4 if precision == "float32" else 0.1
    arguments = folder, batch, settings, frozen, plan, first, precision
    for loss, gradients, norm in run_on_ranks(ranks, _gradients, *arguments):
        assert loss == pytest.approx(expected_loss, rel=tolerance)
        assert all(gradients.pop(name).norm() < tolerance / 100 * expected_norm for name in zeros)
        assert_near(gradients, expected, tolerance)
        assert norm == pytest.approx(expected_norm, rel=tolerance)
