"""This module saves and loads weights and optimizer state with torch.distributed.checkpoint.

Both are stored as flat maps of full tensors, so any parallel layout can read what any other wrote.
The optimizer's hyperparameters are not stored, because they come from the config. "Every rank" here
means all the ranks that hold the model between them, on all pipeline stages.
"""

import copy
import pickle
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from nemo_rl.checkpoint.checksums import (
    checksums_of,
    damaged_shards,
    refuse_damaged,
    write_checksums,
)
from nemo_rl.checkpoint.disk import writing
from nemo_rl.checkpoint.planners import ShardLoadPlanner, ShardSavePlanner
from nemo_rl.checkpoint.shard_writer import ShardWriter
from nemo_rl.errors import UserError
from nemo_rl.models.heads import SCORE_WEIGHT
from nemo_rl.models.lora import LoraSpec
from nemo_rl.parallel.collectives import Axis
from nemo_rl.parallel.parallelize import Parallelizable
from nemo_rl.parallel.shards import LocalShard, ShardSpec

T = TypeVar("T")
State = dict[str, Any]
"""This is one rank's part of a folder: `LocalShard`s, and whole values that all ranks share."""


def save_weights(model: Parallelizable, folder: Path, lora: LoraSpec | None = None) -> None:
    """Save the weights, or with `lora` only the adapters. Every rank must call this."""
    save_state(weights_state(model, lora), folder, model.mesh.all_stages)


def load_weights(model: Parallelizable, folder: Path, lora: LoraSpec | None = None) -> None:
    """Verify and load what `save_weights` wrote. Every rank must call this."""
    _verify(folder, model.mesh.all_stages)
    load_shards(weights_state(model, lora), folder, model.mesh.all_stages)


def load_shards(shards: dict[str, LocalShard], folder: Path, ranks: Axis) -> None:
    """Fill `shards` in place from the entries of `folder` that have the same names.

    Every rank must call this. It checks no checksums, so the caller must verify `folder` first.
    """
    with _reading(folder):
        dcp.load(
            shards, checkpoint_id=folder, planner=ShardLoadPlanner(), process_group=ranks.group
        )


def read_weights(folder: Path, names: set[str]) -> dict[str, torch.Tensor]:
    """Return the full tensors `names`, on the CPU and in their saved dtypes.

    This needs no process group, and checks no checksums.
    """
    if not names:
        return {}
    stored = dict(_read_metadata(folder))
    state = {name: _empty(stored[name]) for name in names}
    with _reading(folder), warnings.catch_warnings(action="ignore", category=UserWarning):
        dcp.load(state, checkpoint_id=folder, no_dist=True)
    return state


def optimizer_state(model: Parallelizable, optimizer: Optimizer) -> State:
    """Return the optimizer's state for saving. Its tensors are the live ones, not copies."""
    # Some fused optimizers count steps for each parameter group, not for each parameter.
    group_steps = (optimizer.param_groups[0].get("step"),)
    return _parameter_states(model, optimizer) | {"group_steps": group_steps}


def load_optimizer(model: Parallelizable, optimizer: Optimizer, folder: Path) -> None:
    """Verify and load a saved `optimizer_state`. Every rank must call this."""
    _verify(folder, model.mesh.all_stages)
    parameters = dict(model.named_parameters())
    # A new optimizer has no state yet, so each saved entry first needs something to load into.
    for key, stored in _read_metadata(folder):
        name, _, entry = key.partition("/")
        if entry and (name in parameters or model.mesh.pp.size == 1):
            blank = _load_target(stored, parameters[name], model.shard_specs[name])
            optimizer.state[parameters[name]][entry] = blank
    state = _parameter_states(model, optimizer)
    state["group_steps"] = None
    load_shards(state, folder, model.mesh.all_stages)
    step = state.pop("group_steps")[0]
    if step is not None:
        for group in optimizer.param_groups:
            group["step"] = copy.deepcopy(step)
    for key, value in state.items():
        name, _, entry = key.partition("/")
        if not isinstance(value, LocalShard):
            optimizer.state[parameters[name]][entry] = value
    # This moves each entry, such as `step`, to the device on which the optimizer wants it.
    optimizer.load_state_dict(optimizer.state_dict())


def weights_state(model: Parallelizable, lora: LoraSpec | None) -> dict[str, LocalShard]:
    """Return this rank's shards of the weights that a checkpoint holds.

    With `lora` those are only the adapters and any score head, since the other weights are still
    the base model's.
    """
    shards = model.local_shards()
    if not lora:
        return shards
    return {name: shards[name] for name in (*lora.weights, SCORE_WEIGHT) if name in shards}


def _parameter_states(model: Parallelizable, optimizer: Optimizer) -> State:
    """Return the optimizer's state under the keys "parameter name/entry".

    An entry that is shaped like its parameter is sharded like it. Any other DTensor, such as the
    row sums of a factored optimizer, is sharded only as its own placements say.
    """
    state = {}
    for name, parameter in model.named_parameters():
        for entry, value in optimizer.state.get(parameter, {}).items():
            if getattr(value, "shape", None) == parameter.shape:
                value = model.shard_specs[name].local_shard(value)
            elif isinstance(value, DTensor):
                value = ShardSpec(tuple(value.shape)).local_shard(value)
            state[f"{name}/{entry}"] = value
    return state


def save_state(state: State, folder: Path, ranks: Axis) -> None:
    """Write `state` and its checksums. Every rank must call this, and hashes its own files."""
    with writing(folder):
        try:
            dcp.save(
                state,
                storage_writer=ShardWriter(folder),
                planner=ShardSavePlanner(),
                process_group=ranks.group,
            )
        except dcp.CheckpointException as error:
            raise next(iter(error.failures.values()))[0] from None
        own_files = [*folder.glob(f"__{ranks.rank}_*.distcp")]
        if ranks.rank == 0:
            own_files.append(folder / ".metadata")
        checksums = dict(_from_all_ranks([*checksums_of(folder, own_files).items()], ranks))
        if ranks.rank == 0:
            write_checksums(folder, checksums)


def _verify(folder: Path, ranks: Axis) -> None:
    refuse_damaged(_from_all_ranks(damaged_shards(folder, ranks.rank, ranks.size), ranks))


def _from_all_ranks(entries: list[T], ranks: Axis) -> list[T]:
    """All-gather every rank's `entries` into one list."""
    return [entry for of_rank in ranks.gather_objects(entries) for entry in of_rank]


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    """Turn a failure to read `folder` into a UserError."""
    try:
        yield
    except (dcp.CheckpointException, OSError, EOFError, pickle.UnpicklingError) as error:
        failures = getattr(error, "failures", None)
        cause = next(iter(failures.values()))[0] if failures else error
        raise UserError(f"cannot read {folder}, which may be damaged: {cause!r}") from error


def _read_metadata(folder: Path) -> list[tuple[str, Any]]:
    with _reading(folder):
        return list(dcp.FileSystemReader(folder).read_metadata().state_dict_metadata.items())


def _empty(stored: TensorStorageMetadata) -> torch.Tensor:
    return torch.empty(stored.size, dtype=stored.properties.dtype)


def _load_target(stored: Any, parameter: nn.Parameter, shard_spec: ShardSpec) -> Any:
    """Return a tensor to load a saved optimizer entry into, or None if the entry is no tensor.

    `stored` is the entry's metadata. An entry that is shaped like its parameter, such as Adam's
    `exp_avg`, is loaded into a shard of zeros. Padding is never saved, so the load leaves the
    shard's padding as it finds it.
    """
    if not isinstance(stored, TensorStorageMetadata):
        return None
    if tuple(stored.size) == shard_spec.shape:
        return torch.zeros_like(parameter, dtype=stored.properties.dtype)
    return _empty(stored)
