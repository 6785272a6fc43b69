"""These tests cover the trainer's share of a GPU on which engines stay awake."""

from types import SimpleNamespace

import pytest
import torch

from nemo_rl.policy import memory
from nemo_rl.policy.memory_estimate import PersistentBytes

GIB = 2**30
GPU = torch.device("cuda", 0)


@pytest.fixture
def gpu(monkeypatch):
    """This GPU has 80 GiB. The trainer's context holds 1 of them, and its weights hold 10."""
    state = SimpleNamespace(fraction=1.0)
    answers = {
        "mem_get_info": lambda _: (69 * GIB, 80 * GIB),
        "memory_reserved": lambda _: 10 * GIB,
        "get_per_process_memory_fraction": lambda _: state.fraction,
        "set_per_process_memory_fraction": lambda value, _: setattr(state, "fraction", value),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, answer)
    return state


@pytest.mark.parametrize(("ranks", "allowed"), [(1, 59), (8, 57)])
def test_the_cap_leaves_room_for_the_engines_the_context_and_nccl(gpu, ranks, allowed):
    memory.cap_memory_fraction(0.25, ranks, GPU)
    assert 80 * gpu.fraction == pytest.approx(allowed)


@pytest.mark.parametrize(("engines", "room"), [(0, 67), (0.25, 47)])
def test_micro_batches_leave_room_for_nccl_exactly_once(gpu, monkeypatch, engines, room):
    monkeypatch.setattr(memory.RankParameterCounts, "of", lambda _: None)
    monkeypatch.setattr(memory, "persistent_bytes", lambda *_, **__: PersistentBytes(0, 0, 0, 0))
    monkeypatch.setattr(memory, "tokens_in", lambda room, *_: room)
    model = SimpleNamespace(mesh=SimpleNamespace(all_stages=SimpleNamespace(size=8)))
    if engines:
        memory.cap_memory_fraction(engines, 8, GPU)
    config = memory.PolicyConfig(model_name="any")
    assert memory.tokens_that_fit(model, config, GPU) / GIB == pytest.approx(room)
