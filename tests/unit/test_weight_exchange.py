"""These tests plan syncs of made-up weights, and run them on threads that talk over gloo."""

import random
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import pairwise, product
from unittest.mock import Mock

import pytest
import torch

from nemo_rl.hf.name_mapping import WeightSlice
from nemo_rl.models.families import family_of
from nemo_rl.weight_sync import handoff
from nemo_rl.weight_sync.buckets import aligned
from nemo_rl.weight_sync.exchange import Exchange
from nemo_rl.weight_sync.handoff import Handoff
from nemo_rl.weight_sync.links import links_apart, links_colocated
from nemo_rl.weight_sync.manifest import HeldShard, Needs, SentTensor
from nemo_rl.weight_sync.plan import plan_sync
from nemo_rl.weight_sync.receiver import Receiver

CPU = torch.device("cpu")
EXPERTS = 6
SHAPES = {"scalar": (), "bias": (3,), "table": (37, 24), "conv": (9, 1, 4), "fused": (4, 10, 12)}


@pytest.fixture(autouse=True)
def _on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))


def span(start, size):
    return slice(start, start + size)


@dataclass
class Model:
    weights: dict
    manifest: dict
    holdings: list

    def shards(self, rank):
        return {
            name: self.weights[name][tuple(map(span, shard.offset, shard.shape))]
            for name, shard in self.holdings[rank].items()
        }


def sharded_model(draw, workers):
    """Each weight is cut unevenly along any dimensions, and lies on any of the workers.

    So some shards are empty or replicated, and a worker may lack a weight, as under pipelining.
    """
    shapes = SHAPES | {"experts": (EXPERTS, 14, 10)}
    values = torch.Generator().manual_seed(draw.randrange(2**31))
    weights = {name: torch.randn(shape, generator=values) for name, shape in shapes.items()}
    holdings = [{} for _ in range(workers)]
    manifest = {"frozen": [], "trained": []}
    for name, shape in shapes.items():
        dtype = draw.choice([torch.bfloat16, torch.float32])
        spans, room = [], workers
        for size in shape:
            count = draw.randint(1, room)
            room //= count
            spans.append(pairwise([0, *sorted(draw.choices(range(size), k=count - 1)), size]))
        boxes = list(product(*spans))
        for number, rank in enumerate(
            draw.sample(range(workers), draw.randint(len(boxes), workers))
        ):
            box = boxes[number % len(boxes)]
            offset, sizes = tuple(at for at, _ in box), tuple(end - at for at, end in box)
            holdings[rank][name] = HeldShard(offset, sizes, dtype, True)
        sources = {name: WeightSlice(name, shape)}
        if name == "experts":
            sources = {
                f"expert {expert} row {row}": WeightSlice(name, (7, 10), expert, row)
                for expert, row in product(range(EXPERTS), (0, 7))
            }
        section = "frozen" if name == "conv" else "trained"
        manifest[section] += [SentTensor(*entry, dtype) for entry in sources.items()]
    return Model(weights, manifest, holdings)


def run_syncs(model, plans, needs, colocated, folder):
    """Run a sync with frozen weights and one without. Return what each engine's rank got."""
    url = (folder / "store").as_uri()
    if colocated:
        senders, connectors = links_colocated(plans, len(needs), url)
    else:
        senders, connectors = links_apart(plans, len(model.holdings), url)

    def send(config):
        rank = config.plan.rank
        exchange = Exchange(config.plan, config.rendezvous.join, CPU, lambda: model.shards(rank))
        lend = Handoff(config.rendezvous, config.handoff, CPU).lend if colocated else list
        for with_frozen in (True, False):
            lend(exchange.buckets(with_frozen))

    def receive(connect):
        source = connect(CPU)
        return [
            [
                (name, tensor.clone())
                for bucket in source.buckets(with_frozen)
                for name, tensor in bucket.tensors()
            ]
            for with_frozen in (True, False)
        ]

    with ThreadPoolExecutor(len(senders) + len(connectors)) as threads:
        sending = threads.map(send, senders)
        received = list(threads.map(receive, connectors))
        list(sending)
    return received


@pytest.mark.parametrize("seed", range(16))
def test_each_rank_gets_exactly_the_tensors_that_it_needs(tmp_path, seed):
    draw = random.Random(seed)
    colocated, workers = seed % 2 == 0, draw.randint(1, 6)
    devices = workers if colocated else draw.randint(1, 4)
    ep = draw.randint(1, 3)
    experts = [
        frozenset(range(rank % ep, EXPERTS, ep)) if ep > 1 else None for rank in range(devices)
    ]
    needs = [Needs(own) for own in experts]
    model = sharded_model(draw, workers)
    plans = plan_sync(
        model.manifest, model.holdings, needs, colocated, draw.choice([1, 2000, 2**20])
    )
    needs *= draw.randint(1, 2) if colocated else 1

    for need, syncs in zip(needs, run_syncs(model, plans, needs, colocated, tmp_path), strict=True):
        for received, sections in zip(syncs, (["frozen", "trained"], ["trained"]), strict=True):
            expected = {
                name: source.of(model.weights[source.weight]).to(dtype)
                for section in sections
                for name, source, dtype in model.manifest[section]
                if need.experts is None or source.expert in {None, *need.experts}
            }
            assert len(received) == len(expected)
            torch.testing.assert_close(dict(received), expected, rtol=0, atol=0)


def test_only_a_tensor_that_is_over_the_limit_makes_a_larger_bucket():
    model = sharded_model(random.Random(0), workers=3)
    needs = [Needs(frozenset(range(rank, EXPERTS, 2))) for rank in range(2)]
    plans = plan_sync(model.manifest, model.holdings, needs, False, bucket_bytes=1500)
    buckets = [planned.bucket for planned in plans[-1].rounds]
    assert max(len(bucket.entries) for bucket in buckets) > 1
    assert all(len(bucket.entries) == 1 or bucket.entries[-1].end <= 1500 for bucket in buckets)


def test_the_replicas_of_a_shard_share_its_sending():
    tensors = [SentTensor(name, WeightSlice(name, (64,)), torch.float32) for name in "abcdef"]
    held = {tensor.name: HeldShard((0,), (64,), torch.float32, True) for tensor in tensors}
    plans = plan_sync({"trained": tensors}, [held] * 3, [Needs()], False, 2**20)
    for plan in plans[:3]:
        (planned,) = plan.rounds
        assert sum(piece.size for piece in planned.outgoing[3]) == 2 * aligned(64 * 4)


def test_shards_that_leave_a_gap_are_refused():
    tensor = SentTensor("table", WeightSlice("table", (8, 2)), torch.float32)
    holdings = [{"table": HeldShard((row, 0), (3, 2), torch.float32, True)} for row in (0, 4)]
    with pytest.raises(ValueError, match="do not hold each value of table once"):
        plan_sync({"trained": [tensor]}, holdings, [Needs()], False, 2**20)


def test_a_value_that_no_piece_writes_arrives_as_nan():
    model = sharded_model(random.Random(0), workers=1)
    (plan,) = plan_sync(model.manifest, model.holdings, [Needs()], True, 2**20)
    dropped = plan.rounds[-1].own.pop()
    exchange = Exchange(plan, None, CPU, lambda: model.shards(0))
    bucket = next(exchange.buckets(with_frozen=False))
    has_nan = [bool(tensor.isnan().any()) for _, tensor in bucket.tensors()]
    assert has_nan == [number == dropped.entry for number in range(len(has_nan))]


def test_a_rank_that_fails_to_load_still_goes_through_every_round():
    """The other ranks would otherwise wait for it, and hide its error."""
    model = sharded_model(random.Random(0), workers=1)
    (plan,) = plan_sync(model.manifest, model.holdings, [Needs()], True, bucket_bytes=1)
    buckets = Exchange(plan, None, CPU, lambda: model.shards(0)).buckets(with_frozen=True)
    loader = Mock(model=torch.nn.Linear(1, 1), needs=Needs())
    loader.loading.return_value = nullcontext(Mock(side_effect=KeyError("unknown name")))
    config = Mock(lora=None, trains_mtp=False, family=family_of("llama"))
    source, base_model = Mock(buckets=lambda _: buckets), Mock(config=config, engine_names={})
    with pytest.raises(KeyError, match="unknown name"):
        Receiver(source, loader, base_model).receive(with_frozen=True)
    assert next(buckets, None) is None


def test_expandable_segments_are_off_only_while_buckets_are_lent():
    read, write = (
        torch._C._accelerator_getAllocatorSettings,
        torch._C._accelerator_setAllocatorSettings,
    )
    original, users = read(), "expandable_segments:True,max_split_size_mb:512"
    write(users)
    try:
        with handoff._shareable_allocations():
            assert read() == f"{users},expandable_segments:False"
        assert read() == users
    finally:
        write(original or "expandable_segments:False")
