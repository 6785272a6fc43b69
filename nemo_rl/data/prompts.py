"""From data sources to tokenised prompts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nemo_rl.config.data import DataConfig, SourceConfig
from nemo_rl.data.chat import Chat
from nemo_rl.data.columns import Columns, as_bytes
from nemo_rl.data.framing import Framing
from nemo_rl.data.parts import images_in
from nemo_rl.data.source import Outcome
from nemo_rl.data.splits import read_splits
from nemo_rl.data.spool import Stored
from nemo_rl.errors import UserError


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: np.ndarray
    text: str
    """The last user message, as the model sees it."""
    answer: Any
    env_name: str
    where: str = ""


@dataclass(frozen=True)
class PromptLimits:
    max_length: int
    vocab_size: int


def load_prompts(
    config: DataConfig, chat: Chat, limits: PromptLimits
) -> tuple[Sequence[Prompt], Sequence[Prompt]]:
    """For training, and for validation."""
    return read_splits(config, lambda source: _PromptReader(source, chat, limits))


class _PromptReader:
    def __init__(self, source: SourceConfig, chat: Chat, limits: PromptLimits) -> None:
        self._columns, self._framing = Columns(source), Framing(source)
        self._env_name = source.env_name or "math"
        self._chat, self._limits = chat, limits

    def check(self, row: Any, where: str) -> tuple[bytes, Any]:
        messages, answer = self._columns.problem(row, where)
        if images_in(messages):
            raise UserError(f"{where} has images, which GRPO does not take yet; nemo-rl sft does")
        if self._env_name in ("math", "first_integer") and not isinstance(answer, str):
            raise UserError(f"{where}: the {self._env_name} reward needs text as its answer")
        return as_bytes(messages), (messages, answer)

    def bytes_in_files(self, content: Any) -> int:
        return 0

    def tokenise(self, rows: list[Stored]) -> list[Outcome[Prompt]]:
        framed = [(where, *self._framing(messages), answer) for where, (messages, answer) in rows]
        encoded = self._chat.encode([self._chat.render(it, where) for where, it, _, _ in framed])
        prompts = (
            Prompt(np.array(ids, dtype=np.int32), text, answer, self._env_name, where)
            for (where, _, text, answer), ids in zip(framed, encoded, strict=True)
        )
        return [self._within_limits(prompt) for prompt in prompts]

    def all_dropped(self, count: int, name: str) -> str:
        return (
            f"all {count} prompts of {name} are longer than {self._limits.max_length} tokens; "
            "raise policy.max_total_sequence_length or data.max_input_seq_length"
        )

    def _within_limits(self, prompt: Prompt) -> Outcome[Prompt]:
        longest, vocab_size = self._limits.max_length, self._limits.vocab_size
        if not len(prompt.tokens) or prompt.tokens.max() >= vocab_size:
            raise UserError(
                f"{prompt.where}: the prompt has no tokens, or some beyond the model's "
                f"{vocab_size}; do the tokenizer and chat template belong to this model?"
            )
        if len(prompt.tokens) > longest:
            return Outcome(None, (f"dropped {{}} prompts that are longer than {longest} tokens",))
        return Outcome(prompt)
