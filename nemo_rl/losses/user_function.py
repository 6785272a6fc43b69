"""A user's loss or estimator asks for its inputs by the names of its parameters."""

import inspect
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from nemo_rl.errors import RunStopped, UserError, did_you_mean

_PACKAGE = Path(__file__).parents[1]


@dataclass(frozen=True)
class UserFunction:
    """This calls a user's function, and names it in any error."""

    label: str
    """Errors start with this, such as `loss_fn.path=losses.py:reinforce`."""
    function: Callable[..., Any]
    inputs: tuple[str, ...]
    """The function has parameters with these names, and gets only these inputs."""
    kwargs: Mapping[str, Any]

    @classmethod
    def of(
        cls,
        label: str,
        function: Callable[..., Any],
        kwargs: Mapping[str, Any],
        offered: Collection[str],
    ) -> Self:
        """Match the function's parameters with the `offered` inputs and `kwargs`, or refuse it."""
        signature = inspect.signature(function)
        if taken := kwargs.keys() & set(offered):
            raise UserError(f"{label}: {min(taken)} is an input, and cannot be one of the kwargs")
        for name, parameter in signature.parameters.items():
            is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            is_given = name in offered or name in kwargs
            if not (is_given or is_variadic or parameter.default is not parameter.empty):
                raise UserError(
                    f"{label} has the parameter {name}, which is neither an input nor one of its "
                    f"kwargs; {did_you_mean(name, offered)}"
                )
        inputs = tuple(name for name in signature.parameters if name in offered)
        try:
            signature.bind(**dict.fromkeys(inputs), **kwargs)
        except TypeError as error:
            raise UserError(f"{label} cannot take its inputs and kwargs: {error}") from error
        return cls(label, function, inputs, kwargs)

    def __call__(self, inputs: Mapping[str, Any]) -> Any:
        with self.blamed():
            return self.function(**{name: inputs[name] for name in self.inputs}, **self.kwargs)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Turn an exception into `RunStopped`, with the user's part of its traceback.

        A restart would only meet the same exception again.
        """
        try:
            yield
        except (RunStopped, UserError):
            raise
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            theirs = [it for it in frames if not Path(it.filename).is_relative_to(_PACKAGE)]
            where = "".join(traceback.format_list(theirs)).rstrip()
            raise self.fault(f"raised {type(error).__name__}: {error}\n{where}") from error

    def fault(self, what: str) -> RunStopped:
        return RunStopped(f"{self.label} {what}")


@contextmanager
def as_a_trial() -> Iterator[None]:
    """Report a function's fault on made-up inputs as a mistake in the run's inputs."""
    try:
        yield
    except RunStopped as error:
        raise UserError(f"in a trial on made-up samples, {error}") from error


def described(value: Any) -> str:
    """Say what a function returned, for an error."""
    if isinstance(value, Tensor):
        return f"a tensor of shape {list(value.shape)}" if value.ndim else "a single number"
    return "None" if value is None else f"a value of type {type(value).__name__}"
