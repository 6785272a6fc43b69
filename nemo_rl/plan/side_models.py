"""This module checks a run's side models, such as a teacher, and counts their memory."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple, TypeVar

from nemo_rl.config.base_run import Config, SideModelConfig
from nemo_rl.config.policy import PolicyConfig
from nemo_rl.config.side_keys import naming_section
from nemo_rl.files import expanded
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.plan.shapes import architecture
from nemo_rl.plan.sizes import ModelSizes
from nemo_rl.policy.memory_estimate import PersistentBytes, RankParameterCounts, persistent_bytes

T = TypeVar("T")


@dataclass(frozen=True)
class SideCounts:
    """This describes one side model, with what the first rank of each of its stages holds."""

    name: str
    config: PolicyConfig
    model: ModelConfig
    stages: list[RankParameterCounts]


class RankState(NamedTuple):
    """These bytes stay allocated on one rank, for all the models that it holds."""

    anywhere: PersistentBytes
    on_gpu: PersistentBytes


def as_used(model: ModelConfig, config: PolicyConfig, seed: int) -> ModelConfig:
    """Return a side model's config with what the run adds to it, for both a run and its plan."""
    return model.with_head(config, seed).with_lora(config.dtensor_cfg.lora_cfg, seed)


def side_architecture(side: SideModelConfig, seed: int) -> ModelConfig:
    """Return the config of a side model, without its weights."""
    return _shapes(side.config, seed)[0]


def count_side_models(config: Config) -> list[SideCounts]:
    """Count the parameters of each side model under its layout, which must suit the model."""
    found = []
    for name, side in config.side_models.items():
        with naming_section(name):
            model, sizes = _shapes(side.config, config.schedule.seed)
        stages = sizes.counts(side.config.layout, len(config.policy_devices))
        if not side.is_trained:
            stages = [replace(stage, frozen=stage.held) for stage in stages]
        found.append(SideCounts(name, side.config, model, stages))
    return found


def rank_states(
    config: Config, counts: Sequence[RankParameterCounts], sides: Sequence[SideCounts]
) -> list[RankState]:
    """Estimate the state of the fullest rank of each of the policy's stages, given in `counts`."""
    states = []
    for stage, of_stage in enumerate(counts):
        own = persistent_bytes(of_stage, config.policy, "reference" in config.frozen_models)
        anywhere, on_gpu = [own], [own.on_gpu(config.policy)]
        for side in sides:
            sharing = on_same_gpus(side.stages, stage, len(counts))
            state = max((persistent_bytes(it, side.config, False) for it in sharing), key=sum)
            anywhere.append(state)
            on_gpu.append(state.on_gpu(side.config))
        states.append(RankState(_added(anywhere), _added(on_gpu)))
    return states


def on_same_gpus(by_stage: Sequence[T], stage: int, stages: int) -> Sequence[T]:
    """Return the entries of `by_stage` whose ranks overlap another pipeline's `stage` of `stages`.

    Both pipelines divide the same ranks into equal runs.
    """
    return by_stage[stage * len(by_stage) // stages : -(-(stage + 1) * len(by_stage) // stages)]


def _added(states: Sequence[PersistentBytes]) -> PersistentBytes:
    return PersistentBytes(*map(sum, zip(*states, strict=True)))


def _shapes(config: PolicyConfig, seed: int) -> tuple[ModelConfig, ModelSizes]:
    folder = expanded(config.model_name)
    where = str(folder.resolve()) if folder.is_dir() else ""
    return _cached_shapes(type(config), json.dumps(config.model_dump(mode="json")), where, seed)


@lru_cache(maxsize=8)
def _cached_shapes(
    config_class: type[PolicyConfig], as_json: str, folder: str, seed: int
) -> tuple[ModelConfig, ModelSizes]:
    """Build a model's shapes only once, since choosing a layout makes thousands of plans.

    `folder` tells apart two models that have the same relative path.
    """
    config = config_class.model_validate_json(as_json)
    model = as_used(architecture(config), config, seed)
    return model, ModelSizes(model, config.max_total_sequence_length)
