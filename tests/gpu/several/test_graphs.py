"""Attention's CUDA graphs under context parallelism, with NCCL's all-to-alls between them."""

from collections import Counter

import pytest

from fixtures import tiny
from nemo_rl.kernels import cuda_graphs
from tests import graphs_on_cpu
from tests.distributed.cases import EVERYTHING
from tests.distributed.ranks import loss_and_gradients, make_trainer
from tests.gpu.several.setups import DEVICE, DRY_RUN, on_ranks, save_model
from tests.gpu.support import assert_near
from tests.oracle import hf_gradients, random_batch

pytestmark = pytest.mark.slow

BATCH = random_batch(5, 4, longest=60)


def _gradients_and_launches(folder):
    """Return the gradients, and how often each graph was launched."""
    if DRY_RUN:
        graphs_on_cpu.install()
    record, launches = cuda_graphs._record, Counter()

    def record_and_count(work):
        launch, number = record(work), len(launches)
        launches[number] = 0

        def counted():
            launches[number] += 1
            launch()

        return counted

    cuda_graphs._record = record_and_count
    settings = {"precision": "bfloat16", "cuda_graph_scope": ["attn"], "dtensor_cfg": EVERYTHING}
    trainer = make_trainer(folder, DEVICE, **settings)
    return loss_and_gradients(trainer, BATCH, 512)[1], list(launches.values())


def test_replayed_attention_gives_the_gradients_under_every_axis(tmp_path):
    folder = save_model(tmp_path, "qwen3_moe")
    expected = hf_gradients(folder, BATCH)[1]
    blocks = tiny.model_config("qwen3_moe").num_hidden_layers
    for gradients, launches in on_ranks(4, _gradients_and_launches, folder):
        assert len(launches) >= blocks * 3 * 2, "a block has three graphs in each direction"
        assert min(launches) > 0
        assert_near(gradients, expected, 0.05)
