"""This module lets a function that the config names travel to other processes, as its path."""

import inspect
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Self, cast

from nemo_rl.environments.script_code import ScriptCode
from nemo_rl.environments.spec import Target
from nemo_rl.errors import UserError


@dataclass(frozen=True)
class ImportedFunction:
    """This stands for the function at `target`, which each process imports when it first needs it.

    It is imported as a reward is, so every node must have the file, unless it is a script's.
    """

    target: Target = field(compare=False)
    identity: uuid.UUID = field(default_factory=uuid.uuid4)
    """Copies share this, and so one import. A later run in the same process reads the file anew."""

    def __call__(self, **arguments: Any) -> Any:
        return _imported(self)(**arguments)

    @classmethod
    def of_script(cls, key: str, function: Callable[..., Any]) -> Self:
        """Copy a function of the calling script, with the values that it uses as they are now."""
        copy = ScriptCode.of(key, function)
        return cls(Target(key, copy.path(), copy=copy))

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(_imported(self))

    def check_on(self, address: str) -> None:
        """Import the function in this process, which is on the node at `address`, or refuse it."""
        try:
            _imported(self)
        except UserError as error:
            raise UserError(
                f"on the node {address}, {error}. Every node that trains needs the file at the "
                "same path, and what it imports"
            ) from error


@lru_cache(maxsize=16)
def _imported(function: ImportedFunction) -> Callable[..., Any]:
    with function.target.imported("function", "a function") as found:
        if not callable(found) or inspect.isclass(found) or inspect.iscoroutinefunction(found):
            raise UserError("this must be a plain function, and no class or `async def`")
        inspect.signature(found)
    return cast(Callable[..., Any], found)
