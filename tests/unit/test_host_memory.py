"""The plan counts each node's host memory, and refuses a node that is too small."""

from types import SimpleNamespace

import pytest

from nemo_rl.cli import main
from nemo_rl.errors import UserError
from nemo_rl.plan import planning
from nemo_rl.plan.gpus import GIB
from tests.plans import AXES, H100, VLLM, plan_of, plan_offline_with_cached_shapes, recipe

SMALL = "grpo-smollm2*"
WEIGHTS = 4 * 361_821_120


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    plan_offline_with_cached_shapes(monkeypatch)


@pytest.mark.parametrize(
    ("overrides", "copies"),
    [
        ([], (3, 0)),
        (["checkpointing.enabled=false"], (0, 0)),
        (["checkpointing.save_optimizer=false"], (1, 0)),
        (["cluster={num_nodes: 2, gpus_per_node: 2}"], (1.5, 0)),
        ([f"{AXES}.dp_replicate_size=2"], (6, 0)),
        ([f"{AXES}.cpu_offload=true"], (3, 4.5)),
    ],
)
def test_a_nodes_needs_in_copies_of_the_float32_weights(overrides, copies):
    host = plan_of(SMALL, "cluster.gpus_per_node=4", *overrides).host
    needs = (host.saving, host.cpu_offload)
    assert needs == pytest.approx([count * WEIGHTS for count in copies], rel=1e-3)
    assert host.rollouts == 0


@pytest.mark.parametrize(
    ("override", "moved"),
    [
        (f"{VLLM}.gpu_memory_utilization=0.3", []),
        (f"{VLLM}.gpu_memory_utilization=0.6", ["optimizer"]),
        (f"{VLLM}.gpu_memory_utilization=0.8", ["optimizer", "reference", "weights"]),
    ],
)
def test_as_much_moves_to_the_host_as_sleeping_engines_need_to_wake(override, moved):
    """The eight ranks of a node each hold 28 GiB, of which 16 are the optimizer's."""
    plan = plan_of("grpo-qwen3.5*cp2", override)
    assert plan.host.rollouts == 8 * sum(getattr(plan.state, part) for part in moved)


@pytest.mark.slow
def test_a_node_holds_what_its_own_stages_hold():
    """The first and the last stage each have a copy of the embedding."""
    plan = plan_of(SMALL, "cluster.gpus_per_node=4", f"{AXES}.pipeline_parallel_size=4")
    assert plan.host.saving == 3 * (WEIGHTS + 4 * plan.model.costs.head_size)


def test_lora_copies_only_its_adapters():
    plan = plan_of(SMALL, f"{AXES}.lora_cfg.enabled=true")
    assert 0 < plan.host.saving == 3 * plan.state.gradients < WEIGHTS / 10


def test_a_small_node_blocks_for_saves_unless_the_user_insists(capsys):
    """A node has a quarter of 27.01B parameters, at 12 bytes each."""
    words = ["plan", "--config", str(recipe("grpo-gemma3-27b*long")), H100]
    words += ["cluster={num_nodes: 4, host_memory_gib: 100}"]
    assert main(words) == 0
    out = " ".join(capsys.readouterr().out.split())
    assert "checkpoint copy 32.0" in out and "Training waits for each save" in out

    assert main([*words, "checkpointing.async_save=true"]) == 2
    out, error = capsys.readouterr()
    assert "checkpoint copy 75.5" in " ".join(out.split())
    assert "GiB of host memory, and has 100.0" in error
    assert "\n  checkpointing.async_save=false\n" in error
    assert "Training waits" not in out


@pytest.mark.parametrize("is_checked", [True, False])
@pytest.mark.parametrize(("host_gib", "async_save"), [(100, False), (200, "auto")])
def test_a_run_saves_in_the_background_only_if_it_has_room(
    host_gib, async_save, is_checked, caplog
):
    cluster = f"{{num_nodes: 4, host_memory_gib: {host_gib}, check_memory: {is_checked}}}"
    plan = plan_of("grpo-gemma3-27b*long", f"cluster={cluster}", "cluster.device=cpu")
    config = planning.check_memory(plan.config, plan.model, plan.parameter_counts)
    assert config.checkpointing.async_save == async_save
    assert ("Training waits for each save" in caplog.text) == (not async_save)


@pytest.mark.parametrize("address", [None, "head:6379"])
def test_a_run_is_checked_against_the_memory_that_it_finds(address, monkeypatch):
    plan = plan_of(SMALL)
    gpu = SimpleNamespace(name="H100", major=9, minor=0, total_memory=79 * GIB)
    cuda = SimpleNamespace(device_count=lambda: 1, get_device_properties=lambda _: gpu)
    monkeypatch.setattr(planning, "torch", SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(planning, "cluster_address", lambda: address)
    monkeypatch.setattr(planning, "gpu_name", lambda _: "H100")
    monkeypatch.setattr(planning, "node_memory", lambda _: 3 * GIB)
    monkeypatch.setattr(planning, "usable_memory", lambda: 2 * GIB)
    found = f"(?s)host memory, and has {3 if address else 2}.0.*set cluster.host_memory_gib"
    with pytest.raises(UserError, match=found):
        planning.check_memory(plan.config, plan.model, plan.parameter_counts)
    roomy = plan_of(SMALL, "cluster.host_memory_gib=64").config
    planning.check_memory(roomy, plan.model, plan.parameter_counts)
