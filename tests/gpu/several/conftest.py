"""These tests run on several GPUs, real or emulated. One card is enough for all of them."""

import pytest
import torch

from tests.gpu.several.setups import DRY_RUN


@pytest.fixture(autouse=True)
def _needs_a_gpu():
    if not (DRY_RUN or torch.cuda.is_available()):
        pytest.skip("needs a GPU")
