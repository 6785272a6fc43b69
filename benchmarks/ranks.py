"""torchrun starts a benchmark of several ranks, on real GPUs or on one that emulates them."""

import argparse
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from nemo_rl import emulation


def add_rank_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--emulate", action="store_true", help="put all ranks on one card")
    parser.add_argument("--store", help="a file:// address at which the ranks meet")


@contextmanager
def joined_ranks(options: argparse.Namespace) -> Iterator[torch.device]:
    """Join the process group, and give this rank's device. With no GPU, that is the CPU."""
    ranks = int(os.environ["WORLD_SIZE"])
    device, backend = torch.device("cpu"), "gloo"
    if torch.cuda.is_available():
        if options.emulate:
            os.environ.update(emulation.variables(range(ranks), ranks))
        device, backend = emulation.choose_gpu(int(os.environ["LOCAL_RANK"])), "cpu:gloo,cuda:nccl"
        torch.cuda.set_device(device)
    dist.init_process_group(backend, options.store, None, ranks, int(os.environ["RANK"]))
    yield device
    dist.destroy_process_group()
