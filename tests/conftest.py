"""These fixtures give any test a tiny model, and a GRPO config that trains it."""

import os

import pytest

from fixtures import tiny

# With this variable, each new process compiles its imports again, and takes twice as long to start.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def config_file(tmp_path, model_folder):
    return tiny.write_config(tmp_path, model_folder)
