"""Supervised runs on one GPU, through the real command."""

import pytest

from fixtures import tiny
from tests.distributed.test_backends import SCOPES, TE
from tests.functional import test_images, test_pretraining
from tests.functional.command import NEMO_RL, metrics, run
from tests.gpu.test_backends import needs_te

pytestmark = pytest.mark.slow
ON_A_GPU = ("cluster.device=cuda", "policy.precision=bfloat16")


def sft(folder, *overrides):
    run(*NEMO_RL, "sft", "--config", "sft.yaml", *ON_A_GPU, *overrides, cwd=folder)


def test_a_tower_learns_what_only_the_images_tell(tmp_path):
    folder = tiny.save_model(tmp_path / "model", "gemma3", images=True)
    rows = tiny.image_rows(tmp_path / "data", 12)
    test_images.write_config(tmp_path, folder, rows, frozen=False)
    sft(tmp_path, "sft={max_num_steps: 80, max_num_epochs: 80, val_period: 80}")
    # Blind to the images, it could do no better than 0.11.
    assert metrics(tmp_path)[80]["validation/val_loss"] < 0.05


@needs_te
def test_pretraining_in_fp8_with_graphs_learns_and_resumes_on_torch(tmp_path):
    test_pretraining.write_config(tmp_path, "qwen3_moe")
    kernels = f"policy.backend={TE}", f"policy.cuda_graph_scope={SCOPES}"
    sft(tmp_path, *kernels, "policy.fp8_cfg={enabled: true, recipe: blockwise}")
    sft(tmp_path, "sft.max_num_steps=10")
    first, resumed = metrics(tmp_path), metrics(tmp_path, 2)
    assert first[8]["validation/val_loss"] < 0.6 * first[0]["validation/val_loss"]
    assert list(resumed) == [9, 10]
    assert resumed[9]["train/loss"] == pytest.approx(first[8]["validation/val_loss"], rel=0.1)
