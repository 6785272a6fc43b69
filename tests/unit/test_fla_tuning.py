"""A shipped config replaces the tuning of a kernel only where it is known to suit."""

import json
from types import ModuleType
from unittest.mock import Mock

import pytest

from nemo_rl.kernels import fla_tuning

triton = pytest.importorskip("triton")
CONFIGS = [triton.Config({"BV": width}) for width in (16, 32, 64)]


def no_wider_than_a_head(configs, _, V, **__):
    return [config for config in configs if config.kwargs["BV"] <= V]


@pytest.fixture
def tuner(monkeypatch):
    """Return the autotuner of a kernel in a module of fla's. It records what it would compile."""

    @triton.heuristics({})
    @triton.autotune(CONFIGS, ["H", "V"], {"early_config_prune": no_wider_than_a_head})
    @triton.jit
    def scan(states, H, V, BV):
        pass

    module = ModuleType("fla.scan")
    module.scan = scan
    shipped = {"scan": dict.fromkeys(["H=16 V=128", "H=16 V=32"], str(CONFIGS[2]))}
    monkeypatch.setattr(fla_tuning, "sys", Mock(modules={"fla.scan": module}))
    monkeypatch.setattr(fla_tuning, "shipped_configs", lambda: shipped)
    fla_tuning.shorten_tuning.__wrapped__()
    scan.fn.fn, scan.fn.nargs = Mock(), {"states": "tensor"}
    return scan.fn


def test_known_heads_leave_one_config_and_compile_no_other(tuner):
    assert tuner.prune_configs({"H": 16, "V": 128}) == [CONFIGS[2]]
    assert not tuner.fn.run.called


@pytest.mark.parametrize(
    ("heads", "widths"),
    [({"H": 4, "V": 128}, [16, 32, 64]), ({"H": 16, "V": 32}, [16, 32])],
    ids=["other heads", "a config that fla rules out"],
)
def test_otherwise_all_that_fla_allows_are_compiled_and_none_is_launched(tuner, heads, widths):
    candidates = tuner.prune_configs(heads | {"warmup": False})
    assert [config.kwargs["BV"] for config in candidates] == widths
    calls = [(call.kwargs["BV"], call.kwargs["warmup"]) for call in tuner.fn.run.call_args_list]
    assert calls == [(width, True) for width in widths]


@pytest.mark.slow
def test_fla_still_has_every_kernel_that_a_config_is_shipped_for():
    import fla.ops.gated_delta_rule  # noqa: F401

    kernels = {tuner.base_fn.__name__ for tuner in fla_tuning.autotuners()}
    assert set(json.loads(fla_tuning.CONFIGS.read_text())["9.0"]) <= kernels
