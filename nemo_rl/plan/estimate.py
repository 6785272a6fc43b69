"""This module estimates what a GPU holds in each phase of a step."""

from dataclasses import dataclass, replace
from functools import partial

from nemo_rl.config.base_run import Config
from nemo_rl.config.policy import PolicyConfig
from nemo_rl.generation.engine import EngineAllocation
from nemo_rl.generation.settings import uses_vllm_on_gpus
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.plan.colocation import (
    choose_allocation,
    engine_minimum,
    engine_weights,
    mtp_weights,
    safety_margin,
)
from nemo_rl.plan.gpus import GIB, Gpu
from nemo_rl.plan.host_memory import HostBytes, host_bytes
from nemo_rl.plan.reward_models import reward_model_bytes
from nemo_rl.plan.side_models import SideCounts, count_side_models, on_same_gpus, rank_states
from nemo_rl.policy.memory import SYNC_MARGIN, overhead, token_budgets, tokens_in
from nemo_rl.policy.memory_estimate import (
    PersistentBytes,
    RankParameterCounts,
    itemsize,
    transient_bytes,
)

_SLEEPING_ENGINE = 3 * GIB  # An engine that sleeps keeps its CUDA context and graphs.
# During a sync, a weight exists in two messages, in two buckets, and as the engine's copy.
_COPIES_IN_A_SYNC = 5


@dataclass(frozen=True)
class Phase:
    """This estimates the bytes that one GPU needs in one phase of a step, by what they hold.

    For a sync and for generation, the figures are minimums. The GPU may really hold more then,
    since the trainer moves its state to the host only as far as the engines need room.
    """

    weights: int = 0
    gradients: int = 0
    optimizer: int = 0
    reference: int = 0
    side_models: int = 0
    reward_models: int = 0
    gathered: int = 0
    activations: int = 0
    engines: int = 0
    overhead: int = 0

    @property
    def total(self) -> int:
        return sum(vars(self).values())


@dataclass(frozen=True)
class Plan:
    """A plan is the memory estimate for one config, model and GPU."""

    config: Config
    model: ModelConfig
    parameter_counts: list[RankParameterCounts]
    """These count the parameters that the busiest rank of each pipeline stage holds."""
    stage_peaks: list[int]
    """A GPU of each stage needs this many bytes in training."""
    gpu: Gpu
    state: PersistentBytes
    """The fullest stage keeps these bytes between micro-batches, on the GPU or on the host."""
    tokens: int
    """A training micro-batch has at most this many tokens."""
    allocation: EngineAllocation | None
    """This says how the engines use each GPU. It is None if the run does not generate."""
    phases: dict[str, Phase]
    """Each phase is that of the stage that needs most in it."""
    host: HostBytes
    must_block_for_saves: bool
    """It is true if `async_save` is `auto`, and a node has no room for a background save."""
    side_models: list[tuple[SideCounts, int]]
    """Each side model comes with the most tokens that one of its micro-batches has."""

    @property
    def fullest_stage(self) -> int:
        """This stage needs the most memory in training."""
        return self.stage_peaks.index(max(self.stage_peaks))

    @property
    def overfills_host(self) -> bool:
        return self.gpu.host_bytes is not None and self.host.total > self.gpu.host_bytes

    @property
    def problems(self) -> list[str]:
        """These say why the run does not fit. There are none if it does."""
        problems = [
            f"{name} needs {phase.total / GIB:.1f} GiB of a GPU's {self.gpu.bytes / GIB:.1f}"
            for name, phase in self.phases.items()
            if phase.total > self.gpu.bytes
        ]
        is_vllm = uses_vllm_on_gpus(self.config)
        if is_vllm and self.allocation and not self.allocation.is_fitted:  # vLLM sizes the cache.
            needed = engine_minimum(self.config.policy, self.model)
            given = self.allocation.memory_fraction * self.gpu.bytes
            if needed > given:
                problems.append(
                    f"the generator needs {needed / GIB:.1f} GiB for its weights and one sample, "
                    f"and gpu_memory_utilization={self.allocation.memory_fraction} gives "
                    f"{given / GIB:.1f}"
                )
        if self.gpu.host_bytes and self.overfills_host:
            problems.append(
                f"a node needs {self.host.total / GIB:.1f} GiB of host memory, and has "
                f"{self.gpu.host_bytes / GIB:.1f}"
            )
        return problems


def estimate(
    config: Config, model: ModelConfig, counts: list[RankParameterCounts], gpu: Gpu
) -> Plan:
    """Estimate one GPU's memory in each phase. `policy.precision` must no longer be `auto`.

    Every plan has the phase "training". Engines that sleep add "the sync" and "generation", and
    engines on GPUs of their own add "generation". Each side model adds a phase for its own passes.
    Each stage of `counts` is estimated on its own.
    """
    policy = config.policy
    ranks = len(config.policy_devices)
    allocation = None
    engines_awake = 0
    engines_in_training = 0
    withheld = 0  # The trainer may not use these bytes, although the engines do not fill them.
    if config.generates:
        allocation = choose_allocation(config, model, counts, gpu)
        margin = safety_margin(allocation, policy, model.costs)
        engines_awake = int(allocation.memory_fraction * gpu.bytes) - margin
        if allocation.sleeps:
            engines_in_training = allocation.engines * _SLEEPING_ENGINE
        elif policy.generation.colocated.enabled:
            engines_in_training = engines_awake
            withheld = margin

    sides = count_side_models(config)
    states = rank_states(config, counts, sides)
    always = Phase(reward_models=reward_model_bytes(config), overhead=overhead(ranks))
    outside = replace(always, engines=engines_in_training)
    between_passes = [replace(outside, **state.on_gpu._asdict()) for state in states]
    passes = partial(_passes, between_passes, gpu.bytes - withheld, ranks)
    tokens, training = passes(policy, counts)
    peaks = [phase.total for phase in training]
    fullest = peaks.index(max(peaks))
    phases = {"training": training[fullest]}
    side_plans = []
    for side in sides:
        side_tokens, by_stage = passes(side.config, side.stages)
        phases[f"the {side.name}"] = max(by_stage, key=lambda phase: phase.total)
        side_plans.append((side, side_tokens))
    room_in_rollouts = None
    if allocation and allocation.sleeps:
        # The estimates for the sync and for generation are minimums: the trainer moves the rest of
        # its state to the host if the engines need room. Any engine gets every stage's weights.
        largest = max(stage.largest_full_weight for stage in counts)
        phases["the sync"] = replace(
            always,
            weights=max(held.weights for held in between_passes),
            gathered=_COPIES_IN_A_SYNC * itemsize(policy) * largest,
            engines=engines_in_training + allocation.engines * engine_weights(policy, model),
        )
        phases["generation"] = replace(always, engines=engines_awake)
        unmovable = phases["the sync"].engines + always.total + SYNC_MARGIN
        room_in_rollouts = int((1 - allocation.memory_fraction) * gpu.bytes) - unmovable
    elif allocation and not policy.generation.colocated.enabled:
        phases["generation"] = Phase(engines=engines_awake)
    engines = allocation.engines if allocation else 0
    kept_in_sleep = mtp_weights(policy, model) if allocation and allocation.sleeps else 0
    on_host = partial(host_bytes, config, states, engines, kept_in_sleep, room_in_rollouts)
    async_save = config.checkpointing.async_save
    lacks_room = gpu.host_bytes is not None and on_host(async_save=True).total > gpu.host_bytes
    blocks = config.checkpointing.enabled and async_save == "auto" and lacks_room
    host = on_host(async_save=bool(async_save) and not blocks)
    state = states[fullest].anywhere
    return Plan(
        config,
        model,
        counts,
        peaks,
        gpu,
        state,
        tokens,
        allocation,
        phases,
        host,
        blocks,
        side_plans,
    )


def _passes(
    between_passes: list[Phase],
    usable_bytes: int,
    ranks: int,
    config: PolicyConfig,
    counts: list[RankParameterCounts],
) -> tuple[int, list[Phase]]:
    """Return the token budget of one model, and the peak of each of its stages in `counts`.

    `between_passes` is what each of the policy's stages holds for all the models.
    """
    stages = [
        (it, max(on_same_gpus(between_passes, stage, len(counts)), key=lambda held: held.total))
        for stage, it in enumerate(counts)
    ]
    # All stages get the same micro-batches, so the one with the least room sets their size.
    fitting = min(tokens_in(usable_bytes - held.total, it, config, ranks) for it, held in stages)
    budgets = token_budgets(config, fitting)
    tokens = budgets.logprob if counts[0].only_predicts else budgets.train
    return tokens, [
        replace(held, **max(transient_bytes(it, config, ranks, tokens), key=sum)._asdict())
        for it, held in stages
    ]
