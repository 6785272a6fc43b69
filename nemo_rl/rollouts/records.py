"""This module describes rollouts for the log of samples. docs/reference/metrics.md has the keys."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from nemo_rl.data.chat.token_texts import TokenTexts
from nemo_rl.data.prompts import Prompt
from nemo_rl.redaction import redact
from nemo_rl.rollouts.buffer import StepRollouts
from nemo_rl.rollouts.types import Rollout
from nemo_rl.tracking.token_log import TokenLog


def sample_records(
    rollouts: Sequence[Rollout], group_size: int, token_texts: TokenTexts
) -> list[dict[str, Any]]:
    """Return a record for each of `rollouts`, which come in groups of `group_size`.

    A record's `tokens` is a `TokenLog`, and its other values can be written as JSON.
    """
    rendered = [_rendered(rollout.prompt, token_texts) for rollout in rollouts[::group_size]]
    records = []
    for index, rollout in enumerate(rollouts):
        group = index // group_size
        transcript, text_lengths = _transcript(rollout, token_texts)
        generator = np.concatenate([turn.reply.logprobs for turn in rollout.turns])
        details = {
            "group": group,
            "rendered_prompt": rendered[group],
            "transcript": transcript,
            "tokens": TokenLog(text_lengths, generator),
        }
        records.append(_summary(rollout) | details)
    return records


def training_records(
    groups: StepRollouts, advantages: Tensor, excluded: Sequence[bool], token_texts: TokenTexts
) -> list[dict[str, Any]]:
    """Return the records of a step's rollouts, with what training makes of them.

    `advantages` is [rollouts], and `excluded` marks the rollouts that the loss must leave out.
    """
    records = sample_records(groups.rollouts, groups.rewards.shape[1], token_texts)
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


def _rendered(prompt: Prompt, token_texts: TokenTexts) -> str:
    """Return the prompt as the model sees it, with `<image>` for all the tokens of each image."""
    starts = [0, *(image.stop for image in prompt.images)]
    stops = [*(image.start for image in prompt.images), len(prompt.tokens)]
    spans = zip(starts, stops, strict=True)
    return "<image>".join(token_texts.joined(prompt.tokens[start:stop]) for start, stop in spans)


def _transcript(
    rollout: Rollout, token_texts: TokenTexts
) -> tuple[list[dict[str, Any]], np.ndarray]:
    """Return all that follows the prompt, turn by turn, and the length of each sampled token."""
    transcript: list[dict[str, Any]] = []
    text_lengths = []
    for turn in rollout.turns:
        if len(turn.observed):
            text = token_texts.joined(turn.observed)
            transcript.append({"role": "environment", "text": text, "tokens": len(turn.observed)})
        text, lengths = token_texts.with_lengths(turn.reply.tokens)
        text_lengths.append(lengths)
        transcript.append({"role": "assistant", "text": text, "tokens": len(lengths)})
        if turn.reward is not None:
            transcript[-1]["reward"] = turn.reward
    return transcript, np.concatenate(text_lengths).astype(np.uint16)
