"""This benchmark counts the calls and bytes of a weight sync, at a recipe's real shapes.

It needs no GPU. Each worker's shards are built on the meta device under a fake process group. The
controller, the plan and every rank's exchange then run as they do in a run, on process groups that
only count. Stand-ins take the place of the engines.

uv run python -m benchmarks.weight_sync [CASE...]
"""

import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.testing._internal.distributed.fake_pg import FakeStore

from nemo_rl.cluster.actors import Pending
from nemo_rl.config.load import load_config
from nemo_rl.generation.engine import EngineSpec
from nemo_rl.generation.generator import Generator
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.hf.name_mapping import engine_name_map
from nemo_rl.models.causal_lm import CausalLM
from nemo_rl.parallel.layout import Layout
from nemo_rl.parallel.parallelize import parallelize
from nemo_rl.plan.shapes import architecture
from nemo_rl.policy.worker_group import Policy
from nemo_rl.rollouts.weight_sync import WeightTransfer
from nemo_rl.weight_sync.exchange import Exchange
from nemo_rl.weight_sync.groups import Rendezvous
from nemo_rl.weight_sync.manifest import Holdings, Needs, lora_weights
from nemo_rl.weight_sync.plan import Ranks
from nemo_rl.weight_sync.receiver import Connector
from nemo_rl.weight_sync.sender import SenderConfig, holdings_of

META = torch.device("meta")
RECIPES = Path(__file__).parents[1] / "configs/recipes/llm"
GEMMA_1B = "grpo-gemma3-1b-it-1n8g-fsdp2tp1"
GEMMA_27B = "grpo-gemma3-27b-it-16n8g-fsdp2tp8sp-actckpt-long"
NEMOTRON = "grpo-nanov3-30ba3b-2n8g-fsdp2ep8cp2"
QWEN = "grpo-qwen3.5-35ba3b-2n8g-fsdp2ep16cp2"
ENGINE_EP = "policy.generation.vllm_cfg.expert_parallel_size=8"
LORA = "policy.dtensor_cfg.lora_cfg.enabled=true"


def apart(nodes: int, engine_nodes: int) -> tuple[str, str]:
    """Return the overrides that give the engines the last `engine_nodes` of `nodes`."""
    resources = f"{{num_nodes: {engine_nodes}, gpus_per_node: 8}}"
    colocated = f"policy.generation.colocated={{enabled: false, resources: {resources}}}"
    return f"cluster.num_nodes={nodes}", colocated


CASES = {
    "gemma3-1b": (GEMMA_1B,),
    "gemma3-1b-lora": (GEMMA_1B, LORA),
    "nemotron": (NEMOTRON,),
    "qwen3.5": (QWEN,),
    "qwen3.5-ep": (QWEN, ENGINE_EP),
    "qwen3.5-apart": (QWEN, *apart(4, 2)),
    "qwen3.5-apart-ep": (QWEN, *apart(4, 2), ENGINE_EP),
    "gemma3-27b": (GEMMA_27B,),
    "gemma3-27b-apart": (GEMMA_27B, *apart(20, 4)),
}


@dataclass
class Traffic:
    """This counts the bytes that one rank exchanges with other devices in one sync."""

    sent: int = 0
    received: int = 0


@dataclass(frozen=True)
class Report:
    """This describes a sync that follows the first, on engines that have not slept."""

    calls: int
    workers: list[Traffic]
    engines: list[Traffic]
    """This is empty for colocated engines, which read what their worker has received."""
    planning_seconds: float


class CountingGroup:
    """This process group moves nothing. It counts an all-gather as a ring would send it."""

    def __init__(self, traffic: Traffic) -> None:
        self._traffic = traffic

    def all_to_all_single(
        self, received: Tensor, sent: Tensor, *sizes: list[int]
    ) -> "CountingGroup":
        self._traffic.sent += sent.nbytes
        self._traffic.received += received.nbytes
        return self

    def all_gather_single(self, whole: Tensor, part: Tensor) -> "CountingGroup":
        self._traffic.sent += whole.nbytes - part.nbytes
        self._traffic.received += whole.nbytes - part.nbytes
        return self

    def wait(self) -> None:
        pass


class MetaWorker:
    """This stands for a policy worker whose shards are on the meta device."""

    def __init__(self, holdings: Holdings) -> None:
        self._holdings = holdings

    def holdings(self) -> Holdings:
        return self._holdings

    def connect(self, config: SenderConfig) -> None:
        shards = {
            name: torch.empty(held.shape, device=META) for name, held in self._holdings.items()
        }
        self._exchange = Exchange(config.plan, config.rendezvous.join, META, lambda: shards)

    def send_weights(self, with_frozen: bool) -> None:
        for _ in self._exchange.buckets(with_frozen):
            pass


class MetaEngine:
    """This stands for a vLLM engine, which under EP gives each rank a run of the experts."""

    def __init__(self, spec: EngineSpec) -> None:
        self._spec = spec

    def needs(self) -> list[Needs]:
        ranks, base_model = self._spec.devices_per_engine, self._spec.base_model
        needs = Needs(adapted=frozenset(lora_weights(base_model)))
        if self._spec.policy.generation.vllm_cfg.expert_parallel_size == 1:
            return [needs] * ranks
        runs = torch.arange(base_model.config.dimensions.experts).chunk(ranks)
        return [replace(needs, experts=frozenset(run.tolist())) for run in runs]

    def connect(self, connectors: Sequence[Connector]) -> None:
        colocated = self._spec.policy.generation.colocated.enabled
        self._sources = [] if colocated else [connect(META) for connect in connectors]

    def receive_weights(self, with_frozen: bool) -> list[str]:
        for source in self._sources:
            for _ in source.buckets(with_frozen):
                pass
        return []


class CountingCluster:
    """This cluster's actors are `objects`, in the order of spawning. It counts their calls."""

    in_process = False
    loop = None

    def __init__(self, objects: Sequence[object], nodes: int) -> None:
        self.calls = 0
        self.nodes = [SimpleNamespace(gpu_ids=[])] * nodes
        self._objects = iter(objects)

    def spawn(self, label: str, *placement: object, **options: object) -> Any:
        target = next(self._objects)

        def call(method: Callable[..., Any], *args: object) -> Pending[Any]:
            self.calls += 1
            future: Future[Any] = Future()
            future.set_result(getattr(target, method.__name__)(*args))
            return Pending(future, label, method.__name__)

        return SimpleNamespace(call=call)

    def rendezvous(self, node: int) -> str:
        return ""


_built: dict[str, list[Holdings]] = {}


def build_holdings(model: ModelConfig, layout: Layout, ranks: int) -> list[Holdings]:
    """Parallelize the model as each rank in turn, unless an earlier case has done so.

    A dense model's blocks are all sharded alike, so only its first is built.
    """
    blocks = model.text.num_hidden_layers
    if model.family.is_dense and not model.lora and blocks > 1:
        one_block = {"num_hidden_layers": 1, "layer_types": model.text.layer_types[:1]}
        first = ModelConfig.of(model.raw | one_block, {}, "the first block")
        return [
            {
                name.replace("layers.0.", f"layers.{block}."): shard
                for name, shard in held.items()
                for block in range(blocks)
            }
            for held in build_holdings(first, layout, ranks)
        ]
    key = repr((sorted(model.raw.items()), model.lora, layout, ranks))
    if key not in _built:
        _built[key] = [_holdings_of_rank(model, layout, rank, ranks) for rank in range(ranks)]
    return _built[key]


def _holdings_of_rank(model: ModelConfig, layout: Layout, rank: int, ranks: int) -> Holdings:
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    try:
        shapes = CausalLM(model.parsed, tower=model.tower)
        if model.lora:
            model.lora.add_to(shapes)
        parallelize(shapes, layout, META)
        return holdings_of(shapes, torch.bfloat16)
    finally:
        dist.destroy_process_group()
        _clear_sharding_prop_cache()  # It would give the next rank this one's device meshes.


def measure(recipe: str, *overrides: str) -> Report:
    """Plan the sync of a recipe, and run it once."""
    config: Any = load_config(RECIPES / f"{recipe}.yaml", ["policy.precision=bfloat16", *overrides])
    model = architecture(config.policy).with_lora(config.policy.dtensor_cfg.lora_cfg, seed=0)
    names = engine_name_map(CausalLM(model.parsed))
    base_model: Any = SimpleNamespace(config=model, engine_names=names)
    spec = EngineSpec("vllm", config.policy, base_model, Path(), [], "cuda")
    ranks = len(config.policy_devices)
    workers = [MetaWorker(held) for held in build_holdings(model, config.policy.layout, ranks)]
    engines = [MetaEngine(spec) for _ in config.generation_devices[:: spec.devices_per_engine]]
    cluster: Any = CountingCluster([*workers, *engines], config.cluster.num_nodes)
    policy = Policy(cluster, config.policy, config.policy_devices)
    generator = Generator(cluster, spec, config.generation_devices)
    traffic = [Traffic() for _ in config.devices]

    def join(rendezvous: Rendezvous, members: Ranks, device_type: str) -> CountingGroup:
        return CountingGroup(traffic[rendezvous.rank])

    with mock.patch.object(Rendezvous, "join", join):
        began = time.process_time()
        transfer = WeightTransfer(cluster, policy, generator)
        planning_seconds = time.process_time() - began
    cluster.calls = 0
    transfer.run(with_frozen=False)
    return Report(cluster.calls, traffic[:ranks], traffic[ranks:], planning_seconds)


def main(cases: Sequence[str]) -> None:
    print("case                 calls  GB sent by a worker:  GB received by   planning")
    print("                               busiest      mean  the busiest rank  CPU s")
    for case in cases:
        report = measure(*CASES[case])
        sent = [worker.sent / 1e9 for worker in report.workers]
        received = max(rank.received for rank in report.workers + report.engines) / 1e9
        print(
            f"{case:20} {report.calls:5} {max(sent):11.3f} {sum(sent) / len(sent):9.3f} "
            f"{received:17.3f} {report.planning_seconds:6.1f}",
            flush=True,
        )


if __name__ == "__main__":
    main(sys.argv[1:] or list(CASES))
