"""This module defines what a scorer is given, and what it gives back.

Every process that runs a reward imports it, so it loads no large library.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from nemo_rl.environments import Observation

if TYPE_CHECKING:
    from nemo_rl.data.prompts import Prompt

Message = dict[str, Any]


@dataclass(frozen=True)
class TrainerState:
    """A reward with `per: group` gets this as `trainer_state`, with the names that TRL uses."""

    global_step: int = 0
    """The policy has finished this many steps."""
    max_steps: int = 1
    """The run is expected to end after this many steps. Outside training, it is 1."""


@dataclass(frozen=True)
class Problem:
    """This is what a reward may know of a prompt. The fields are those of `Prompt`."""

    text: str
    answer: Any
    messages: Sequence[Message] = ()
    row: Mapping[str, Any] = field(default_factory=dict)
    is_conversational: bool = False
    trainer_state: TrainerState = TrainerState()
    variables: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, prompt: "Prompt", trainer_state: TrainerState | None = None) -> Self:
        """Return the problem that `prompt` poses."""
        return cls(
            prompt.text,
            prompt.answer,
            prompt.messages,
            prompt.row,
            prompt.is_conversational,
            trainer_state or TrainerState(),
            prompt.variables,
        )


@dataclass(frozen=True)
class Reply:
    """This is a sample's last reply, with the part of the conversation that followed the prompt."""

    text: str
    """This has no special tokens, except for reasoning tags."""
    raw_text: str
    """This keeps the special tokens. It may be empty if no reward asks for it."""
    token_ids: Sequence[int]
    truncated: bool
    """It is true if a limit on length cut any reply off, or left no room for the next."""
    messages: Sequence[Message]
    """These are the replies and observations since the prompt. The last one is this reply."""
    completion_ids: Sequence[int]
    """These are the tokens of `messages`."""

    @classmethod
    def of_text(cls, text: str, token_ids: Sequence[int] = (), truncated: bool = False) -> Self:
        """Return a reply that is the only one to its prompt, and has no special tokens."""
        messages = [{"role": "assistant", "content": text}]
        return cls(text, text, token_ids, truncated, messages, token_ids)


class Score(NamedTuple):
    """This is an environment's verdict on one reply, or on a whole conversation."""

    reward: float
    error: str | None = None
    """If the reply could not be judged, this says why, and the reward is 0."""
    observations: Sequence[Observation] = ()
    """These are the environment's next messages. If `step` gives none, the conversation is over."""
    is_lost: bool = False
    """It is true if the instance ended with a process that it shared, through no known fault of its
    own. The conversation should then start again. `error` is set too.
    """
    terms: Mapping[str, float | None] = {}
    """This holds what each of `env.NAME.rewards` gave, before its weight. None means that it does
    not apply, or that it failed.
    """
    extras: Mapping[str, float] = {}
    """These are the other numbers that the rewards returned, as `TERM/KEY`, or as `KEY` from
    `env.python.reward`.
    """
    notes: Mapping[str, str] = {}
    """These are the values other than numbers that the rewards returned, named like `extras`."""
    unscored: bool = False
    """It is true if no reward applies. `reward` is then 0, and must count in no mean."""
    traceback: str | None = None
    """If the error is an exception of the user's code, this is its traceback."""
