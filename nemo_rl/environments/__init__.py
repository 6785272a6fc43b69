"""What your own rewards and environments can use: two outcomes of a turn, and the maths rewards.

docs/guides/rewards.md and docs/guides/environments.md describe them. The modules of this package
are private.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nemo_rl.environments.math.rewards import answer_line_reward, math_reward

__all__ = ["End", "Observation", "answer_line_reward", "math_reward"]


def __getattr__(name: str) -> Any:
    """Import the maths rewards only when they are asked for, since SymPy is slow to load."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from nemo_rl.environments.math import rewards

    return getattr(rewards, name)


@dataclass(frozen=True)
class Observation:
    """The conversation goes on, with `text` as a message from `role`."""

    text: str
    reward: float = 0.0
    role: str = "user"


@dataclass(frozen=True)
class End:
    """It ends. Its reward is the sum of those of its turns."""

    reward: float
