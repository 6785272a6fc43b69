"""These fixtures give any test a tiny model, and a GRPO config that trains it."""

import os

import pytest
import torch

from fixtures import tiny
from nemo_rl.kernels.te import load_bundled_cudnn

# With this variable, each new process compiles its imports again, and takes twice as long to start.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# Test modules import peft, and peft imports Transformer Engine if that is installed.
if torch.cuda.device_count():
    load_bundled_cudnn()


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def config_file(tmp_path, model_folder):
    return tiny.write_config(tmp_path, model_folder)
