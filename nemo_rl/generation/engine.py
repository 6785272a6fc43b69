"""The protocol that both engines follow: groups go in, and come back as they finish."""

import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from nemo_rl.batch.packing import Image
from nemo_rl.config.policy import PolicyConfig
from nemo_rl.hf.disk_weights import DiskWeights
from nemo_rl.hf.pretrained import HfCheckpoint
from nemo_rl.sampling import Sampling
from nemo_rl.weight_sync.transports import BucketHandle, ReceiverConfig


@dataclass(frozen=True)
class EngineAllocation:
    """How engines occupy each device that generates."""

    engines: int = 1
    memory_fraction: float = 1.0
    """Of a GPU's memory, for all of them while they are awake."""
    sleeps: bool = False
    """Whether they give that up while the policy trains."""
    samples: int | None = None
    """The most that one engine runs at once, if its cache is sized here."""
    cache_bytes: int | None = None
    """Of that cache. Without it, an engine takes what its share leaves."""


@dataclass(frozen=True)
class EngineSpec:
    backend: str
    policy: PolicyConfig
    base_model: HfCheckpoint
    tokenizer_folder: Path
    stop_token_ids: list[int]
    device_type: str
    allocation: EngineAllocation = EngineAllocation()
    interleaves: bool = False
    """Whether requests or weights may come while others are being served."""
    routed_layers: Sequence[int] = ()
    """The blocks whose choices of experts come back with each response."""

    @property
    def expert_dtype(self) -> type[np.integer]:
        return np.uint8 if self.base_model.config.dimensions.experts <= 256 else np.int16

    @property
    def takes_images(self) -> bool:
        return self.base_model.config.tower != "absent"

    @property
    def module(self) -> str:
        """Imported only in generation actors: vLLM changes how transformers reads configs."""
        return f"nemo_rl.generation.{self.backend}.engine"

    @property
    def shares_gpus(self) -> bool:
        return self.device_type == "cuda" and self.policy.generation.colocated.enabled

    @property
    def devices_per_replica(self) -> int:
        return self.policy.generation.vllm_cfg.tensor_parallel_size


@dataclass(frozen=True)
class Request:
    """One prompt, to be continued `samples` times."""

    prompt: np.ndarray
    samples: int
    max_new_tokens: int
    sampling: Sampling
    priority: int = 0
    """The lowest is served first."""
    images: Sequence[Image] = ()
    id: int = 0
    """The generator sets this to a number that is unique in the run."""


@dataclass(frozen=True)
class Response:
    tokens: np.ndarray
    """As sampled, with the end token if there was one."""
    logprobs: np.ndarray
    """Under the distribution that was sampled: after temperature, top-k and top-p."""
    truncated: bool
    experts: np.ndarray | None = None
    """[prompt + tokens - 1, routed layers, top_k] Those that each input went to."""


@dataclass(frozen=True)
class Group:
    request_id: int
    responses: list[Response]


class Engine(Protocol):
    """Starts on meaningless weights, so that a sync that does not happen cannot go unnoticed."""

    def submit(self, requests: list[Request], seed: int | None) -> None:
        """Queue `requests`. With a `seed`, all sampling starts anew from it."""

    def collect(self, seconds: float) -> list[Group]:
        """Work until at least one group has finished, or for `seconds`, but one step at least."""

    def connect(self, receiver_config: ReceiverConfig) -> None: ...

    def begin_update(self) -> None: ...

    def update(self, weights: BucketHandle | DiskWeights) -> None: ...

    def finish_update(self) -> list[str]:
        """Drop all that was cached under the old weights, and name any that were not replaced.

        Unfinished samples keep their tokens, and are computed again before they go on.
        """

    def checksums(self) -> dict[str, int]:
        """Of each tensor that the engine holds, under the engine's own name for it."""

    def sleep(self) -> None:
        """Give up GPU memory. The weights are lost."""

    def wake_weights(self) -> None:
        """Take back the memory for weights, ahead of an update."""

    def wake_cache(self) -> None:
        """Take back the rest, after it."""


def start_engine(spec: EngineSpec) -> Engine:
    engine: Engine = importlib.import_module(spec.module).ENGINE(spec)
    return engine
