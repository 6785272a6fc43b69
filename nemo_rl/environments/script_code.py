"""This module lets a function or a class of the calling script travel to other processes.

Such code has no file that another process could import, so it travels as a pickle. The config holds
only a name for it, such as `<script>:my_reward`, and so no pickle reaches a log or a checkpoint.
"""

import os
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from nemo_rl.environments.failures import excerpt
from nemo_rl.errors import UserError

_PREFIX = "<script"
_named: dict[str, "ScriptCode"] = {}


@dataclass(frozen=True)
class ScriptCode:
    """This is a copy of a function or a class, and of the values that it used at the time."""

    name: str
    pickled: bytes
    folders: tuple[str, ...]
    """The script imports modules from these folders. A pickle holds only a module's name."""

    @classmethod
    def of(cls, key: str, code: Callable[..., Any]) -> Self:
        """Copy `code`, or raise a `UserError` that calls it `key`."""
        import cloudpickle  # type: ignore[import-untyped]  # Only a script's own process needs it.

        try:
            pickled = cloudpickle.dumps(code)
        except Exception as error:
            raise UserError(
                f"{key} cannot be sent to another process: {excerpt(str(error))}. It must not use "
                "the run, an open file, a lock or a connection from outside; create what it needs "
                "inside it"
            ) from error
        named = code.func if isinstance(code, partial) else code
        name = getattr(named, "__name__", type(named).__name__).strip("<>")
        return cls(name, pickled, tuple(map(os.path.abspath, sys.path)))

    def path(self, number: int = 1) -> str:
        """Return what stands for the code in a config. `number` tells namesakes apart."""
        return f"{_PREFIX}>:{self.name}" if number == 1 else f"{_PREFIX} {number}>:{self.name}"

    def load(self) -> Any:
        sys.path += [folder for folder in self.folders if folder not in sys.path]
        return pickle.loads(self.pickled)


@contextmanager
def naming(codes: Mapping[str, ScriptCode]) -> Iterator[None]:
    """Inside the `with`, each path in `codes` stands for its code in this process."""
    _named.update(codes)
    try:
        yield
    finally:
        _named.clear()


def named_code(path: str) -> ScriptCode | None:
    return _named.get(path)


def is_of_a_script(path: str) -> bool:
    return path.startswith(_PREFIX)
