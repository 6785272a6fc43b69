"""This module puts all of an engine's workers on one card, for `cluster.emulate_gpus=true`."""

import os
from typing import Any

from vllm import EngineArgs
from vllm.config import VllmConfig
from vllm.platforms import current_platform

from nemo_rl import emulation


class EmulatedEngineArgs(EngineArgs):
    """These are the arguments of an engine as if its GPUs were real. Its config is for the card.

    `kv_cache_memory_bytes` must be set. Otherwise vLLM would size its cache from changes in the
    card's free memory, which other GPUs' processes cause too.
    """

    def create_engine_config(self, *args: Any, **kwargs: Any) -> VllmConfig:
        self.worker_cls = f"{__package__}.emulated_worker.EmulatedWorker"
        self.gpu_memory_utilization /= emulation.gpus_on_card()
        # These all-reduces need a card for each rank. Without them, vLLM uses NCCL's.
        self.disable_custom_all_reduce = True
        self.compilation_config.pass_config.fuse_allreduce_rms = False
        os.environ.update(VLLM_ALLREDUCE_USE_SYMM_MEM="0", VLLM_ALLREDUCE_USE_FLASHINFER="0")
        config = super().create_engine_config(*args, **kwargs)
        # The argument `device_ids` sets this field, but vLLM 0.36 refuses an id that is repeated.
        card = current_platform.visible_device_id_to_physical_device_id(0)
        config.parallel_config.assigned_physical_gpu_ids = [card] * self.tensor_parallel_size
        return config
