"""These planners let torch.distributed.checkpoint save and load `LocalShard` values.

torch's default planners would mistake a rank's shard for the full tensor, and would save the
shard's padding too.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import (
    DefaultLoadPlanner,
    DefaultSavePlanner,
    create_default_local_load_plan,
    create_default_local_save_plan,
)
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import (
    LoadPlan,
    SavePlan,
    TensorWriteData,
    WriteItem,
    WriteItemType,
)
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from nemo_rl.parallel.shards import LocalShard


class ShardSavePlanner(DefaultSavePlanner):
    """This saves each shard at its offset. If several ranks hold a shard, one writes it."""

    def __init__(self) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)

    def create_local_plan(self) -> SavePlan:
        shards, others = _split_off_shards(self.state_dict)
        plan = create_default_local_save_plan(others, self.is_coordinator)
        items = [_write_item(name, shard) for name, shard in shards.items() if shard.values.numel()]
        self.plan = replace(plan, items=plan.items + items)
        return self.plan

    def lookup_object(self, index: MetadataIndex) -> Any:
        value = self.state_dict[index.fqn]
        return value.values if isinstance(value, LocalShard) else value


class ShardLoadPlanner(DefaultLoadPlanner):
    """This fills each shard from the saved chunks that overlap it, whatever their layout."""

    def __init__(self) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)

    def set_up_planner(
        self, state_dict: dict[str, Any], metadata: Any = None, is_coordinator: bool = False
    ) -> None:
        """Set `state_dict` ourselves, and give the base class an empty one.

        The base class would replace any value of a type that it does not know, such as
        `LocalShard`, with None.
        """
        super().set_up_planner({}, metadata, is_coordinator)
        self.state_dict = self.original_state_dict = state_dict

    def create_local_plan(self) -> LoadPlan:
        assert self.metadata is not None
        shards, others = _split_off_shards(self.state_dict)
        plan = create_default_local_load_plan(others, self.metadata)
        for name, shard in shards.items():
            stored: Any = self.metadata.state_dict_metadata[name]
            if tuple(stored.size) != shard.full_shape:
                raise ValueError(f"{name} has shape {tuple(stored.size)}, not {shard.full_shape}")
            if shard.values.numel():
                plan.items += create_read_items_for_chunk_list(name, stored, [_chunk(shard)])
        return plan

    def lookup_tensor(self, index: MetadataIndex) -> torch.Tensor:
        value = self.state_dict[index.fqn]
        tensor: torch.Tensor = value.values if isinstance(value, LocalShard) else value
        return tensor


def _split_off_shards(state: Mapping[str, Any]) -> tuple[dict[str, LocalShard], dict[str, Any]]:
    shards = {name: value for name, value in state.items() if isinstance(value, LocalShard)}
    return shards, {name: value for name, value in state.items() if name not in shards}


def _chunk(shard: LocalShard) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(shard.offset), shard.values.shape)


def _write_item(name: str, shard: LocalShard) -> WriteItem:
    properties = TensorProperties(dtype=shard.values.dtype)
    data = TensorWriteData(_chunk(shard), properties, torch.Size(shard.full_shape))
    return WriteItem(MetadataIndex(name, shard.offset), WriteItemType.SHARD, tensor_data=data)
