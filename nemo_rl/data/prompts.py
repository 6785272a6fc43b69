"""From data sources to tokenised prompts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nemo_rl.config.data import DataConfig, SourceConfig
from nemo_rl.data.chat import Chat
from nemo_rl.data.columns import Columns, Messages, as_bytes
from nemo_rl.data.framing import Framing
from nemo_rl.data.image_files import ImageFile
from nemo_rl.data.parts import images_in, with_tags, without_images
from nemo_rl.data.processor import Shown
from nemo_rl.data.selection import Selection
from nemo_rl.data.source import Outcome
from nemo_rl.data.splits import read_splits
from nemo_rl.data.spool import Stored
from nemo_rl.errors import UserError
from nemo_rl.parallel.packing import Image


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: np.ndarray
    text: str
    """The last user message, as the model sees it, but with `<image>` for an image."""
    answer: Any
    env_name: str
    where: str = ""
    images: Sequence[Image] = ()


@dataclass(frozen=True)
class PromptLimits:
    max_length: int
    vocab_size: int


def load_prompts(
    config: DataConfig, chat: Chat, limits: PromptLimits
) -> tuple[Selection[Prompt], Selection[Prompt]]:
    """For training, and for validation."""
    return read_splits(config, lambda source: _PromptReader(source, chat, limits))


class _PromptReader:
    def __init__(self, source: SourceConfig, chat: Chat, limits: PromptLimits) -> None:
        self._columns, self._framing = Columns(source), Framing(source)
        self._env_name = source.environment
        self._chat, self._limits = chat, limits

    def check(self, row: Any, where: str) -> tuple[bytes, Any]:
        messages, answer = self._columns.problem(row, where)
        if self._env_name in ("math", "first_integer") and not isinstance(answer, str):
            raise UserError(f"{where}: the {self._env_name} reward needs text as its answer")
        if not (stated := images_in(messages)):
            return as_bytes(messages), (messages, answer)
        self._chat.processor.require(where)
        files = [ImageFile.checked(it, where) for it in stated]
        problem = as_bytes(messages) + b"".join(it.identity for it in files)
        return problem, (without_images(messages), answer, *files)

    def bytes_in_files(self, content: Any) -> int:
        return sum(file.size_on_disk for file in content[2:])

    def tokenise(self, rows: list[Stored]) -> list[Outcome[Prompt]]:
        rendered = [self._rendered(where, *content) for where, content in rows]
        encoded = self._chat.encode([whole for _, whole, _ in rendered])
        outcomes = []
        for (where, content), (text, _, shown), ids in zip(rows, rendered, encoded, strict=True):
            tokens = np.array(ids, dtype=np.int32)
            images = shown.place(tokens, where) if shown else ()
            prompt = Prompt(tokens, text, content[1], self._env_name, where, images)
            outcomes.append(self._within_limits(prompt))
        return outcomes

    def _rendered(
        self, where: str, messages: Messages, answer: Any, *files: ImageFile
    ) -> tuple[str, str, Shown | None]:
        """The last user message, the whole prompt, and its images."""
        messages, text = self._framing(messages)
        whole = self._chat.render(messages, where)
        if not files:
            return text, whole, None
        shown = self._chat.processor.show(whole, files, where)
        return with_tags(text), shown.text, shown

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
