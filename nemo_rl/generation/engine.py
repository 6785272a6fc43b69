"""This module defines the protocol of an engine: requests go in, and finished groups come out."""

import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from nemo_rl.batch.images import Image
from nemo_rl.cluster.base import DeviceType
from nemo_rl.config.policy import PolicyConfig
from nemo_rl.hf.disk_weights import DiskWeights
from nemo_rl.hf.pretrained import HfCheckpoint
from nemo_rl.models.layer_inputs import LayerInputs
from nemo_rl.sampling import Sampling
from nemo_rl.weight_sync.manifest import Needs
from nemo_rl.weight_sync.receiver import Connector


@dataclass(frozen=True)
class EngineAllocation:
    """This says how engines use the memory of each device that generates."""

    engines: int = 1
    """This many engines run on each device."""
    memory_fraction: float = 1.0
    """This fraction of a GPU's memory is set aside for all its engines while they are awake.

    vLLM is told its share. The transformers engine just allocates what it needs.
    """
    sleeps: bool = False
    """If this is true, the engines give up that memory while the policy trains."""
    samples: int | None = None
    """One vLLM engine generates at most this many samples at once. None leaves that to vLLM."""
    cache_bytes: int | None = None
    """This is the size of one vLLM engine's KV cache.

    With None, the cache fills the rest of the engine's memory, unless `vllm_kwargs` sets its size.
    """
    is_fitted: bool = False
    """If this is true, the engines take only the memory that `samples` need, with their cache.

    Otherwise one engine takes all that it is allowed, and samples may wait for room in its cache.
    """


@dataclass(frozen=True)
class EngineSpec:
    """The spec holds everything that an actor needs to build its engine."""

    backend: str
    policy: PolicyConfig
    base_model: HfCheckpoint
    tokenizer_folder: Path
    stop_token_ids: list[int]
    device_type: DeviceType
    allocation: EngineAllocation = EngineAllocation()
    interleaves: bool = False
    """If this is true, requests or weights may arrive while other requests are running."""
    routed_layers: Sequence[int] = ()
    """For router replay, responses report the experts chosen in the blocks with these indices.

    It is empty if router replay is off.
    """

    @property
    def expert_dtype(self) -> type[np.integer]:
        return np.uint8 if self.base_model.config.dimensions.experts <= 256 else np.int16

    @property
    def can_report_experts(self) -> bool:
        """vLLM 0.36 needs its prefix cache for that, and has none for latents on a CPU."""
        is_latent = any(layer.latent for layer in self.base_model.config.costs.attentions)
        return not (self.backend == "vllm" and self.device_type == "cpu" and is_latent)

    @property
    def takes_images(self) -> bool:
        return self.base_model.config.tower != "absent"

    @property
    def module(self) -> str:
        """This names the engine's module, which only the process that holds an engine may import.

        The reason is that importing vLLM changes how transformers reads configs.
        """
        return f"nemo_rl.generation.{self.backend}.engine"

    @property
    def shares_gpus(self) -> bool:
        """This is true if the engines run on the same GPUs as the trainer."""
        return self.device_type == "cuda" and self.policy.generation.colocated.enabled

    @property
    def devices_per_engine(self) -> int:
        return self.policy.generation.vllm_cfg.tensor_parallel_size

    def stop_strings(self, request: "Request") -> list[str]:
        """Return all the strings that end a sample of `request`: the config's and its own."""
        return [*(self.policy.generation.stop_strings or ()), *request.stop]


@dataclass(frozen=True)
class Request:
    """A request asks for `samples` continuations of one prompt."""

    prompt: np.ndarray
    """[prompt_tokens] These are the prompt's token ids."""
    samples: int
    max_new_tokens: int
    sampling: Sampling
    priority: int = 0
    """Requests with a lower number are served first.

    By default, vLLM ignores this unless `EngineSpec.interleaves` is true.
    """
    images: Sequence[Image] = ()
    seed: int | None = None
    """If this is set, the request has a random stream of its own, in place of the engine's.

    Its samples then do not depend on the other requests, except through rounding.
    """
    stop: Sequence[str] = ()
    """These strings end a sample, as `policy.generation.stop_strings` do. None may be empty.

    The response keeps the whole token that completes the string.
    """
    id: int = 0
    """`Generator.submit` replaces this with a number that it gives to no other request."""


@dataclass(frozen=True)
class Response:
    """A response is one sampled continuation of a prompt."""

    tokens: np.ndarray
    """[tokens] These are the sampled ids, including the end token if there was one."""
    logprobs: np.ndarray
    """[tokens] These are the log-probabilities after temperature, top-k and top-p.

    Greedy decoding, at a temperature of 0, computes them as at a temperature of 1.
    """
    truncated: bool
    """This is true if the response reached a length limit before it stopped."""
    experts: np.ndarray | None = None
    """[prompt_tokens + tokens - 1, routed_layers, top_k] These are the experts that were chosen.

    The last sampled token has none, because the model never ran on it. This is None without router
    replay.
    """
    drafted: int = 0
    """Under speculative decoding, the policy scored this many draft tokens for the response."""
    accepted: int = 0
    """It accepted this many of them."""


@dataclass(frozen=True)
class Group:
    """A group holds all the responses to one request."""

    request_id: int
    responses: list[Response]


class Collected(NamedTuple):
    """This is what one call of `Engine.collect` achieved."""

    groups: list[Group]
    """These groups finished, in the call's last decoding step."""
    steps: int
    """So many decoding steps gave tokens. Their count is a clock that no timing affects."""
    unfinished_samples: int
    """The engine has so many samples left, which are running or waiting."""


class Engine(Protocol):
    """An engine samples from its own copy of the model, whose weights a sync replaces.

    It starts with meaningless weights, so that a missing sync cannot go unnoticed.
    """

    def submit(self, requests: list[Request], seed: int | None) -> None:
        """Queue `requests`, which are sampled only during calls of `collect`.

        Unless `seed` is None, it reseeds the sampling of these requests and of later ones. It may
        also affect requests that are already running, but none that has a seed of its own.
        """

    def collect(self, seconds: float) -> Collected:
        """Sample until a group finishes or `seconds` pass.

        An engine that has no requests returns at once. If it has any, at least one decoding step
        runs, even if `seconds` is 0.
        """

    def needs(self) -> list[Needs]:
        """Say what each of the engine's ranks wants from a sync."""

    def connect(self, connectors: Sequence[Connector]) -> None:
        """Connect each of the engine's ranks to the policy workers."""

    def receive_weights(self, with_frozen: bool) -> list[str]:
        """Run one sync, and return the names of the weights that hold a NaN afterwards.

        The parameters that the sync should replace are first filled with NaN. So those names are
        of weights that it did not replace in full, or that arrived with a NaN. Buffers and FP8
        values are not filled, so a buffer that was left out goes unnoticed. The names also cover
        an MTP head, which the engine reads from the model's files.

        Everything that was cached under the old weights is dropped. Unfinished samples keep their
        tokens, and their cache is computed again before they go on.
        """

    def load_from_disk(self, weights: DiskWeights) -> list[str]:
        """Do as `receive_weights` does, but read all the weights from the model's files."""

    def checksums(self) -> dict[str, int]:
        """Return a checksum of each of the engine's tensors, under the engine's own names."""

    def record_layers(self, tokens: int) -> None:
        """Begin to record each layer's input, for one prompt of `tokens` that is not cached.

        The engine must run neither compiled code nor CUDA graphs.
        """

    def recorded_layers(self) -> LayerInputs:
        """End the recording, and return it."""

    def sleep(self) -> None:
        """Give up GPU memory. The weights are lost, so a sync must come before any sampling."""

    def wake_weights(self) -> None:
        """Take back the memory for the weights, before a sync."""

    def wake_cache(self) -> None:
        """Take back the memory for the KV cache, after a sync."""


def start_engine(spec: EngineSpec) -> Engine:
    """Import the backend that `spec` names, and build its engine in this process."""
    engine: Engine = importlib.import_module(spec.module).ENGINE(spec)
    return engine
