"""What an environment of your own answers a reply with. docs/environments.md describes them.

The modules of this package are private.
"""

from dataclasses import dataclass

__all__ = ["End", "Observation"]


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
