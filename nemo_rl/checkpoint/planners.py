"""Lets torch.distributed.checkpoint save and load boxes of whole tensors.

Its own planners would take a rank's piece for the whole tensor, and would keep the padding.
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
    """Of the ranks that hold the same box, one writes it."""

    def __init__(self) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)

    def create_local_plan(self) -> SavePlan:
        boxes, others = _apart(self.state_dict)
        plan = create_default_local_save_plan(others, self.is_coordinator)
        items = [_write_item(name, box) for name, box in boxes.items() if box.values.numel()]
        self.plan = replace(plan, items=plan.items + items)
        return self.plan

    def lookup_object(self, index: MetadataIndex) -> Any:
        value = self.state_dict[index.fqn]
        return value.values if isinstance(value, LocalShard) else value


class ShardLoadPlanner(DefaultLoadPlanner):
    def __init__(self) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)

    def set_up_planner(
        self, state_dict: dict[str, Any], metadata: Any = None, is_coordinator: bool = False
    ) -> None:
        """The default would replace each box, a type that it does not know, with None."""
        super().set_up_planner({}, metadata, is_coordinator)
        self.state_dict = self.original_state_dict = state_dict

    def create_local_plan(self) -> LoadPlan:
        assert self.metadata is not None
        boxes, others = _apart(self.state_dict)
        plan = create_default_local_load_plan(others, self.metadata)
        for name, box in boxes.items():
            stored: Any = self.metadata.state_dict_metadata[name]
            if tuple(stored.size) != box.full_shape:
                raise ValueError(f"{name} has shape {tuple(stored.size)}, not {box.full_shape}")
            if box.values.numel():
                plan.items += create_read_items_for_chunk_list(name, stored, [_chunk(box)])
        return plan

    def lookup_tensor(self, index: MetadataIndex) -> torch.Tensor:
        value = self.state_dict[index.fqn]
        tensor: torch.Tensor = value.values if isinstance(value, LocalShard) else value
        return tensor


def _apart(state: Mapping[str, Any]) -> tuple[dict[str, LocalShard], dict[str, Any]]:
    boxes = {name: value for name, value in state.items() if isinstance(value, LocalShard)}
    return boxes, {name: value for name, value in state.items() if name not in boxes}


def _chunk(box: LocalShard) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(box.offset), box.values.shape)


def _write_item(name: str, box: LocalShard) -> WriteItem:
    properties = TensorProperties(dtype=box.values.dtype)
    data = TensorWriteData(_chunk(box), properties, torch.Size(box.full_shape))
    return WriteItem(MetadataIndex(name, box.offset), WriteItemType.SHARD, tensor_data=data)
