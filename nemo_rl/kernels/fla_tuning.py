"""This module shortens the tuning of fla's kernels, which takes minutes on a new machine.

Triton tunes a kernel by compiling and timing each of its candidate configs. For the GPUs and heads
in fla_configs.json, only the config that won there is left as a candidate. For any others, the
candidates are compiled side by side. `tools/tune_fla.py` writes that file.
"""

import json
import os
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

CONFIGS = Path(__file__).with_name("fla_configs.json")
"""This maps a compute capability, a kernel's name and its heads to the text of a config."""
# fla's kernels take their numbers of heads, and the heads' widths, under these names.
_HEAD_ARGUMENTS = ("H", "HV", "K", "V", "D")
_MAX_THREADS = 8


@cache
def shorten_tuning() -> None:
    """Change how the kernels that fla has imported so far are tuned."""
    for tuner in autotuners():
        tuner.early_config_prune = partial(_candidates, tuner, tuner.early_config_prune)


def autotuners() -> list[Any]:
    """Return the Triton `Autotuner` of each kernel that fla has imported."""
    from triton.runtime import Autotuner, Heuristics

    found = {}
    for name, module in list(sys.modules.items()):
        if name.startswith("fla."):
            for kernel in vars(module).values():
                inner = kernel.fn if isinstance(kernel, Heuristics) else kernel
                if isinstance(inner, Autotuner):
                    found[id(inner)] = inner
    return list(found.values())


def capability() -> str:
    return "{}.{}".format(*torch.cuda.get_device_capability())


def heads_of(tuner: Any, arguments: Mapping[str, Any]) -> str:
    """Describe the heads in a kernel's `arguments`, as in "H=16 HV=32 K=128 V=128"."""
    return " ".join(f"{name}={arguments[name]}" for name in _HEAD_ARGUMENTS if name in tuner.keys)


@cache
def shipped_configs() -> dict[str, dict[str, str]]:
    """Return the text of each config that was chosen for this kind of GPU, by kernel and heads."""
    configs: dict[str, dict[str, str]] = json.loads(CONFIGS.read_text()).get(capability(), {})
    return configs


def _candidates(
    tuner: Any, flas_own: Any, configs: list[Any], positional: dict[str, Any], **keywords: Any
) -> list[Any]:
    """Return the configs for Triton to time. A shipped one counts only if fla still allows it."""
    if flas_own:
        configs = flas_own(configs, positional, **keywords)
    by_heads = shipped_configs().get(tuner.base_fn.__name__, {})
    shipped = by_heads.get(heads_of(tuner, positional | keywords))
    for config in configs:
        if str(config) == shipped:
            return [config]
    _compile_side_by_side(tuner, configs, positional, keywords)
    return configs


def _compile_side_by_side(
    tuner: Any, configs: list[Any], positional: dict[str, Any], keywords: dict[str, Any]
) -> None:
    """A config that does not compile raises its error again when Triton times it."""
    import triton

    with (
        ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MAX_THREADS)) as threads,
        triton.AsyncCompileMode(threads, ignore_errors=True),
    ):
        for config in configs:
            only_compile = keywords | config.all_kwargs() | {"warmup": True}
            tuner.fn.run(*positional.values(), **only_compile)
