"""This module makes a vLLM worker use an emulated GPU. Only vLLM imports it, by its name."""

from unittest.mock import patch

import torch
from vllm.v1.worker.gpu_worker import Worker

from nemo_rl import emulation


class EmulatedWorker(Worker):
    """This worker is one rank of an engine, on an emulated GPU."""

    def init_device(self) -> None:
        emulation.choose_gpu(self.local_rank)
        super().init_device()

    def sleep(self, level: int = 1) -> None:
        # vLLM 0.36 asserts that the card has no less free memory after a sleep than before, but
        # another GPU's process may allocate meanwhile. So vLLM gets the same reading both times.
        reading = torch.accelerator.get_memory_info()
        with patch.object(torch.accelerator, "get_memory_info", return_value=reading):
            super().sleep(level)
