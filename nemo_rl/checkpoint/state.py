"""Weights and optimizer state, through torch.distributed.checkpoint.

Both are flat maps of whole tensors, so any number of ranks can read what any other wrote. The
optimizer's settings are not stored: they come from the config.
"""

import pickle
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.optim import Optimizer

from nemo_rl.errors import UserError


def save_weights(model: nn.Module, folder: Path) -> None:
    dcp.save(model.state_dict(), checkpoint_id=folder)


def load_weights(model: nn.Module, folder: Path) -> None:
    with _reading(folder):
        dcp.load(model.state_dict(), checkpoint_id=folder)


def read_weights(folder: Path, names: set[str]) -> dict[str, torch.Tensor]:
    """The whole tensors `names`, in a process that has no process group."""
    stored = dict(_stored(folder))
    state = {name: _empty(stored[name]) for name in names}
    with _reading(folder), warnings.catch_warnings(action="ignore", category=UserWarning):
        dcp.load(state, checkpoint_id=folder, no_dist=True)
    return state


def save_optimizer(model: nn.Module, optimizer: Optimizer, folder: Path) -> None:
    state = {
        f"{name}/{key}": value
        for name, parameter in model.named_parameters()
        for key, value in optimizer.state.get(parameter, {}).items()
    }
    # Some fused optimizers count steps for each group, not for each parameter.
    state["group_steps"] = tuple(group.get("step") for group in optimizer.param_groups)
    dcp.save(state, checkpoint_id=folder)


def load_optimizer(model: nn.Module, optimizer: Optimizer, folder: Path) -> None:
    parameters = dict(model.named_parameters())
    state = {key: _placeholder(key, stored, parameters) for key, stored in _stored(folder)}
    with _reading(folder):
        dcp.load(state, checkpoint_id=folder)
    for group, step in zip(optimizer.param_groups, state.pop("group_steps"), strict=True):
        if step is not None:
            group["step"] = step
    for key, value in state.items():
        name, _, entry = key.partition("/")
        optimizer.state[parameters[name]][entry] = value
    # The optimizer's own loader knows on which device each entry, such as `step`, belongs.
    optimizer.load_state_dict(optimizer.state_dict())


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


def _placeholder(key: str, stored: Any, parameters: Mapping[str, nn.Parameter]) -> Any:
    """Something for `stored` to be read into, sharded like its parameter if it is shaped so."""
    if not isinstance(stored, TensorStorageMetadata):
        return None
    parameter = parameters.get(key.partition("/")[0])
    if parameter is not None and parameter.shape == stored.size:
        return torch.empty_like(parameter, dtype=stored.properties.dtype)
    return _empty(stored)
