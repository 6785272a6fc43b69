"""By default, vLLM must use none of FlashInfer's kernels, which need a CUDA compiler."""

import sys

import pytest

from nemo_rl.config.load import load_config
from nemo_rl.generation.settings import attention_backend
from tests.functional.command import run
from tests.plans import VLLM

AMPERE, HOPPER, BLACKWELL = 8, 9, 10
ASK_FOR_A_WORKSPACE = """
import torch
import nemo_rl.generation.vllm.worker
from vllm.distributed.device_communicators.flashinfer_all_reduce import (
    get_fi_ar_quant_workspace, get_fi_ar_workspace
)
for workspace_of in (get_fi_ar_workspace, get_fi_ar_quant_workspace):
    assert workspace_of(2, 0, 16, 64, torch.bfloat16, group=None) is None
"""


@pytest.mark.parametrize(
    ("gpu", "settings", "takes_images", "backend"),
    [
        (BLACKWELL, "{}", False, "FLASH_ATTN"),
        (BLACKWELL, "{precision: fp8}", False, "FLASH_ATTN"),
        (BLACKWELL, "{precision: float32}", False, "TRITON_ATTN"),
        (BLACKWELL, "{}", True, "TRITON_ATTN"),
        (AMPERE, "{kv_cache_dtype: fp8}", False, "TRITON_ATTN"),
        (HOPPER, "{kv_cache_dtype: fp8}", True, None),
    ],
)
def test_attention_is_named_where_vllm_might_choose_flashinfer(
    config_file, gpu, settings, takes_images, backend
):
    corrected = "loss_fn.use_importance_sampling_correction=true"
    overrides = ["policy.precision=bfloat16", f"{VLLM}={settings}", corrected]
    policy = load_config(config_file, overrides).policy
    assert attention_backend(policy, takes_images, gpu) == backend


@pytest.mark.slow
def test_a_worker_gets_no_workspace_for_flashinfers_fused_all_reduce(tmp_path):
    """If vLLM looked for a backend, it would fail here, as there is no process group."""
    variables = {"VLLM_TARGET_DEVICE": "torch_cpu", "VLLM_ALLREDUCE_USE_FLASHINFER": "0"}
    run(sys.executable, "-c", ASK_FOR_A_WORKSPACE, cwd=tmp_path, env=variables)
