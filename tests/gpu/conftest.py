"""These tests need a GPU, and are skipped without one."""

import pytest
import torch
import torch.distributed as dist


@pytest.fixture(autouse=True)
def _needs_a_gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture
def process_group(_needs_a_gpu, tmp_path):
    """Make this process the only rank of a process group."""
    dist.init_process_group("cpu:gloo,cuda:nccl", (tmp_path / "store").as_uri(), None, 1, 0)
    yield
    dist.destroy_process_group()
