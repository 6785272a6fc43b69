"""This module keeps vLLM's workers from using FlashInfer's all-reduce, unless the user asks.

FlashInfer compiles that kernel with nvcc on first use. All workers would queue on one lock for it,
and an unsuitable nvcc would stop the run.
"""

from vllm import envs
from vllm.distributed.device_communicators import flashinfer_all_reduce


def turn_off_flashinfer() -> None:
    """Make `VLLM_ALLREDUCE_USE_FLASHINFER=0` apply to every use of FlashInfer's all-reduce.

    In vLLM 0.36 it covers only the plain all-reduce, and not those that the compiler or Qwen3.5's
    own code fuse with a norm. Each of them falls back if FlashInfer has no backend for the GPUs.
    """
    if not envs.VLLM_ALLREDUCE_USE_FLASHINFER:
        flashinfer_all_reduce._resolve_fi_ar_backend = lambda group: (None, False)
