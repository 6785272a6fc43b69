"""This module ranks the layouts that fit a run's GPUs by the predicted time of an update."""

import math
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import product
from typing import Any, NamedTuple

from pydantic import ValidationError

from nemo_rl.config.base_run import Config
from nemo_rl.errors import UserError
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.parallel.layout import Dimensions, Layout, clashes
from nemo_rl.plan.checks import check_model
from nemo_rl.plan.estimate import Plan, estimate
from nemo_rl.plan.gpus import Gpu, speeds_of
from nemo_rl.plan.sizes import ModelSizes
from nemo_rl.plan.step_time import StepTime, StepTimer
from nemo_rl.policy.memory import token_budgets

Change = dict[str, Any]
"""A change maps dotted config keys to their new values."""

AXES = {
    "tensor_parallel_size": "TP",
    "sequence_parallel": "SP",
    "context_parallel_size": "CP",
    "expert_parallel_size": "EP",
    "pipeline_parallel_size": "PP",
    "virtual_pipeline_parallel_size": "virtual",
    "dp_replicate_size": "replicas",
    "activation_checkpointing": "recompute",
    "cpu_offload": "offload",
}
"""These keys of `policy.dtensor_cfg` are chosen. Each has its heading in the ranking."""
HEADROOM = 0.05
"""A layout that leaves less of a GPU free than this ranks last, as memory is only estimated."""
_MOST_STAGES = 16
_VIRTUAL_STAGES = (1, 2, 4)


class Choice(NamedTuple):
    """This is a layout that fits, with the `change` that gives it to the config."""

    change: Change
    plan: Plan
    time: StepTime

    @property
    def is_tight(self) -> bool:
        return self.plan.phases["training"].total > (1 - HEADROOM) * self.plan.gpu.bytes


class Chooser:
    """This plans variants of one config, without parallelizing the model for each."""

    def __init__(self, config: Config, model: ModelConfig, gpu: Gpu) -> None:
        self.config = config
        self.model = model
        self.gpu = gpu
        self._sizes = ModelSizes(model, config.policy.max_total_sequence_length)

    def plan(self, change: Change) -> Plan | None:
        """Return the plan of the changed config, or None if a run would refuse that config."""
        try:
            config = changed(self.config, change)
            layout, ranks = config.policy.layout, len(config.policy_devices)
            if any(clashes(layout, ranks, self.model.dimensions)):
                return None  # `check_model` would take long to word its error.
            check_model(self.model, config)
            self._sizes.check_lora(layout)
            return estimate(config, self.model, self._sizes.counts(layout, ranks), self.gpu)
        except (ValidationError, UserError):
            return None

    def timer(self, config: Config) -> StepTimer:
        ranks, per_node = len(config.policy_devices), config.cluster.gpus_per_node
        return StepTimer(config.policy, self._sizes, speeds_of(self.gpu), ranks, per_node)

    def choice(self, change: Change) -> Choice | None:
        """Return the plan and the time of the changed config, if it is valid and fits."""
        plan = self.plan(change)
        if not plan or plan.problems:
            return None
        time = self.timer(plan.config).update(plan.config.policy.layout, plan.tokens)
        return Choice(change, plan, time)

    def fastest(self, count: int, settings: Change | None = None) -> list[Choice]:
        """Return up to `count` layouts that fit, fastest first but with tight ones last.

        Each also has the `settings`. Estimating memory is the slow part, so the layouts are tried
        in the order of a time that they cannot beat, until none of the rest can rank.
        """
        settings = settings or {}
        config = changed(self.config, settings)
        own, timer = config.policy.layout, self.timer(config)
        unlimited = token_budgets(config.policy, sys.maxsize).train

        def least_seconds(layout: Layout) -> float:
            time = timer.update(layout, unlimited)
            return time.compute + time.transfers

        @cache
        def choice(layout: Layout) -> Choice | None:
            differing = (key for key in AXES if getattr(layout, key) != getattr(own, key))
            axes = {f"policy.dtensor_cfg.{key}": getattr(layout, key) for key in differing}
            return self.choice(settings | axes)

        bounds = {
            layout: least_seconds(layout) for layout in candidates(config, self.model.dimensions)
        }
        best: list[Choice] = []
        for layout in sorted(bounds, key=bounds.__getitem__):
            has_enough = len(best) == count and not best[-1].is_tight
            if has_enough and bounds[layout] > best[-1].time.total:
                break
            if (layout == own or choice(_leaner(layout))) and (found := choice(layout)):
                best = sorted([*best, found], key=_order)[:count]
        return best


def _order(choice: Choice) -> tuple[bool, float, int]:
    return choice.is_tight, choice.time.total, len(choice.change)


def _leaner(layout: Layout) -> Layout:
    """Return a layout that needs less memory. Many share it, and are skipped if it does not fit."""
    return replace(
        layout, dp_replicate_size=1, virtual_pipeline_parallel_size=1, activation_checkpointing=True
    )


def candidates(config: Config, model: Dimensions) -> Iterator[Layout]:
    """Yield the layouts to try that suit the model and the ranks, and first the config's own."""
    ranks, own = len(config.policy_devices), config.policy.layout
    if not any(clashes(own, ranks, model)):
        yield own
    least_ep = _least_expert_parallel_size(config, model)
    for pp in _divisors(ranks, _MOST_STAGES):
        for replicas in _divisors(ranks // pp, config.cluster.num_nodes):
            sharing = ranks // pp // replicas
            for tp, cp, ep, virtual in product(
                _divisors(sharing, config.cluster.gpus_per_node),
                _divisors(sharing, model.query_heads),
                _divisors(sharing, max(model.experts, 1)),
                _VIRTUAL_STAGES,
            ):
                layout = replace(
                    own,
                    tensor_parallel_size=tp,
                    context_parallel_size=cp,
                    expert_parallel_size=ep,
                    pipeline_parallel_size=pp,
                    virtual_pipeline_parallel_size=virtual,
                    dp_replicate_size=replicas,
                )
                if ep < least_ep or any(clashes(layout, ranks, model)):
                    continue
                for sp, recompute, offload in product((False, True), repeat=3):
                    if tp > 1 or not sp:
                        yield replace(
                            layout,
                            sequence_parallel=sp,
                            activation_checkpointing=recompute,
                            cpu_offload=offload,
                        )


def _least_expert_parallel_size(config: Config, model: Dimensions) -> int:
    """Transformer Engine launches kernels for each local expert, a cost that is not predicted.

    So with its experts, no layout gives a rank more of them than the config's own does.
    """
    policy = config.policy
    if policy.backend.experts != "te" and not policy.fp8_cfg.is_native:
        return 1
    own = policy.layout.expert_parallel_size
    return math.gcd(own, len(config.policy_devices), max(model.experts, 1))


def _divisors(number: int, largest: int) -> list[int]:
    return [size for size in range(1, min(number, largest) + 1) if number % size == 0]


def changed(config: Config, change: Change) -> Config:
    """Return `config` with `change`, validated again."""
    tree = config.model_dump(exclude_unset=True)
    for key, value in change.items():
        *parents, name = key.split(".")
        section = tree
        for parent in parents:
            section = section.setdefault(parent, {})
        section[name] = value
    return config.model_validate(tree)
