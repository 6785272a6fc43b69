"""This is the controller's side of generation: it spreads requests over the engine actors."""

import asyncio
import math
import os
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar

import numpy as np

from nemo_rl.cluster.actors import Actor, Pending, results
from nemo_rl.cluster.base import Cluster
from nemo_rl.config.base_run import Device
from nemo_rl.errors import RunStopped
from nemo_rl.generation.engine import Collected, Engine, EngineSpec, Request, Response, start_engine
from nemo_rl.hf.disk_weights import DiskWeights
from nemo_rl.weight_sync.receiver import Connector, NoTrainer

P = ParamSpec("P")
R = TypeVar("R")

# An engine takes no other call during `collect`. If another call may arrive while it samples,
# `collect` returns after this many seconds, so that the call does not have to wait.
_MAX_COLLECT_SECONDS = 0.05
# If a request's `on_steps` is compared with those on other engines, it is called this often.
_REPORT_SECONDS = 0.25


class RoutedRequest(NamedTuple):
    """This is a request with the number of the engine that must answer it."""

    engine: int
    request: Request
    on_steps: Callable[[int], None] | None = None
    """Now and then, this is told the fewest decoding steps that can bring the request's answer.

    They count from its submission, and include any for which it waited. The last call comes just
    before the answer, and gives the exact number.
    """


@dataclass
class _Unanswered:
    future: asyncio.Future[list[Response]]
    on_steps: Callable[[int], None] | None
    steps: int = 0
    """Its engine has run so many decoding steps since its submission."""


@dataclass(eq=False)
class _EngineHandle:
    actor: Actor[Engine]
    unanswered: dict[int, _Unanswered] = field(default_factory=dict)
    """Each unfinished request is kept here under the request's id."""
    is_collecting: bool = False
    submitted_samples: int = 0
    ended_samples: int = 0

    def hand_out(self, collected: Collected) -> None:
        """Answer the requests that have finished, and report every request's steps."""
        answers = {group.request_id: group.responses for group in collected.groups}
        for request_id, request in list(self.unanswered.items()):
            is_answered = request_id in answers
            request.steps += collected.steps
            if request.on_steps:
                request.on_steps(request.steps if is_answered else request.steps + 1)
            if is_answered:
                del self.unanswered[request_id]
                if not request.future.cancelled():
                    request.future.set_result(answers[request_id])


def _environment(spec: EngineSpec) -> dict[str, str]:
    variables = {
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
        "VLLM_NO_USAGE_STATS": "1",
        # On a CPU, this turns on the tests' plugin. With "cpu", vLLM would ignore all plugins.
        "VLLM_TARGET_DEVICE": "torch_cpu" if spec.device_type == "cpu" else "cuda",
        # FlashInfer would compile these kernels with nvcc.
        "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
        "VLLM_USE_FLASHINFER_SAMPLER": "0",
        # Its warnings are about serving, or say at every sync that rotary tables were not loaded.
        "VLLM_LOGGING_LEVEL": os.environ.get("VLLM_LOGGING_LEVEL", "ERROR"),
        "TQDM_DISABLE": "1",  # Ray would print each step of its progress bars on a new line.
    }
    return variables | spec.policy.generation.vllm_cfg.env_vars


class Generator:
    """The generator is all the engines of a run, behind one interface.

    Call `submit` and `generate` only on `cluster.loop`, the asyncio event loop that runs in a
    background thread. Call the other methods from the main thread.
    """

    def __init__(self, cluster: Cluster, spec: EngineSpec, devices: Sequence[Device]) -> None:
        self.spec = spec
        self.loop = cluster.loop
        self.weights_version: int | None = None
        """This is the `version` of the policy at the last weight sync, or None before the first."""
        first_devices = list(devices[:: spec.devices_per_engine]) * spec.allocation.engines
        self._engines: list[_EngineHandle] = []
        for number, (node, first_gpu) in enumerate(first_devices):
            gpus = range(first_gpu, first_gpu + spec.devices_per_engine)
            label = f"generator {number}"
            actor = cluster.spawn(label, spec.module, node, gpus, _environment(spec))
            self._engines.append(_EngineHandle(actor))
        # In one process, a call that collects blocks the loop, and with it a signal's clean-up.
        may_be_interrupted = spec.interleaves or cluster.in_process
        self._collect_seconds = _MAX_COLLECT_SECONDS if may_be_interrupted else math.inf
        self._request_ids = count()
        self._next_submission: tuple[list[RoutedRequest], list[Awaitable[list[Response]]]] = [], []
        self._tasks: set[asyncio.Task[None]] = set()
        self._may_sample = asyncio.Event()
        self._may_sample.set()

    def __len__(self) -> int:
        return len(self._engines)

    def unfinished_samples(self) -> list[int]:
        """Return how many samples each engine has left, as far as it has reported."""
        return [engine.submitted_samples - engine.ended_samples for engine in self._engines]

    def start(self) -> list[Pending[None]]:
        """Begin to build the engines, and return a call to wait on for each."""
        return [engine.actor.build(start_engine, self.spec) for engine in self._engines]

    def connect(self, connectors: Sequence[Connector]) -> list[Pending[None]]:
        """Tell each engine how its weights will arrive, and return a call to wait on for each.

        `connectors` has one entry for each rank of each engine.
        """
        ranks = self.spec.devices_per_engine
        return [
            engine.actor.call(Engine.connect, connectors[number * ranks : (number + 1) * ranks])
            for number, engine in enumerate(self._engines)
        ]

    def load_without_a_trainer(self) -> None:
        """Have the engines read the model's files, in place of `connect` and a weight sync."""
        spec = self.spec
        results(self.connect([NoTrainer] * (len(self) * spec.devices_per_engine)))
        weights = DiskWeights.of(spec.base_model, spec.policy.precision)
        if unset := max(results(self.on_all(Engine.load_from_disk, weights)), key=len):
            raise RunStopped(
                f"loading {spec.policy.model_name} left {len(unset)} of the generator's tensors "
                f"unset or NaN, the first being {unset[0]}"
            )
        self.weights_version = 0

    def on_all(
        self, method: Callable[Concatenate[Engine, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> list[Pending[R]]:
        """Call a method of every engine, and return the pending calls in the engines' order."""
        return [engine.actor.call(method, *args, **kwargs) for engine in self._engines]

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Start no new `collect` call inside the `with` statement, so that sampling pauses.

        This does not wait for a `collect` call that is already running, and requests may still be
        submitted. If the body raises an error, sampling stays paused.
        """
        self.loop.call(self._may_sample.clear)
        yield
        self.loop.call(self._may_sample.set)

    async def generate(self, routed: RoutedRequest) -> list[Response]:
        """Sample the responses to one request, without reseeding the engine.

        Requests that are made in the same round of the event loop reach their engines together.
        """
        gathered, submitted = self._next_submission
        index = len(gathered)
        gathered.append(routed)
        await asyncio.sleep(0)
        if not submitted:
            self._next_submission = [], []
            submitted += self.submit(gathered, seed=None)
        return await submitted[index]

    def submit(
        self, requests: Sequence[RoutedRequest], seed: Sequence[int] | None
    ) -> list[Awaitable[list[Response]]]:
        """Queue `requests`, and return something to await for the responses of each.

        Each engine gets its requests in one call and in order. An engine that gets any is reseeded
        with a seed of its own, derived from `seed`. Its random state then does not depend on what
        it sampled before, which lets a resumed run draw the same samples as an unbroken one. If
        `seed` is None or empty, no engine is reseeded.

        If submitting to an engine or collecting from it fails, awaiting any of that engine's
        unanswered requests raises the error.
        """
        by_engine: dict[int, list[Request]] = {}
        responses: list[Awaitable[list[Response]]] = []
        for number, request, on_steps in requests:
            self._engines[number].submitted_samples += request.samples
            request_id = next(self._request_ids)
            by_engine.setdefault(number, []).append(replace(request, id=request_id))
            future = asyncio.get_running_loop().create_future()
            self._engines[number].unanswered[request_id] = _Unanswered(future, on_steps)
            responses.append(future)
        seeds = np.random.SeedSequence(seed).generate_state(len(self)).tolist() if seed else None
        for number, own_requests in by_engine.items():
            engine = self._engines[number]
            own_seed = seeds[number] if seeds else None
            self._supervise(engine, engine.actor.call(Engine.submit, own_requests, own_seed))
            if not engine.is_collecting:
                engine.is_collecting = True
                self._supervise(engine, asyncio.create_task(self._collect(engine)))
        return responses

    async def _collect(self, engine: _EngineHandle) -> None:
        """Keep the engine at work, and hand out its responses, until it has answered everything."""
        try:
            while engine.unanswered:
                if not self._may_sample.is_set():
                    await self._may_sample.wait()
                    continue  # Another pause may have begun before this task woke.
                seconds = self._collect_seconds
                if len(self) > 1 and any(it.on_steps for it in engine.unanswered.values()):
                    seconds = min(seconds, _REPORT_SECONDS)
                submitted = engine.submitted_samples  # The answer knows nothing of later ones.
                collected = await engine.actor.call(Engine.collect, seconds)
                engine.ended_samples = submitted - collected.unfinished_samples
                engine.hand_out(collected)
        finally:
            engine.is_collecting = False

    def _supervise(self, engine: _EngineHandle, work: Awaitable[None]) -> None:
        """Await `work` in the background. If it fails, so do the engine's unanswered requests."""

        async def supervised() -> None:
            try:
                await work
            except Exception as error:
                while engine.unanswered:
                    _, request = engine.unanswered.popitem()
                    if not request.future.cancelled():
                        request.future.set_exception(error)

        task = asyncio.create_task(supervised())
        self._tasks.add(task)  # The loop itself holds only a weak reference.
        task.add_done_callback(self._tasks.discard)
