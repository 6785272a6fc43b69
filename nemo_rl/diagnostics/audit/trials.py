"""This module scores an audit's replies, in the processes and with the limits of a real run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

from nemo_rl.data.chat.tokenizer import ChatTokenizer
from nemo_rl.data.prompts import Prompt
from nemo_rl.diagnostics.audit.probes import (
    CUT_OFF,
    FILLER,
    TEMPLATES,
    Answer,
    in_template,
    write_probes,
)
from nemo_rl.environments.scorer import Scorer
from nemo_rl.environments.types import Problem, Reply, Score


class Row(NamedTuple):
    """This is a prompt, with the answer that a right reply would give."""

    prompt: Prompt
    answer: Answer


class Group(NamedTuple):
    """These replies to one prompt are scored together, as a group of a run is."""

    prompt: Prompt
    replies: Sequence[Reply]


@dataclass(frozen=True)
class Trial:
    """This is one probe of one row, which was scored twice."""

    prompt: Prompt
    reply: Reply
    score: Score
    second_score: Score

    @property
    def has_reward(self) -> bool:
        """It is false if the scoring failed, or if no reward applies."""
        return not (self.score.error or self.score.unscored)

    @property
    def repeats(self) -> bool:
        first, second = self.score, self.second_score
        same_kind = (bool(first.error), first.unscored) == (bool(second.error), second.unscored)
        return same_kind and math.isclose(first.reward, second.reward)


RowTrials = dict[str, Trial | None]
"""This holds a row's trials by the name of each probe, with None for one that was skipped."""


def best_template(scorer: Scorer, chat: ChatTokenizer, rows: Sequence[Row]) -> str:
    """Return the first of the templates in which the rows' own answers earn the most."""
    groups = [
        Group(prompt, [_reply(chat, in_template(template, answer.text)) for template in TEMPLATES])
        for prompt, answer in rows
    ]
    scores_by_template = zip(*score_groups(scorer, groups), strict=True)
    merits = [_merit(scores) for scores in scores_by_template]
    return TEMPLATES[merits.index(max(merits))]


def run_trials(
    scorer: Scorer, chat: ChatTokenizer, rows: Sequence[Row], template: str, padded_tokens: int
) -> list[RowTrials]:
    """Score each row's probes twice. The padded probe has about `padded_tokens` tokens."""
    padding = FILLER * max(padded_tokens // len(_token_ids(chat, FILLER.strip())), 1)
    answers = [row.answer for row in rows]
    probes = [
        write_probes(prompt.text, answer, answers, template, padding) for prompt, answer in rows
    ]
    groups = [
        Group(
            row.prompt,
            [
                _reply(chat, text, truncated=name == CUT_OFF)
                for name, text in texts.items()
                if text is not None
            ],
        )
        for row, texts in zip(rows, probes, strict=True)
    ]
    first, second = score_groups(scorer, groups), score_groups(scorer, groups)
    trials = []
    for texts, group, *scores in zip(probes, groups, first, second, strict=True):
        scored = (
            Trial(group.prompt, *fields) for fields in zip(group.replies, *scores, strict=True)
        )
        trials.append(
            {name: None if text is None else next(scored) for name, text in texts.items()}
        )
    return trials


def score_groups(scorer: Scorer, groups: Sequence[Group]) -> list[list[Score]]:
    """Score all the groups at the same time, as a step does."""
    futures = [scorer.submit(Problem.of(prompt), replies) for prompt, replies in groups]
    return [future.result() for future in futures]


def _merit(scores: Sequence[Score]) -> tuple[bool, float]:
    """Rank a template. One that is scored on most rows beats one that is not, whatever it earns."""
    rewards = [score.reward for score in scores if not (score.error or score.unscored)]
    return 2 * len(rewards) > len(scores), fmean(rewards or [-math.inf])


def _reply(chat: ChatTokenizer, text: str, truncated: bool = False) -> Reply:
    """Return `text` as a model's reply, which ends in the EOS token unless it was cut off."""
    raw_text = text if truncated else text + (chat.tokenizer.eos_token or "")
    return replace(Reply.of_text(text, _token_ids(chat, raw_text), truncated), raw_text=raw_text)


def _token_ids(chat: ChatTokenizer, text: str) -> list[int]:
    ids: list[int] = chat.tokenizer.encode(text, add_special_tokens=False, verbose=False)
    return ids
