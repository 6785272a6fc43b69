"""These tests cover what `cluster.emulate_gpus` decides without a GPU: names, memory and plans."""

import os
from unittest.mock import patch

import pytest
import torch

from nemo_rl import emulation
from nemo_rl.cluster.placement import choose_device_type
from nemo_rl.config.common_sections import ClusterConfig
from nemo_rl.errors import UserError
from nemo_rl.plan.gpus import GIB
from nemo_rl.plan.report import describe, refuse_unless_it_fits
from nemo_rl.policy.memory import cap_memory_fraction, leaves_room, overhead
from tests.plans import VLLM, plan_of, plan_offline_with_cached_shapes

EMULATE = "cluster.emulate_gpus=true"
CARD = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    plan_offline_with_cached_shapes(monkeypatch)


def host_id(gpus, index):
    with patch.dict(os.environ, emulation.variables(gpus, 4)):
        assert emulation.choose_gpu(index) == CARD
        return os.environ["NCCL_HOSTID"]


def test_an_engines_rank_has_the_host_id_of_the_trainers_rank_on_its_gpu_and_of_no_other():
    trainer = [host_id(range(4), rank) for rank in range(4)]
    engines = [host_id(range(first, first + 2), rank) for first in (0, 2) for rank in range(2)]
    assert engines == trainer and len(set(trainer)) == 4


def test_real_gpus_keep_their_indices_and_nccls_host_id():
    assert emulation.choose_gpu(3) == torch.device("cuda", 3)
    assert "NCCL_HOSTID" not in os.environ


def test_a_worker_measures_and_keeps_to_its_share_of_the_card():
    with (
        patch.dict(os.environ, emulation.variables(range(4), 4)),
        patch.object(torch.cuda, "mem_get_info", return_value=(48 * GIB, 80 * GIB)),
        patch.object(torch.cuda, "set_per_process_memory_fraction") as limit,
    ):
        assert leaves_room(0.5, CARD) and not leaves_room(0.51, CARD)  # 12 GiB of 20 are free.
        cap_memory_fraction(0.25, 4, CARD)
    assert limit.call_args.args[0] * 80 * GIB == pytest.approx(15 * GIB - overhead(4))


def test_the_plan_divides_the_card_among_the_gpus():
    plan = plan_of("grpo-smollm2*", "cluster.gpus_per_node=4", EMULATE)
    smaller = plan_of("grpo-smollm2*", "cluster={gpus_per_node: 4, gpu_type: 19.775GiB}")
    assert plan.phases == smaller.phases and not plan.problems
    assert "1 node(s) x 4 emulated H100 of 19.8 GiB" in describe(plan)


def test_an_engine_that_would_measure_its_cache_is_given_a_size_that_fits():
    wide = ("cluster.gpus_per_node=4", f"{VLLM}.tensor_parallel_size=2")
    assert plan_of("grpo-gemma3-1b*tp1", *wide).allocation.cache_bytes is None
    plan = plan_of("grpo-gemma3-1b*tp1", *wide, EMULATE)
    allowed = plan.allocation.memory_fraction * plan.gpu.bytes
    assert GIB < plan.allocation.cache_bytes < allowed - plan.model.costs.parameters


def test_a_run_that_does_not_fit_is_not_told_to_emulate_more_gpus():
    plan = plan_of("grpo-gemma3-1b*tp1", "cluster={gpus_per_node: 2, gpu_type: 12GiB}", EMULATE)
    with pytest.raises(UserError, match=r"does not fit on emulated GPU.* emulate fewer"):
        refuse_unless_it_fits(plan)


def test_several_nodes_are_refused():
    with pytest.raises(UserError, match=r"one node, but cluster.num_nodes=2; set"):
        plan_of("grpo-nanov3*", EMULATE)


def test_one_card_is_enough_and_none_is_no_reason_to_use_the_cpu(monkeypatch):
    emulating = ClusterConfig(gpus_per_node=8, emulate_gpus=True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert choose_device_type(emulating) == "cuda"
    with pytest.raises(UserError, match=r"ask for fewer, or set cluster.emulate_gpus=true"):
        choose_device_type(ClusterConfig(gpus_per_node=8))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(UserError, match="needs one real GPU"):
        choose_device_type(emulating)
