"""This module says how each process of a sync connects to the others, for each kind of layout."""

from collections.abc import Sequence
from functools import partial

from nemo_rl.weight_sync.exchange import Exchange
from nemo_rl.weight_sync.groups import Rendezvous
from nemo_rl.weight_sync.handoff import Handoff
from nemo_rl.weight_sync.plan import RankPlan
from nemo_rl.weight_sync.receiver import Connector
from nemo_rl.weight_sync.sender import SenderConfig

Links = tuple[list[SenderConfig], list[Connector]]
"""This has an entry for each worker, and one for each rank of each engine."""


def links_apart(plans: Sequence[RankPlan], workers: int, url: str) -> Links:
    """Connect engines on devices of their own, whose ranks take part in the exchange."""
    meetings = [Rendezvous(url, plan.rank, plan.size) for plan in plans]
    senders = [SenderConfig(plans[rank], meetings[rank]) for rank in range(workers)]
    connectors: list[Connector] = [
        partial(Exchange, plans[rank], meetings[rank].join) for rank in range(workers, len(plans))
    ]
    return senders, connectors


def links_colocated(plans: Sequence[RankPlan], engine_ranks: int, url: str) -> Links:
    """Connect engines that share the workers' devices, which they fill in order, over and over."""
    workers = len(plans)
    size = workers + engine_ranks
    on_device = [tuple(range(worker, size, workers)) for worker in range(workers)]
    senders = [
        SenderConfig(plan, Rendezvous(url, plan.rank, size), on_device[plan.rank]) for plan in plans
    ]
    connectors: list[Connector] = [
        partial(Handoff, Rendezvous(url, rank, size), on_device[rank % workers])
        for rank in range(workers, size)
    ]
    return senders, connectors
