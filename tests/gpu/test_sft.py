"""These tests launch SFT on one GPU."""

import shutil

import pytest

from fixtures import tiny
from tests.distributed.cases import SCOPES, TE
from tests.functional.command import metrics
from tests.functional.jobs import write_image_sft_config, write_pretraining_config
from tests.functional.launching import sft
from tests.functional.traces import read_trace, spans_inside
from tests.gpu.support import needs_te

pytestmark = pytest.mark.slow
ON_A_GPU = ("cluster.device=cuda", "policy.precision=bfloat16")


def test_a_tower_learns_what_only_the_images_tell(tmp_path):
    folder = tiny.save_model(tmp_path / "model", "gemma3", images=True)
    rows = tiny.image_rows(tmp_path / "data", 12)
    config = write_image_sft_config(tmp_path, folder, rows, frozen=False)
    sft(config, *ON_A_GPU, "sft={max_num_steps: 80, max_num_epochs: 80, val_period: 80}")
    # Blind to the images, it could do no better than 0.11.
    assert metrics(tmp_path)[80]["validation/val_loss"] < 0.05


@needs_te
def test_pretraining_in_fp8_with_graphs_learns_and_resumes_on_torch(tmp_path):
    config = write_pretraining_config(tmp_path, "qwen3_moe")
    kernels = f"policy.backend={TE}", f"policy.cuda_graph_scope={SCOPES}"
    sft(config, *ON_A_GPU, *kernels, "policy.fp8_cfg={enabled: true, recipe: blockwise}")
    sft(config, *ON_A_GPU, "sft.max_num_steps=10")
    first, resumed = metrics(tmp_path), metrics(tmp_path, 2)
    assert first[8]["validation/val_loss"] < 0.6 * first[0]["validation/val_loss"]
    assert list(resumed) == [9, 10]
    assert resumed[9]["train/loss"] == pytest.approx(first[8]["validation/val_loss"], rel=0.1)


def test_a_trace_has_the_kernels_and_a_background_save_resumes(tmp_path):
    """It runs in float32, so that nothing is compiled."""
    config = write_pretraining_config(tmp_path, "llama")
    sft(config, "cluster.device=cuda", "logger.profile_steps=[3]")
    trace = read_trace(tmp_path / "logs/exp_001/traces/step_3/rank_0.json.gz")
    assert spans_inside(trace, "policy_training", "kernel")
    assert spans_inside(trace, "checkpointing", "gpu_memcpy")

    for step in (6, 8):
        shutil.rmtree(next(tmp_path.glob(f"results/*/step_{step}")))
    sft(config, "cluster={device: cuda, in_process: true}")
    unbroken, resumed = metrics(tmp_path), metrics(tmp_path, 2)
    assert list(resumed) == [4, 5, 6, 7, 8]
    assert resumed[8]["train/loss"] == pytest.approx(unbroken[8]["train/loss"], rel=1e-4)
