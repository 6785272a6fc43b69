"""These fixtures are shared by the tests that run on several ranks."""

import pytest
import torch


@pytest.fixture(autouse=True)
def _one_thread():
    """On tiny tensors, more threads only spin, on the cores that the ranks need."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
