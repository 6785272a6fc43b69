"""A heavy import leaves the garbage collector on, and with less to walk."""

import gc
import sys

import pytest

from nemo_rl.imports import import_and_freeze


@pytest.fixture
def module_file(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path / "heavy_module.py"
    sys.modules.pop("heavy_module", None)
    gc.unfreeze()


def test_only_the_first_import_freezes_objects(module_file):
    module_file.write_text("table = [[]]")
    table = import_and_freeze("heavy_module").table
    later = [[]]
    import_and_freeze("heavy_module")
    walked = {id(it) for it in gc.get_objects()}
    assert gc.isenabled() and id(table) not in walked and id(later) in walked


def test_an_import_that_fails_turns_the_collector_back_on(module_file):
    module_file.write_text("raise KeyError")
    with pytest.raises(KeyError):
        import_and_freeze("heavy_module")
    assert gc.isenabled()
