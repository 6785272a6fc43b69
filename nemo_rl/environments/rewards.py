"""Which function or class scores an environment's replies, and how it is found."""

import importlib
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from types import ModuleType
from typing import Any

from nemo_rl.config.data import EnvConfig, OwnEnvConfig, ScoringConfig
from nemo_rl.data.chat.reasoning import after_reasoning
from nemo_rl.environments.math.notation import ascii_symbols, without_digit_groups
from nemo_rl.errors import UserError
from nemo_rl.files import expanded
from nemo_rl.redaction import redact

Reward = Callable[[str, str, Any], float]

_NUMBER = re.compile(r"(-?(?:\d+(?:\.\d+)?|(?<![\w.])\.\d+))(/\d|[eE][-+]?\d|\^)?")
_LONGEST_EXCERPT = 500
_LONGEST_SECRET = 10_000


def excerpt(text: str) -> str:
    """Shorten a message from the user's code, since it is logged for every sample that it fails.

    Part of a secret would not be recognized later, so the cut is made between words.
    """
    if len(text) <= _LONGEST_EXCERPT:
        return text
    start = redact(text[: _LONGEST_EXCERPT + _LONGEST_SECRET])[:_LONGEST_EXCERPT]
    return f"{start.rpartition(' ')[0]} ... ({len(text):,} characters)".lstrip()


def first_integer_reward(prompt: str, response: str, answer: str) -> float:
    """Return 1 if the first number after the reasoning has the value of `answer`."""
    expected = _NUMBER.fullmatch(_plain_numbers(answer).strip())
    if not expected or expected[2]:
        raise ValueError(f"cannot read the expected answer {answer!r} as an integer")
    first = _NUMBER.search(_plain_numbers(after_reasoning(response)))
    # In 12/5, 12e3 or 12^2, the 12 is only a part of the number.
    return float(first is not None and not first[2] and Decimal(first[1]) == Decimal(expected[1]))


def _plain_numbers(text: str) -> str:
    return without_digit_groups(ascii_symbols(text))


def warm_math(reward: Reward) -> None:
    """The first reply loads a LaTeX grammar, which should not count against its time limit."""
    reward("", r"Answer: $\frac{1}{2}$", "0.5")


@dataclass(frozen=True)
class RewardSpec:
    target: str
    """path/to/file.py:function or module:function."""
    scoring: ScoringConfig
    folder: Path
    """Where the command was run: relative paths and the user's own modules start here."""
    warm_up: Callable[[Reward], None] | None = None
    own_name: str | None = None
    """Of the user's environment, if `target` is a class."""

    @classmethod
    def of(cls, name: str, config: EnvConfig) -> "RewardSpec":
        if own := config.own.get(name):
            return cls(own.class_path, own, Path.cwd(), own_name=name)
        if name == "python":
            return cls(config.python.reward or "", config.python, Path.cwd())
        if name == "first_integer":
            return cls(f"{__name__}:first_integer_reward", ScoringConfig(num_workers=1), Path.cwd())
        by_line = config.math.math_verify_impl == "dapo_math_verify"
        function = "answer_line_reward" if by_line else "math_reward"
        return cls(
            f"nemo_rl.environments.math.rewards:{function}", config.math, Path.cwd(), warm_math
        )

    def load_class(self) -> Callable[[str, Any], Any]:
        """Each instance gets its own copy of the kwargs, which it may change."""
        assert isinstance(self.scoring, OwnEnvConfig)
        kwargs = self.scoring.kwargs
        wanted = "a class with __init__(self, prompt, answer, **kwargs) and step(self, reply)"
        with self._found(f"env.{self.own_name}.class_path", "Class", wanted) as kind:
            inspect.signature(kind).bind("prompt", "answer", **kwargs)
            inspect.signature(kind.step).bind("self", "reply")
        return lambda prompt, answer: kind(prompt, answer, **deepcopy(kwargs))

    def load(self) -> Reward:
        wanted = "a function(prompt, response, answer)"
        with self._found("env.python.reward", "function", wanted) as found:
            reward: Reward = found
            inspect.signature(reward).bind("prompt", "response", "answer")
        if self.warm_up:
            self.warm_up(reward)
        return reward

    @contextmanager
    def _found(self, key: str, noun: str, wanted: str) -> Iterator[Any]:
        """The target, for the block to check."""
        place, _, name = self.target.rpartition(":")
        if not place or not name:
            raise UserError(f"{key}={self.target}: write path/to/file.py:{noun} or module:{noun}")
        try:
            yield getattr(self._module(place), name)
        except (Exception, SystemExit) as error:
            cause = excerpt(f"{type(error).__name__}: {error}")
            raise UserError(f"{key}={self.target} does not give {wanted}: {cause}") from error

    def _module(self, place: str) -> ModuleType:
        if not place.endswith(".py"):
            sys.path.append(str(self.folder))
            return importlib.import_module(place)
        path = self.folder / expanded(place)
        sys.path.append(str(path.parent))
        spec = importlib.util.spec_from_file_location("user_reward", path)
        assert spec is not None and spec.loader is not None
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module
