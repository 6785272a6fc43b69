"""This module describes rollouts for the log of samples. docs/reference/metrics.md has the keys."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from nemo_rl.batch.images import Image
from nemo_rl.data.chat.token_texts import TokenTexts
from nemo_rl.redaction import redact
from nemo_rl.rollouts.buffer import ScoredGroups
from nemo_rl.rollouts.types import Rollout
from nemo_rl.tracking.token_log import TokenLog


def sample_records(
    rollouts: Sequence[Rollout], group_size: int, token_texts: TokenTexts
) -> list[dict[str, Any]]:
    """Return a record for each of `rollouts`, which come in groups of `group_size`.

    A record's `tokens` is a `TokenLog`, and its other values can be written as JSON.
    """
    rendered: dict[int, str] = {}  # The samples of a group usually share one array of tokens.
    records = []
    for index, rollout in enumerate(rollouts):
        tokens, images = rollout.first_context
        if id(tokens) not in rendered:
            rendered[id(tokens)] = _rendered(tokens, images, token_texts)
        transcript, text_lengths = _transcript(rollout, token_texts)
        logprobs = [reply.logprobs for reply in rollout.replies]
        generator = np.concatenate([np.empty(0, np.float32), *logprobs])
        details = {
            "group": index // group_size,
            "rendered_prompt": rendered[id(tokens)],
            "transcript": transcript,
            "tokens": TokenLog(text_lengths, generator),
        }
        records.append(_summary(rollout) | details)
    return records


def training_records(
    groups: ScoredGroups, advantages: Tensor, excluded: Sequence[bool], token_texts: TokenTexts
) -> list[dict[str, Any]]:
    """Return the records of the rollouts of `groups`, with what training makes of them.

    `advantages` is [rollouts], and `excluded` marks the rollouts that the loss must leave out.
    """
    records = sample_records(groups.rollouts, groups.rewards.shape[1], token_texts)
    records = [record | {"group": groups.numbers[record["group"]]} for record in records]
    columns = records, groups.rewards.flatten().tolist(), advantages.tolist(), groups.ages, excluded
    return [
        record | {"shaped_reward": reward, "advantage": advantage, "age": age, "excluded": left_out}
        for record, reward, advantage, age, left_out in zip(*columns, strict=True)
    ]


def _summary(rollout: Rollout) -> dict[str, Any]:
    prompt, score = rollout.prompt, rollout.score
    return {
        "prompt": prompt.text,
        "response": rollout.text,
        "answer": prompt.answer,
        "environment": prompt.env_name,
        "reward": score.reward,
        "reward_error": score.error and redact(score.error),
        "response_tokens": rollout.sampled_tokens,
        "turns": len(rollout.turns),
        "truncated": rollout.truncated,
        "rewards": dict(score.terms),
        "reward_metrics": dict(score.extras),
        "reward_notes": dict(score.notes),
        "unscored": score.unscored,
        "source": prompt.source,
        "row": prompt.where,
    }


def _rendered(tokens: np.ndarray, images: Sequence[Image], token_texts: TokenTexts) -> str:
    """Return a context as the model sees it, with `<image>` for all the tokens of each image."""
    starts = [0, *(image.stop for image in images)]
    stops = [*(image.start for image in images), len(tokens)]
    spans = zip(starts, stops, strict=True)
    return "<image>".join(token_texts.joined(tokens[start:stop]) for start, stop in spans)


def _transcript(
    rollout: Rollout, token_texts: TokenTexts
) -> tuple[list[dict[str, Any]], np.ndarray]:
    """Return all that follows the first context, and the length of each sampled token.

    The turns come branch by branch. Each later branch opens with an entry of the role `branch`.
    """
    transcript: list[dict[str, Any]] = []
    text_lengths = [np.empty(0, np.int32)]
    numbers: dict[int, int] = {}  # This gives each reply's number in the transcript, by its id.
    for branch in rollout.branches:
        for place, turn in enumerate(branch.own_turns):
            if numbers and (len(turn.observed) or not place):
                images = turn.images if turn.parent is None else ()
                text = _rendered(turn.observed, images, token_texts)
                role = "environment" if place else "branch"
                transcript.append({"role": role, "text": text, "tokens": len(turn.observed)})
                if turn.parent is not None and not place:
                    transcript[-1]["after_reply"] = numbers[id(rollout.turns[turn.parent])]
            text, lengths = token_texts.with_lengths(turn.reply.tokens)
            text_lengths.append(lengths)
            transcript.append({"role": "assistant", "text": text, "tokens": len(lengths)})
            numbers[id(turn)] = len(numbers) + 1
            if turn.reward is not None:
                transcript[-1]["reward"] = turn.reward
    return transcript, np.concatenate(text_lengths).astype(np.uint16)
