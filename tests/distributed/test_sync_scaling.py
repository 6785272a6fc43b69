"""These tests count a sync's calls and bytes at a recipe's real widths, with few layers."""

import multiprocessing

import pytest

import tests.distributed.ranks  # noqa: F401 (it sets up the parent that is forked)
from benchmarks.weight_sync import ENGINE_EP, GEMMA_27B, QWEN, apart, measure


def with_layers(count):
    layers = {"num_hidden_layers": count, "layer_types": ["full_attention"] * count}
    return f"policy.hf_config_overrides={layers}"


def measured(*cases):
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        return pool.starmap(measure, cases)


def assert_no_worker_sends_twice_the_mean(report):
    sent = [worker.sent for worker in report.workers]
    assert 0 < max(sent) <= 2 * sum(sent) / len(sent)


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param(apart(2, 1), id="apart"),
        pytest.param(("cluster.num_nodes=2",), id="colocated", marks=pytest.mark.slow),
        pytest.param(
            (*apart(3, 1), "policy.dtensor_cfg.dp_replicate_size=2"),
            id="apart hsdp",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_calls_do_not_grow_with_the_model_and_the_workers_share_the_sending(layout):
    small, large = measured(*((GEMMA_27B, *layout, with_layers(count)) for count in (1, 4)))
    assert sum(it.sent for it in large.workers) > 1.5 * sum(it.sent for it in small.workers)
    engines = len(small.engines or small.workers) // 4
    assert small.calls == large.calls == len(small.workers) + engines
    assert_no_worker_sends_twice_the_mean(small)
    assert_no_worker_sends_twice_the_mean(large)


@pytest.mark.slow
def test_under_expert_parallelism_a_rank_receives_only_its_own_experts():
    case = (QWEN, *apart(3, 1), with_layers(2))
    whole, split = measured(case, (*case, ENGINE_EP))
    experts = 2 * 256 * 3 * 512 * 2048 * 2  # Layers, experts, matrices, rows, columns and bytes.
    for with_all, with_own in zip(whole.engines, split.engines, strict=True):
        assert with_all.received - with_own.received == pytest.approx(experts * 7 / 8, rel=0.01)
    assert_no_worker_sends_twice_the_mean(split)
