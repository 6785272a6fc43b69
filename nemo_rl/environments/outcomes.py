"""This module checks what the methods of a user's environment class return."""

from collections.abc import Sequence
from typing import Any

from nemo_rl.environments import End, Observation
from nemo_rl.environments.failures import excerpt, finite_score
from nemo_rl.environments.types import Score

_LONGEST_ROLE = 100
_MOST_OBSERVATIONS = 1_000
_MOST_CHARACTERS = 4_000_000
_WANTED = {
    "reset": "None, text, an Observation or a list of them",
    "step": "an Observation or an End, or a list of Observations",
}


def score_of_outcome(method: str, outcome: Any) -> Score:
    """Turn what `method` returned into a score, which has failed if it may not return that."""
    if method not in ("reset", "step", "finish") or (outcome is None and method != "step"):
        return Score(0.0)
    if isinstance(outcome, End) and method != "reset":
        return finite_score(outcome.reward, f"{method} gave the reward")
    if method == "finish":
        return finite_score(outcome, "finish returned")
    parts = outcome if isinstance(outcome, list | tuple) else [outcome]
    if len(parts) > _MOST_OBSERVATIONS:
        return Score(
            0.0,
            f"{method} gave {len(parts):,} observations, and the limit is {_MOST_OBSERVATIONS:,}; "
            "join them",
        )
    if method == "reset":
        parts = [Observation(part) if isinstance(part, str) else part for part in parts]
    elif not parts:
        return Score(0.0, "step returned no observation; to end the conversation, return an End")
    if not all(isinstance(part, Observation) for part in parts):
        return Score(0.0, f"{method} returned {excerpt(repr(outcome))}, and not {_WANTED[method]}")
    return _score_of_observations(method, parts)


def _score_of_observations(method: str, observations: Sequence[Observation]) -> Score:
    plain = []
    for observation in observations:
        score = finite_score(observation.reward, f"{method} gave the reward")
        if score.error:
            return score
        if len(role := str(observation.role)) > _LONGEST_ROLE:
            shown = excerpt(role)
            return Score(0.0, f"{method} gave a role of over {_LONGEST_ROLE} characters: {shown}")
        if not isinstance(observation.text, str):
            kind = excerpt(repr(type(observation.text).__name__))
            return Score(0.0, f"{method} gave an Observation of {kind}; its text must be a str")
        # Copy the observation with plain types, so the controller needs none of the user's classes.
        # Encoding the text also fails here, and not in the controller, on half a surrogate pair.
        plain.append(Observation(str.encode(observation.text).decode(), score.reward, role))
    if (length := sum(len(observation.text) for observation in plain)) > _MOST_CHARACTERS:
        return Score(
            0.0,
            f"{method} gave {length:,} characters, and the limit is {_MOST_CHARACTERS:,}; shorten "
            "its observations",
        )
    total = finite_score(sum(it.reward for it in plain), f"the rewards of {method} add up to")
    return total if total.error else total._replace(observations=tuple(plain))
