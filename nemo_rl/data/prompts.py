"""From data sources to tokenised prompts, all checked before any model loads."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from nemo_rl.config.data import DataConfig, EnvName, SourceConfig
from nemo_rl.data.chat import Chat
from nemo_rl.data.framing import Framing
from nemo_rl.data.sources import final_answer, read_problems
from nemo_rl.data.splits import read_splits
from nemo_rl.errors import UserError

log = logging.getLogger(__name__)

_ROWS_AT_ONCE = 1024


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: np.ndarray
    text: str
    """The last user message, as the model sees it."""
    answer: Any
    env_name: EnvName
    where: str = ""


@dataclass(frozen=True)
class PromptLimits:
    max_length: int
    vocab_size: int


def load_prompts(
    config: DataConfig, chat: Chat, limits: PromptLimits
) -> tuple[list[Prompt], list[Prompt]]:
    """For training, and for validation."""
    return read_splits(config, lambda source: _source_prompts(source, chat, limits))


def _source_prompts(source: SourceConfig, chat: Chat, limits: PromptLimits) -> list[Prompt]:
    name = source.data_path or source.dataset_name
    prompts, dropped = [], 0
    for prompt in _tokenised(source, chat, limits.vocab_size):
        if len(prompt.tokens) <= limits.max_length:
            prompts.append(prompt)
        else:
            dropped += 1
    if dropped and not prompts:
        raise UserError(
            f"all {dropped} prompts of {name} are longer than {limits.max_length} tokens; raise "
            "policy.max_total_sequence_length or data.max_input_seq_length"
        )
    if not prompts:
        raise UserError(f"{name} has no rows")
    if dropped:
        message = "%s: dropped %d of %d prompts that are longer than %d tokens"
        log.warning(message, name, dropped, dropped + len(prompts), limits.max_length)
    return prompts


def _tokenised(source: SourceConfig, chat: Chat, vocab_size: int) -> Iterator[Prompt]:
    framing = Framing(source)
    env_name = source.env_name or "math"
    remaining = read_problems(source)
    while problems := list(islice(remaining, _ROWS_AT_ONCE)):
        framed = [framing(problem.messages, problem.where) for problem in problems]
        texts = [chat.render(m, p.where) for p, (m, _) in zip(problems, framed, strict=True)]
        for problem, (_, text), ids in zip(problems, framed, chat.encode(texts), strict=True):
            answer = final_answer(problem, source)
            if env_name != "python" and not isinstance(answer, str):
                raise UserError(f"{problem.where}: the {env_name} reward needs text as its answer")
            if not ids or max(ids) >= vocab_size:
                raise UserError(
                    f"{problem.where}: the prompt has no tokens, or some beyond the model's "
                    f"{vocab_size}; do the tokenizer and chat template belong to this model?"
                )
            yield Prompt(np.array(ids, dtype=np.int32), text, answer, env_name, problem.where)
