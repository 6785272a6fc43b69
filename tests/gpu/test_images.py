"""Rows with images on one GPU, against stock transformers on the CPU."""

import pytest
import torch

from nemo_rl.config.policy import PolicyConfig
from nemo_rl.policy.trainer import Trainer
from tests.distributed.cases import TE
from tests.distributed.ranks import loss_and_gradients
from tests.gpu.support import assert_near, needs_te, save_model
from tests.image_batches import FAMILIES, ROWS, batch_of_rows, open_with_tower, write_images
from tests.oracle import hf_gradients, hf_inputs

pytestmark = pytest.mark.usefixtures("process_group")


@pytest.mark.parametrize("family", [*FAMILIES, "qwen2_5_vl", "qwen3_vl"])
@pytest.mark.parametrize("backend", [{}, pytest.param(TE, marks=needs_te)], ids=["torch", "te"])
def test_gradients_equal_stock(tmp_path, family, backend):
    data = write_images(tmp_path)
    folder = save_model(tmp_path, family, images=True)
    config = PolicyConfig(model_name=str(folder), precision="bfloat16", backend=backend)
    trainer = Trainer(config, open_with_tower(folder, frozen=False), torch.device("cuda:0"))
    batch, inputs = batch_of_rows(folder, data, ROWS), hf_inputs(folder, data, ROWS)
    gradients = loss_and_gradients(trainer, batch, 200)[1]
    expected = hf_gradients(folder, batch, inputs, with_tower=True)[1]
    for name in list(expected):
        if name.startswith("tower.") and name.endswith("k_proj.bias"):  # Its gradient is zero.
            del expected[name], gradients[name]
    assert_near(gradients, expected, 0.1)
