"""The generation actors of a run, as one generator."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Concatenate, ParamSpec, TypeVar

import numpy as np

from nemo_rl.cluster.actors import Actor, Pending, first_done, results
from nemo_rl.cluster.placement import Cluster
from nemo_rl.config.schema import Device
from nemo_rl.generation.engine import Engine, EngineSpec, Group, Request, start_engine
from nemo_rl.transfer.links import Broadcast, Link

P = ParamSpec("P")
R = TypeVar("R")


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
        self.receivers = len(devices) * spec.tenancy.engines
        places = [*devices[:: spec.devices_per_replica]] * spec.tenancy.engines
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

    def start(self) -> list[Pending[None]]:
        return [replica.build(start_engine, self.spec) for replica in self._replicas]

    def connect(self, broadcast: Broadcast | None) -> list[Pending[None]]:
        width, count = (
            self.spec.devices_per_replica,
            len(self._replicas) // self.spec.tenancy.engines,
        )
        return [
            replica.call(Engine.connect, Link(broadcast, 1 + number * width, number // count))
            for number, replica in enumerate(self._replicas)
        ]

    def on_all(
        self, method: Callable[Concatenate[Engine, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> list[Pending[R]]:
        return [replica.call(method, *args, **kwargs) for replica in self._replicas]

    def generate(self, requests: list[Request], seed: Sequence[int]) -> Iterator[Group]:
        """Groups as they finish. Each replica samples from its own stream of `seed`."""
        count = len(self._replicas)
        seeds = np.random.SeedSequence(seed).generate_state(count).tolist()
        shares = {replica: requests[i::count] for i, replica in enumerate(self._replicas)}
        results(
            [
                replica.call(Engine.submit, share, own_seed)
                for (replica, share), own_seed in zip(shares.items(), seeds, strict=True)
            ]
        )
        owed = {replica: len(share) for replica, share in shares.items()}
        collecting = {replica.call(Engine.collect): replica for replica in owed if owed[replica]}
        while collecting:
            call = first_done(list(collecting))
            replica, groups = collecting.pop(call), call.result()
            owed[replica] -= len(groups)
            if owed[replica]:
                collecting[replica.call(Engine.collect)] = replica
            yield from groups
