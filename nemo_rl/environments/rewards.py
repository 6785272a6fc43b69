"""This module finds and imports the function or class that scores an environment's replies."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from nemo_rl.config.data import EnvConfig, OwnEnvConfig, ScoringConfig
from nemo_rl.errors import UserError
from nemo_rl.files import expanded
from nemo_rl.redaction import redact

Reward = Callable[[str, str, Any], float]
"""A reward function takes the prompt, the response and the answer, and returns a number."""

_LONGEST_EXCERPT = 500
_LONGEST_SECRET = 10_000


def excerpt(text: str) -> str:
    """Shorten a message from the user's code, since it may be logged for every failed sample.

    A long message is redacted and then cut between words, because later redaction would not
    recognize a secret that was cut in two.
    """
    if len(text) <= _LONGEST_EXCERPT:
        return text
    start = redact(text[: _LONGEST_EXCERPT + _LONGEST_SECRET])[:_LONGEST_EXCERPT]
    return f"{start.rpartition(' ')[0]} ... ({len(text):,} characters)".lstrip()


def _warm_up_math(reward: Reward) -> None:
    """Score one reply, so that loading the LaTeX grammar counts against no reply's time limit."""
    reward("", r"Answer: $\frac{1}{2}$", "0.5")


@dataclass(frozen=True)
class RewardSpec:
    """This tells a scorer's child process what to load for one environment, with which limits."""

    target: str
    """This is `path/to/file.py:name` or `module:name`, of a function or a class."""
    scoring: ScoringConfig
    folder: Path
    """The command was run in this folder. Relative paths and the user's modules start here."""
    warm_up: Callable[[Reward], None] | None = None
    own_name: str | None = None
    """This is the name of the user's environment, if `target` is a class."""

    @classmethod
    def of(cls, name: str, config: EnvConfig) -> "RewardSpec":
        """Return the spec of the environment that a source's `env_name` calls `name`."""
        if own := config.own.get(name):
            return cls(own.class_path, own, Path.cwd(), own_name=name)
        if name == "python":
            return cls(config.python.reward or "", config.python, Path.cwd())
        if name == "first_integer":
            target = "nemo_rl.environments.first_integer:first_integer_reward"
            return cls(target, ScoringConfig(num_workers=1), Path.cwd())
        by_line = config.math.math_verify_impl == "dapo_math_verify"
        function = "answer_line_reward" if by_line else "math_reward"
        return cls(
            f"nemo_rl.environments.math.rewards:{function}", config.math, Path.cwd(), _warm_up_math
        )

    def load_class(self) -> Callable[[str, Any], Any]:
        """Import the user's class, and return a function of (prompt, answer) that builds it.

        Each instance gets its own copy of the kwargs, which it may change.
        """
        assert isinstance(self.scoring, OwnEnvConfig)
        kwargs = self.scoring.kwargs
        wanted = "a class with __init__(self, prompt, answer, **kwargs) and step(self, reply)"
        with self._checking_target(
            f"env.{self.own_name}.class_path", "Class", wanted
        ) as environment_class:
            inspect.signature(environment_class).bind("prompt", "answer", **kwargs)
            inspect.signature(environment_class.step).bind("self", "reply")
        return lambda prompt, answer: environment_class(prompt, answer, **deepcopy(kwargs))

    def load(self) -> Reward:
        """Import the reward function, check its signature, and warm it up."""
        wanted = "a function(prompt, response, answer)"
        with self._checking_target("env.python.reward", "function", wanted) as found:
            reward: Reward = found
            inspect.signature(reward).bind("prompt", "response", "answer")
        if self.warm_up:
            self.warm_up(reward)
        return reward

    @contextmanager
    def _checking_target(self, key: str, noun: str, wanted: str) -> Iterator[Any]:
        """Import and yield the target. Any error, also in the `with` body, becomes a UserError."""
        location, _, name = self.target.rpartition(":")
        if not location or not name:
            raise UserError(f"{key}={self.target}: write path/to/file.py:{noun} or module:{noun}")
        try:
            yield getattr(self._import(location), name)
        except (Exception, SystemExit) as error:
            cause = excerpt(f"{type(error).__name__}: {error}")
            raise UserError(f"{key}={self.target} does not give {wanted}: {cause}") from error

    def _import(self, location: str) -> ModuleType:
        if not location.endswith(".py"):
            sys.path.append(str(self.folder))
            # `pkgutil.resolve_name` would refuse a module or a folder such as `my-rewards`.
            return importlib.import_module(location)
        path = self.folder / expanded(location)
        sys.path.append(str(path.parent))
        spec = importlib.util.spec_from_file_location("user_reward", path)
        assert spec is not None and spec.loader is not None
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module
