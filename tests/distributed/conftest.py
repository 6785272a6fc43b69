"""These fixtures are shared by the tests that run on several ranks."""

from functools import cache

import pytest
import torch

from fixtures import tiny
from tests.oracle import hf_gradients_and_norm


@pytest.fixture(autouse=True)
def _one_thread():
    """On tiny tensors, more threads only spin, on the cores that the ranks need."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def model_and_oracle(request, tmp_path_factory):
    """Save each family's model, and compute its gradients on the module's `BATCH`, only once."""

    @cache
    def prepare(family):
        folder = tiny.save_model(tmp_path_factory.mktemp(family), family)
        return folder, hf_gradients_and_norm(folder, request.module.BATCH)

    return prepare
