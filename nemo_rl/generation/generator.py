"""The generation actors of a run, as one generator."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Concatenate, ParamSpec, TypeVar

import numpy as np

from nemo_rl.cluster.actors import Actor, Pending
from nemo_rl.cluster.placement import Cluster
from nemo_rl.config.schema import Device
from nemo_rl.generation.engine import Engine, EngineSpec, Group, Request, Response, start_engine
from nemo_rl.weight_sync.transports import Broadcast, ReceiverConfig

P = ParamSpec("P")
R = TypeVar("R")

Deliver = Callable[[list[Response]], None]

_LONGEST_DEAFNESS = 0.05  # Seconds. An engine takes no other call while it collects.


def _environment(spec: EngineSpec) -> dict[str, str]:
    variables = {
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_TARGET_DEVICE": spec.device_type,
        # Its warnings are about serving, or say at every sync that rotary tables were not loaded.
        "VLLM_LOGGING_LEVEL": os.environ.get("VLLM_LOGGING_LEVEL", "ERROR"),
        "TQDM_DISABLE": "1",  # Ray would print each step of its progress bars on a new line.
    }
    return variables | spec.policy.generation.vllm_cfg.env_vars


class Generator:
    def __init__(self, cluster: Cluster, spec: EngineSpec, devices: Sequence[Device]) -> None:
        self.spec = spec
        self.receivers = len(devices) * spec.allocation.engines
        places = [*devices[:: spec.devices_per_replica]] * spec.allocation.engines
        self._replicas: list[Actor[Engine]] = [
            cluster.spawn(
                f"generator {replica}",
                spec.module,
                node,
                range(first, first + spec.devices_per_replica),
                _environment(spec),
            )
            for replica, (node, first) in enumerate(places)
        ]
        self._numbers = count()
        self._owed: dict[Actor[Engine], dict[int, Deliver]] = {it: {} for it in self._replicas}
        self._collecting: set[Actor[Engine]] = set()
        self._is_paused = False

    def __len__(self) -> int:
        return len(self._replicas)

    def start(self) -> list[Pending[None]]:
        return [replica.build(start_engine, self.spec) for replica in self._replicas]

    def connect(self, broadcast: Broadcast | None) -> list[Pending[None]]:
        width, places = self.spec.devices_per_replica, len(self) // self.spec.allocation.engines
        return [
            replica.call(
                Engine.connect, ReceiverConfig(broadcast, 1 + number * width, number // places)
            )
            for number, replica in enumerate(self._replicas)
        ]

    def on_all(
        self, method: Callable[Concatenate[Engine, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> list[Pending[R]]:
        return [replica.call(method, *args, **kwargs) for replica in self._replicas]

    def submit(self, jobs: Sequence[tuple[Request, Deliver]], seed: Sequence[int] | None) -> None:
        """Any later wait delivers the responses as they finish.

        Requests of one number go to one replica, which has their prefix. Each replica samples from
        its own stream of `seed`.
        """
        shares: dict[Actor[Engine], list[Request]] = {}
        for request, deliver in jobs:
            replica, number = self._replicas[request.number % len(self)], next(self._numbers)
            shares.setdefault(replica, []).append(replace(request, number=number))
            self._owed[replica][number] = deliver
        streams = np.random.SeedSequence(seed).generate_state(len(self)).tolist() if seed else []
        seeds = dict(zip(self._replicas, streams, strict=False))
        for replica, share in shares.items():
            replica.call(Engine.submit, share, seeds.get(replica)).then(lambda _: None)
            self._keep_busy(replica)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """No engine samples between the calls that are made inside."""
        self._is_paused = True
        yield
        self._is_paused = False
        for replica in self._replicas:
            self._keep_busy(replica)

    def _keep_busy(self, replica: Actor[Engine]) -> None:
        if self._owed[replica] and replica not in self._collecting and not self._is_paused:
            self._collecting.add(replica)
            seconds = _LONGEST_DEAFNESS if self.spec.interleaves else math.inf
            replica.call(Engine.collect, seconds).then(partial(self._deliver, replica))

    def _deliver(self, replica: Actor[Engine], groups: list[Group]) -> None:
        finished = [(self._owed[replica].pop(it.number), it.responses) for it in groups]
        self._collecting.remove(replica)
        self._keep_busy(replica)
        for deliver, responses in finished:
            deliver(responses)
