"""With `cluster.emulate_gpus=true`, one real GPU, the card, stands in for all the GPUs of a node.

NCCL refuses two ranks on one card only if it takes them to be on one host. So each emulated GPU
gets a host id of its own, and NCCL connects them by sockets. Two processes on the same emulated GPU
have the same host id, and NCCL refuses them as it would on a real one.

A process learns from environment variables that its GPUs are emulated, so the processes that it
starts know it too. In any other process, these functions deal with real GPUs.
"""

import os

import torch

_GPUS_ON_CARD = "NEMO_RL_EMULATED_GPUS"
_FIRST_GPU = "NEMO_RL_FIRST_EMULATED_GPU"


def variables(gpus: range, gpus_on_card: int) -> dict[str, str]:
    """Return the environment of a process that has the emulated `gpus`, and sees only the card."""
    return {
        _GPUS_ON_CARD: str(gpus_on_card),
        _FIRST_GPU: str(gpus.start),
        # Between hosts, NCCL would prefer InfiniBand, a network plugin or multi-node NVLink.
        "NCCL_NET": "Socket",
        "NCCL_IB_DISABLE": "1",
        "NCCL_MNNVL_ENABLE": "0",
    }


def is_emulated() -> bool:
    """Return whether this process's GPUs are emulated."""
    return _GPUS_ON_CARD in os.environ


def gpus_on_card() -> int:
    """Return how many GPUs the card's memory is divided among. A real GPU has a card to itself."""
    return int(os.environ.get(_GPUS_ON_CARD, 1))


def choose_gpu(index: int) -> torch.device:
    """Return the device that is GPU `index` of this process. Call this before NCCL is first used.

    The process must then use no other GPU, since NCCL reads its host id only once.
    """
    if not is_emulated():
        return torch.device("cuda", index)
    os.environ["NCCL_HOSTID"] = f"emulated-gpu-{int(os.environ[_FIRST_GPU]) + index}"
    return torch.device("cuda", 0)


def allow_symmetric_memory() -> None:
    """Let emulated GPUs use torch's symmetric memory, which refuses ranks that share a card."""
    if is_emulated():
        os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
        os.environ["TORCH_SYMM_MEM_DISABLE_MULTICAST"] = "1"


def memory_info(device: torch.device) -> tuple[int, int]:
    """Return the free and the total bytes of `device`.

    An emulated GPU has an equal share of each, because CUDA counts only for the whole card.
    """
    free, total = torch.cuda.mem_get_info(device)
    return free // gpus_on_card(), total // gpus_on_card()
