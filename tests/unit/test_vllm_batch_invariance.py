"""vLLM's batch invariance must not give an engine other NCCL settings than the workers have."""

import sys

import pytest

from tests.functional.command import run

SYNC_AFTER_PINNING = """
import os
from types import SimpleNamespace

from nemo_rl.generation.vllm.worker import _BucketTransfer, _Update
from vllm.model_executor.determinism.batch_invariant import override_envs_for_invariance

def channels(with_frozen=True):
    return os.environ["NCCL_MAX_NCHANNELS"]

override_envs_for_invariance()
transfer = SimpleNamespace(_receiver=SimpleNamespace(receive=channels))
_BucketTransfer.receive_weights(transfer, _Update())
print("in the sync", transfer.unset, "and after it", channels())
"""


@pytest.mark.slow
def test_a_sync_runs_under_the_nccl_settings_that_the_engine_started_with(tmp_path):
    variables = {"VLLM_TARGET_DEVICE": "torch_cpu", "NCCL_MAX_NCHANNELS": "8"}
    done = run(sys.executable, "-c", SYNC_AFTER_PINNING, cwd=tmp_path, env=variables)
    assert "in the sync 8 and after it 1" in done.stdout
