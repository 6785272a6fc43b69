"""Async TP on four GPUs, with torch's fused operations and symmetric memory."""

import pytest
import torch.distributed._symmetric_memory as symmetric_memory

from tests import fused_linears
from tests.distributed.cases import ASYNC_TP
from tests.distributed.ranks import loss_and_gradients, make_trainer
from tests.gpu.several.setups import DEVICE, DRY_RUN, on_ranks, save_model
from tests.gpu.support import assert_near
from tests.oracle import hf_gradients, random_batch

pytestmark = pytest.mark.slow

BATCH = random_batch(5, 4, longest=60)


def _workspace_sizes():
    fused_linears.check_rows_of_changing_length(DEVICE)
    return [it.nbytes for it in symmetric_memory._group_name_to_workspace_tensor.values()]


def test_rows_of_any_length_give_the_same_gradients_and_never_enlarge_the_workspace():
    expected = [] if DRY_RUN else [fused_linears.WORKSPACE_BYTES]
    assert on_ranks(4, _workspace_sizes) == [expected] * 4


def _gradients(folder, precision, layouts):
    trainers = (make_trainer(folder, DEVICE, dtensor_cfg=it, precision=precision) for it in layouts)
    return [loss_and_gradients(trainer, BATCH, 256)[1] for trainer in trainers]


@pytest.mark.parametrize(
    ("family", "precision", "changes", "tolerance"),
    [
        (
            "llama",
            "float32",
            [
                {},
                {"tensor_parallel_size": 4},
                {"pipeline_parallel_size": 2, "activation_checkpointing": True},
            ],
            1e-4,
        ),
        ("gemma3_text", "bfloat16", [{"context_parallel_size": 2}], 0.05),
    ],
    ids=["float32", "compiled"],
)
def test_a_models_gradients_equal_stock(tmp_path, family, precision, changes, tolerance):
    folder = save_model(tmp_path, family)
    expected = hf_gradients(folder, BATCH)[1]
    layouts = [ASYNC_TP | change for change in changes]
    for of_rank in on_ranks(4, _gradients, folder, precision, layouts):
        for gradients in of_rank:
            assert_near(gradients, expected, tolerance)
