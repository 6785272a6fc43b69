"""This module chooses how many tests run at once, and gives any test a tiny model and a config."""

import gc
import os

import pytest
import torch

from fixtures import tiny

# With this variable, each new process compiles its imports again, and takes twice as long to start.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# An idle thread of torch's spins, on a core that the other worker needs. The variables are for the
# processes that tests start.
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ.update(OMP_NUM_THREADS="1", OMP_WAIT_POLICY="PASSIVE")


def pytest_xdist_auto_num_workers(config):
    """Return two workers for the whole default tier, and none for any other selection.

    Workers take time to start and hide the output of `-s`. Slow tests need all the cores, and a
    test on a GPU needs the whole card.
    """
    is_default_tier = (
        config.args_source is pytest.Config.ArgsSource.TESTPATHS
        and config.getoption("markexpr") == "not slow"
        and not (config.getoption("keyword") or config.getoption("lf", False))
    )
    is_captured = config.getoption("capture") != "no"
    return 2 if is_default_tier and is_captured and not torch.cuda.device_count() else 0


def pytest_collection_finish():
    """Spare the garbage collector from going through all that the test modules imported."""
    gc.freeze()


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def config_file(tmp_path, model_folder):
    return tiny.write_config(tmp_path, model_folder)
