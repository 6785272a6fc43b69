import os

import pytest

from fixtures import tiny

# Every process would compile its imports anew, which doubles the time that it takes to start.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def config_file(tmp_path, model_folder):
    return tiny.write_config(tmp_path, model_folder)
