"""This module keeps vLLM's workers from using two all-reduce kernels that may fail a run."""

from vllm import envs
from vllm.distributed.device_communicators import flashinfer_all_reduce
from vllm.model_executor.layers.minimax_rms_norm import rms_norm_tp


def turn_off_flashinfer() -> None:
    """Make `VLLM_ALLREDUCE_USE_FLASHINFER=0` apply to every use of FlashInfer's all-reduce.

    FlashInfer compiles that kernel with nvcc on first use. All workers would queue on one lock for
    it, and an unsuitable nvcc would stop the run.

    In vLLM 0.36 the variable covers only the plain all-reduce, and not those that the compiler or
    Qwen3.5's own code fuse with a norm. Each of them falls back if FlashInfer has no backend for
    the GPUs.
    """
    if not envs.VLLM_ALLREDUCE_USE_FLASHINFER:
        flashinfer_all_reduce._resolve_fi_ar_backend = lambda group: (None, False)


def turn_off_minimax_fusion() -> None:
    """Make MiniMax's norms of queries and keys use the plain all-reduce under TP.

    vLLM 0.36 takes its fused kernel for every shape, but has one for both norms only where the
    ranks hold 6,144 query and 1,024 key features between them.
    """
    rms_norm_tp._MINIMAX_FUSED_AR_RMS_QK = None
