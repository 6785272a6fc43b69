"""One rank of a large run, on the meta device under a fake process group."""

import multiprocessing

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.testing._internal.distributed.fake_pg import FakeStore

import tests.distributed.ranks  # noqa: F401 (it sets up the parent that is forked)
from fixtures.real_shapes import GEMMA3_27B, NEMOTRON_30B, QWEN3_5_35B
from nemo_rl.models.causal_lm import CausalLM
from nemo_rl.parallel.layout import Layout
from nemo_rl.parallel.parallelize import parallelize
from nemo_rl.parallel.shards import local
from tests.distributed.cases import case

TP8 = {"tensor_parallel_size": 8, "sequence_parallel": True}
CP8_EP4 = {"context_parallel_size": 8, "expert_parallel_size": 4}
CP2_EP8 = {"context_parallel_size": 2, "expert_parallel_size": 8}


def _last_rank(config, ranks, sizes):
    dist.init_process_group("fake", store=FakeStore(), rank=ranks - 1, world_size=ranks)
    model = CausalLM(transformers.AutoConfig.for_model(**config))
    whole = sum(weight.numel() for weight in model.parameters())
    parallelize(model, Layout(**sizes, activation_checkpointing=True), torch.device("meta"))
    name, table = next(iter(model.named_parameters()))
    held = sum(local(weight).numel() for weight in model.parameters())
    return whole, held, len(local(table)), len(model.shard_specs[name].local_shard(table).values)


@pytest.mark.parametrize(
    ("config", "ranks", "sizes", "billions", "rows", "real_rows"),
    [
        case(GEMMA3_27B, 128, TP8, 27.01, 2049, 1985, quick=True, id="gemma3 fsdp16 tp8"),
        case(GEMMA3_27B, 128, TP8 | {"dp_replicate_size": 2}, 27.01, 4097, 4097, id="gemma3 hsdp"),
        case(NEMOTRON_30B, 64, CP8_EP4, 31.58, 2048, 2048, quick=True, id="nemotron cp8 ep4"),
        case(QWEN3_5_35B, 8, CP2_EP8, 34.66, 31040, 31040, id="qwen3.5 cp2 ep8"),
    ],
)
def test_a_rank_holds_an_even_share(config, ranks, sizes, billions, rows, real_rows):
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        whole, held, *table = pool.apply(_last_rank, (config, ranks, sizes))
    assert round(whole / 1e9, 2) == billions
    assert held == pytest.approx(whole * sizes.get("dp_replicate_size", 1) / ranks, rel=2e-3)
    assert table == [rows, real_rows]
