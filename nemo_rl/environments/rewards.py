"""Which function scores an environment's replies, and how it is found."""

import importlib
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from nemo_rl.config.data import EnvConfig, EnvName, ScoringConfig
from nemo_rl.errors import UserError
from nemo_rl.files import expanded

Reward = Callable[[str, str, Any], float]


def first_integer_reward(prompt: str, response: str, answer: str) -> float:
    """1 if the first integer in the reply is `answer`."""
    first = re.search(r"-?\d+", response)
    return float(first is not None and first[0] == answer.strip())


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

    @classmethod
    def of(cls, name: EnvName, config: EnvConfig) -> "RewardSpec":
        if name == "python":
            return cls(config.python.reward or "", config.python, Path.cwd())
        if name == "first_integer":
            return cls(f"{__name__}:first_integer_reward", ScoringConfig(num_workers=1), Path.cwd())
        by_line = config.math.math_verify_impl == "dapo_math_verify"
        function = "answer_line_reward" if by_line else "final_answer_reward"
        return cls(f"nemo_rl.environments.maths:{function}", config.math, Path.cwd(), warm_math)

    def load(self) -> Reward:
        place, _, name = self.target.rpartition(":")
        setting = f"env.python.reward={self.target}"
        if not place or not name:
            raise UserError(f"{setting}: write path/to/file.py:function or module:function")
        try:
            reward: Reward = getattr(self._module(place), name)
            inspect.signature(reward).bind("prompt", "response", "answer")
        except Exception as error:
            raise UserError(
                f"{setting} does not give a function(prompt, response, answer): "
                f"{type(error).__name__}: {error}"
            ) from error
        if self.warm_up:
            self.warm_up(reward)
        return reward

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
