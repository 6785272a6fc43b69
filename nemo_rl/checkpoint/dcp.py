"""Weights and optimizer state, through torch.distributed.checkpoint.

Both are flat maps of whole tensors, so any layout can read what any other wrote. The
optimizer's settings are not stored: they come from the config.
"""

import copy
import pickle
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.optim import Optimizer

from nemo_rl.checkpoint.checksums import (
    checksums_of,
    damaged_shards,
    refuse_damaged,
    write_checksums,
)
from nemo_rl.checkpoint.disk import system_error, writing
from nemo_rl.checkpoint.planners import ShardLoadPlanner, ShardSavePlanner
from nemo_rl.errors import UserError
from nemo_rl.models.lora import LoraSpec
from nemo_rl.parallel.parallelize import Parallelizable
from nemo_rl.parallel.shards import LocalShard, ShardSpec

T = TypeVar("T")


def save_weights(model: Parallelizable, folder: Path, lora: LoraSpec | None = None) -> None:
    _save(_weights(model, lora), folder)


def load_weights(model: Parallelizable, folder: Path, lora: LoraSpec | None = None) -> None:
    _verify(folder)
    load_shards(_weights(model, lora), folder)


def load_shards(shards: dict[str, LocalShard], folder: Path) -> None:
    """Fill this rank's part of each named weight, from a folder that has been verified."""
    with _reading(folder):
        dcp.load(shards, checkpoint_id=folder, planner=ShardLoadPlanner())


def read_weights(folder: Path, names: set[str]) -> dict[str, torch.Tensor]:
    """The whole tensors `names`, in a process that has no process group."""
    if not names:
        return {}
    stored = dict(_stored(folder))
    state = {name: _empty(stored[name]) for name in names}
    with _reading(folder), warnings.catch_warnings(action="ignore", category=UserWarning):
        dcp.load(state, checkpoint_id=folder, no_dist=True)
    return state


def save_optimizer(model: Parallelizable, optimizer: Optimizer, folder: Path) -> None:
    state = _optimizer_state(model, optimizer)
    # Some fused optimizers count steps for each group, not for each parameter.
    state["group_steps"] = (optimizer.param_groups[0].get("step"),)
    _save(state, folder)


def load_optimizer(model: Parallelizable, optimizer: Optimizer, folder: Path) -> None:
    _verify(folder)
    parameters = dict(model.named_parameters())
    for key, stored in _stored(folder):
        name, _, entry = key.partition("/")
        if entry:
            blank = _blank(stored, parameters[name], model.shard_specs[name])
            optimizer.state[parameters[name]][entry] = blank
    state = _optimizer_state(model, optimizer)
    state["group_steps"] = None
    with _reading(folder):
        dcp.load(state, checkpoint_id=folder, planner=ShardLoadPlanner())
    if (step := state.pop("group_steps")[0]) is not None:
        for group in optimizer.param_groups:
            group["step"] = copy.deepcopy(step)
    for key, value in state.items():
        name, _, entry = key.partition("/")
        if not isinstance(value, LocalShard):
            optimizer.state[parameters[name]][entry] = value
    # The optimizer's own loader knows on which device each entry, such as `step`, belongs.
    optimizer.load_state_dict(optimizer.state_dict())


def _weights(model: Parallelizable, lora: LoraSpec | None) -> dict[str, LocalShard]:
    """With `lora`, only the adapters: the rest is in the starting model."""
    held = model.local_shards()
    return {name: held[name] for name in lora.weights} if lora else held


def _optimizer_state(model: Parallelizable, optimizer: Optimizer) -> dict[str, Any]:
    """An entry that is shaped like its parameter is cut like it."""
    return {
        f"{name}/{entry}": (
            model.shard_specs[name].local_shard(value)
            if getattr(value, "shape", None) == parameter.shape
            else value
        )
        for name, parameter in model.named_parameters()
        for entry, value in optimizer.state.get(parameter, {}).items()
    }


class _Writer(dcp.FileSystemWriter):
    def write_data(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().write_data(*args, **kwargs)
        except RuntimeError as error:
            # torch 2.11 reports a full disk as "unexpected pos", and sends ranks only that.
            raise system_error(error) or error from None


def _save(state: dict[str, Any], folder: Path) -> None:
    with writing(folder):
        try:
            dcp.save(state, storage_writer=_Writer(folder), planner=ShardSavePlanner())
        except dcp.CheckpointException as error:
            raise next(iter(error.failures.values()))[0] from None
        own = [*folder.glob(f"__{dist.get_rank()}_*.distcp")]
        if dist.get_rank() == 0:
            own.append(folder / ".metadata")
        checksums = dict(_from_all_ranks([*checksums_of(folder, own).items()]))
        if dist.get_rank() == 0:
            write_checksums(folder, checksums)


def _verify(folder: Path) -> None:
    refuse_damaged(_from_all_ranks(damaged_shards(folder, dist.get_rank(), dist.get_world_size())))


def _from_all_ranks(entries: list[T]) -> list[T]:
    gathered: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, entries)
    return [entry for ranks_entries in gathered for entry in ranks_entries]


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except (dcp.CheckpointException, OSError, EOFError, pickle.UnpicklingError) as error:
        failures = getattr(error, "failures", None)
        cause = next(iter(failures.values()))[0] if failures else error
        raise UserError(f"cannot read {folder}, which may be damaged: {cause!r}") from error


def _stored(folder: Path) -> list[tuple[str, Any]]:
    with _reading(folder):
        return list(dcp.FileSystemReader(folder).read_metadata().state_dict_metadata.items())


def _empty(stored: TensorStorageMetadata) -> torch.Tensor:
    return torch.empty(stored.size, dtype=stored.properties.dtype)


def _blank(stored: Any, parameter: nn.Parameter, piece: ShardSpec) -> Any:
    """Something for `stored` to be read into. Padding is in no file, and stays zero."""
    if not isinstance(stored, TensorStorageMetadata):
        return None
    if tuple(stored.size) == piece.shape:
        return torch.zeros_like(parameter, dtype=stored.properties.dtype)
    return _empty(stored)
