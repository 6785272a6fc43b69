"""This module turns a script's arguments into a config, and starts the run as the command does."""

import gc
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from nemo_rl.algorithms.grpo import GRPO, start_actors
from nemo_rl.api.run import Run
from nemo_rl.cluster.runtime import ray
from nemo_rl.cluster.signals import StopRequest
from nemo_rl.config.grpo_run import GRPORun
from nemo_rl.config.load import load_with_values
from nemo_rl.environments.script_code import ScriptCode, naming
from nemo_rl.errors import UserError
from nemo_rl.run.generation import read_generation_inputs
from nemo_rl.run.launch import is_finished, print_summary, resumed_state, started_loop, tracker_for
from nemo_rl.run.objective import GRPOObjective
from nemo_rl.tracking.process import set_up_process

_KEYS_FOR_CODE = ("path", "reward", "class_path", "agent", "tools")
_one_run = threading.Lock()


def open_run(
    config: str | Path | None = None,
    *overrides: str,
    reward: Callable[..., Any] | None = None,
    **sections: Mapping[str, Any],
) -> Run:
    """Start a run's actors, resume from any checkpoint, and return the run, which must be closed.

    The config is that of `nemo-rl grpo`. The file `config` applies first, then `sections` and
    `reward`, and last the `overrides`, which are written as on the command line. Wherever a config
    names code as `file.py:name`, `sections` may hold the function or the class itself.

        with open_run("my.yaml", reward=my_reward, grpo={"max_num_steps": 10}) as run:
            for step in run.steps():
                run.train(run.sample())
    """
    if not isinstance(config, str | Path | None) or not all(type(it) is str for it in overrides):
        raise UserError(
            "open_run takes a file's path and then overrides as strings; give sections as keyword "
            "arguments, as in open_run(**sections)"
        )
    codes: dict[str, ScriptCode] = {}
    values = _as_config_values(sections, (), codes)
    if reward is not None:
        key = ("env", "python", "reward")
        _set(values, key, _as_config_values(reward, key, codes))
        _set(values, ("data", "default", "env_name"), "python")
    load = partial(load_with_values, config, values, overrides, GRPORun)
    stop = StopRequest()
    return Run(_started(load, codes, stop), stop)


@contextmanager
def _started(
    load: Callable[[], GRPORun], codes: Mapping[str, ScriptCode], stop: StopRequest
) -> Iterator[GRPO]:
    started = time.monotonic()
    with _only_run(), set_up_process(), naming(codes), stop.listening():
        config = load()
        if ray.is_initialized() and not config.cluster.in_process:
            raise UserError(
                "a run starts or joins Ray by itself; call ray.shutdown() first, and set "
                "RAY_ADDRESS to use a cluster"
            )
        # Ray reuses object ids, so an earlier run's reference must not be freed during this one.
        gc.collect()
        objective = GRPOObjective.of(config)
        inputs, engine = read_generation_inputs(config)
        start = partial(start_actors, GRPO, engine, objective)
        with resumed_state(inputs, started, stop) as state, tracker_for(config, state) as tracker:
            is_finished(config, state)  # Such a run still starts, so that it can be evaluated.
            with started_loop(inputs, start, state, tracker) as loop:
                yield replace(loop, advances_schedule=False)
                state.finish_save()
        print_summary(state, tracker)


@contextmanager
def _only_run() -> Iterator[None]:
    if not _one_run.acquire(blocking=False):
        raise UserError("this process already has an open run; call its close() first")
    try:
        yield
    finally:
        _one_run.release()


def _as_config_values(value: Any, key: tuple[str, ...], codes: dict[str, ScriptCode]) -> Any:
    """Return `value` as YAML would give it. Code is added to `codes`, and replaced by its path."""
    if isinstance(value, np.generic):  # A sweep over `np.logspace` gives these.
        value = value.item()
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, Path):
        return str(value)
    if isinstance(value, Mapping):
        return {name: _as_config_values(it, (*key, str(name)), codes) for name, it in value.items()}
    if isinstance(value, list | tuple):
        return [_as_config_values(entry, key, codes) for entry in value]
    if callable(value) and key[-1] in _KEYS_FOR_CODE and "kwargs" not in key:
        code = ScriptCode.of(".".join(key), value)
        path = next(path for path in map(code.path, count(1)) if path not in codes)
        codes[path] = code
        return path
    raise UserError(
        f"{'.'.join(key)} has a value of type {type(value).__name__}, which a config cannot hold; "
        "give a number, a string, a path, a list or a dict. Only a key that takes file.py:name "
        "also takes a function or a class"
    )


def _set(values: dict[str, Any], key: tuple[str, ...], value: Any) -> None:
    """Set one of the keys that `reward` stands for, unless the caller has set it otherwise."""
    node: Any = values
    for name in key[:-1]:
        node = node.setdefault(name, {}) if isinstance(node, dict) else None
    if not isinstance(node, dict) or node.setdefault(key[-1], value) != value:
        raise UserError(f"reward sets {'.'.join(key)}, and so does {key[0]}; remove one of them")
