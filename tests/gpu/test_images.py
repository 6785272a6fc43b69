"""Rows with images on one GPU, against stock transformers on the CPU."""

import pytest
import torch

from nemo_rl.config.policy import PolicyConfig
from nemo_rl.policy.trainer import Trainer
from tests.distributed.ranks import loss_and_gradients
from tests.distributed.test_backends import TE
from tests.distributed.test_images import FAMILIES, ROWS, data, source_of  # noqa: F401
from tests.gpu.test_backends import assert_near, model, needs_te
from tests.gpu.test_trainer import _process_group  # noqa: F401
from tests.image_batches import batch_of_rows
from tests.oracle import hf_inputs, stock_gradients


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("backend", [{}, pytest.param(TE, marks=needs_te)], ids=["torch", "te"])
def test_gradients_equal_stock(tmp_path, data, family, backend):  # noqa: F811
    folder = model(tmp_path, family, images=True)
    config = PolicyConfig(model_name=str(folder), precision="bfloat16", backend=backend)
    trainer = Trainer(config, source_of(folder, frozen=False), torch.device("cuda:0"), False)
    batch, inputs = batch_of_rows(folder, data, ROWS), hf_inputs(folder, data, ROWS)
    gradients = loss_and_gradients(trainer, batch, 200)[1]
    expected = stock_gradients(folder, batch, inputs, with_tower=True)[1]
    for name in [it for it in expected if it.endswith("k_proj.bias")]:  # Its gradient is zero.
        del expected[name], gradients[name]
    assert_near(gradients, expected, 0.1)
