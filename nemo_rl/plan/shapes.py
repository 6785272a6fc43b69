"""This module finds a model's config and one rank's parameter counts, from one process.

It loads no weights.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import yaml
from torch.testing._internal.distributed.fake_pg import FakeStore

from nemo_rl.checkpoint.hub import fetch
from nemo_rl.config.policy import PolicyConfig
from nemo_rl.files import expanded, read_text
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.parallel.layout import Layout
from nemo_rl.parallel.parallelize import parallelize
from nemo_rl.policy.memory_estimate import RankParameterCounts

ARCHITECTURES: dict[str, dict[str, Any]] = yaml.safe_load(
    read_text(Path(__file__).with_name("architectures.yaml"))
)
TOWERS: dict[str, dict[str, Any]] = yaml.safe_load(
    read_text(Path(__file__).with_name("towers.yaml"))
)
_SUB_CONFIGS = ("text_config", "vision_config")


def architecture(policy: PolicyConfig) -> ModelConfig:
    """Return the config of the policy's model.

    This asks the hub only for a model that is neither a local folder nor in `ARCHITECTURES`.
    """
    name = policy.model_name
    overrides = policy.hf_config_overrides
    if name not in ARCHITECTURES or expanded(name).is_dir():
        model = ModelConfig.read(fetch(name, "policy.model_name"), overrides)
    elif "text_config" in ARCHITECTURES[name]:
        model = ModelConfig.of(ARCHITECTURES[name], overrides, name)
    elif name in TOWERS and not policy.freeze_vision_tower:
        model = ModelConfig.of(TOWERS[name] | {"text_config": ARCHITECTURES[name]}, overrides, name)
    else:
        # This entry describes only the text model, so the `text_config` overrides move to the top
        # level.
        overrides = {**overrides.get("text_config", {}), **overrides}
        overrides = {key: value for key, value in overrides.items() if key not in _SUB_CONFIGS}
        model = ModelConfig.of(ARCHITECTURES[name], overrides, name)
    return model.with_tower(policy.freeze_vision_tower)


@contextmanager
def as_first_of(ranks: int, rank: int = 0) -> Iterator[None]:
    """Make this process one `rank` of a fake process group, whose other ranks do not exist.

    A stage's first rank is the one to plan for, because it gets the largest of any uneven shards.
    """
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    try:
        yield
    finally:
        dist.destroy_process_group()


def count_rank_parameters(
    model: ModelConfig, layout: Layout, ranks: int
) -> list[RankParameterCounts]:
    """Parallelize the model on the meta device, and count what each stage's first rank holds."""
    by_stage = []
    for rank in range(0, ranks, ranks // layout.pipeline_parallel_size):
        with as_first_of(ranks, rank):
            shapes = model.build()
            if model.lora:
                model.lora.check_stages(shapes.stage_parts(layout))
                model.lora.add_to(shapes)
            parallelize(shapes, replace(layout, cpu_offload=False), torch.device("meta"))
            by_stage.append(RankParameterCounts.of(shapes))
    return by_stage
