"""What a GPU holds in each phase of a step."""

from dataclasses import dataclass, replace

from nemo_rl.config.schema import Config
from nemo_rl.generation.engine import EngineAllocation
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.plan.colocation import choose_allocation, engine_weights, least_for_an_engine, unused
from nemo_rl.plan.gpus import GIB, Gpu
from nemo_rl.policy.memory import overhead, token_budgets, tokens_in
from nemo_rl.policy.memory_estimate import (
    PersistentBytes,
    RankParameterCounts,
    itemsize,
    persistent_bytes,
    transient_bytes,
)

_ASLEEP = 3 * GIB  # An engine's CUDA context and graphs.
_COPIES_IN_A_SYNC = 5  # Of a weight: its pieces, the whole, two buckets, and the engine's.


@dataclass(frozen=True)
class Phase:
    """Bytes on one GPU."""

    weights: int = 0
    gradients: int = 0
    optimizer: int = 0
    reference: int = 0
    gathered: int = 0
    activations: int = 0
    engines: int = 0
    overhead: int = 0

    @property
    def total(self) -> int:
        return sum(vars(self).values())


@dataclass(frozen=True)
class Plan:
    config: Config
    model: ModelConfig
    share: RankParameterCounts
    gpu: Gpu
    state: PersistentBytes
    tokens: int
    """In a micro-batch that trains."""
    allocation: EngineAllocation | None
    phases: dict[str, Phase]

    @property
    def problems(self) -> list[str]:
        found = [
            f"{name} needs {phase.total / GIB:.1f} GiB of a card's {self.gpu.bytes / GIB:.1f}"
            for name, phase in self.phases.items()
            if phase.total > self.gpu.bytes
        ]
        is_vllm = self.config.policy.generation.backend != "transformers"
        if is_vllm and self.allocation and not self.allocation.samples:
            least = least_for_an_engine(self.config.policy, self.model)
            if least > (given := self.allocation.memory_fraction * self.gpu.bytes):
                found.append(
                    f"the generator needs {least / GIB:.1f} GiB for its weights and one sample, "
                    f"and gpu_memory_utilization={self.allocation.memory_fraction} gives "
                    f"{given / GIB:.1f}"
                )
        return found


def estimate(config: Config, model: ModelConfig, share: RankParameterCounts, gpu: Gpu) -> Plan:
    """`config` has its precision decided."""
    policy, ranks = config.policy, len(config.policy_devices)
    allocation = choose_allocation(config, model, share, gpu) if config.generates else None
    margin = unused(allocation, policy, model.costs) if allocation else 0
    awake = int(allocation.memory_fraction * gpu.bytes) - margin if allocation else 0
    beside = set_aside = 0
    if allocation and policy.generation.colocated.enabled:
        beside = allocation.engines * _ASLEEP if allocation.sleeps else awake
        set_aside = 0 if allocation.sleeps else margin

    with_reference = "reference" in config.frozen_models
    lasting = persistent_bytes(share, policy, with_reference)
    between = Phase(*lasting.on_gpu(policy), engines=beside, overhead=overhead(ranks))
    tokens = token_budgets(
        policy, tokens_in(gpu.bytes - between.total - set_aside, share, policy, ranks)
    ).train
    fullest = max(transient_bytes(share, policy, ranks, tokens), key=sum)
    phases = {"training": replace(between, **fullest._asdict())}
    if allocation and allocation.sleeps:
        # The trainer moves all else to the host, if the engines need the room.
        phases["the sync"] = Phase(
            weights=between.weights,
            gathered=_COPIES_IN_A_SYNC * itemsize(policy) * share.largest_whole,
            engines=beside + allocation.engines * engine_weights(policy, model),
            overhead=between.overhead,
        )
        phases["generation"] = Phase(engines=awake, overhead=between.overhead)
    elif allocation and not beside:
        phases["generation"] = Phase(engines=awake)
    return Plan(config, model, share, gpu, lasting, tokens, allocation, phases)
