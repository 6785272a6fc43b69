"""This package scores replies. It exports `Observation`, `End` and the two math rewards.

docs/guides/rewards.md and docs/guides/environments.md describe how your own code can use them. The
modules of this package are private.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nemo_rl.environments.math.rewards import answer_line_reward, math_reward

__all__ = ["End", "Observation", "answer_line_reward", "math_reward"]


def __getattr__(name: str) -> Any:
    """Import the math rewards only when they are asked for, since SymPy is slow to load."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from nemo_rl.environments.math import rewards

    return getattr(rewards, name)


@dataclass(frozen=True)
class Observation:
    """An environment returns this to continue the conversation with a message from `role`.

    `text` is the message, and `reward` is the reward for this turn. If the conversation has reached
    its limit of turns, or the message would not fit in its limit of tokens, it ends without the
    message, but the reward still counts.
    """

    text: str
    reward: float = 0.0
    role: str = "user"


@dataclass(frozen=True)
class End:
    """An environment returns this to end the conversation. The rewards of all turns are summed."""

    reward: float
