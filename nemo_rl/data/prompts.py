"""From data sources to tokenised prompts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nemo_rl.batch.packing import Image
from nemo_rl.config.data import DataConfig, SourceConfig
from nemo_rl.config.grpo_run import GRPORun
from nemo_rl.data.chat.assistant_spans import Conversation
from nemo_rl.data.chat.columns import Columns, as_bytes
from nemo_rl.data.chat.messages import standardized
from nemo_rl.data.chat.prompt_template import PromptTemplate
from nemo_rl.data.chat.template import read_variables
from nemo_rl.data.chat.tokenizer import ChatTokenizer
from nemo_rl.data.chat.tools import read_tools
from nemo_rl.data.image_files import ImageFile
from nemo_rl.data.images.attachments import attached, detached
from nemo_rl.data.images.content_parts import images_in, with_tags, without_images
from nemo_rl.data.images.processor import ExpandedText
from nemo_rl.data.sources.dataset import Dataset
from nemo_rl.data.sources.row_cache import Stored
from nemo_rl.data.sources.source import Outcome
from nemo_rl.data.sources.splits import read_splits
from nemo_rl.errors import UserError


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
    max_turns: int = 1

    @classmethod
    def of(cls, config: GRPORun, vocab_size: int) -> "PromptLimits":
        """A prompt must leave room for at least one token of a response."""
        longest = config.policy.max_total_sequence_length - 1
        longest = min(longest, config.data.max_input_seq_length or longest)
        return cls(longest, vocab_size, config.grpo.max_rollout_turns)


@dataclass(frozen=True)
class _Rendered:
    text: str
    last_question: str
    shown: ExpandedText | None
    notices: tuple[str, ...]
    literals: list[int]
    """Where `text` spells a control token that must stay text."""


def load_prompts(
    config: DataConfig, chat: ChatTokenizer, limits: PromptLimits
) -> tuple[Dataset[Prompt], Dataset[Prompt]]:
    """For training, and for validation."""
    return read_splits(config, lambda source: _PromptReader(source, chat, limits))


class _PromptReader:
    def __init__(self, source: SourceConfig, chat: ChatTokenizer, limits: PromptLimits) -> None:
        self.columns, self._framing = Columns(source), PromptTemplate(source)
        self._env_name, self._needs_text = source.environment, source.needs_text
        self._chat, self._limits = chat, limits

    def check(self, row: Any, where: str) -> tuple[bytes, Any]:
        messages, answer = self.columns.problem(row, where)
        if self._needs_text and not isinstance(answer, str):
            raise UserError(f"{where}: the {self._env_name} reward needs text as its answer")
        (last,) = standardized(messages[-1:], where)
        if last["role"] == "assistant" and "tool_calls" in last:
            raise UserError(f"{where}: continue_final_message cannot continue a tool call")
        sides = self.columns.side_columns(row)
        variables = read_variables(sides, where)
        if variables and self._limits.max_turns > 1:
            raise UserError(
                f"{where}: a row's chat_template_kwargs would reach only the first of its "
                "grpo.max_rollout_turns; move them to policy.tokenizer.chat_template_kwargs"
            )
        if tools := read_tools(sides, where):
            variables = variables | {"tools": tools}
        problem, files = as_bytes(messages), []
        if stated := images_in(messages):
            self._chat.processor.require(where)
            files = [ImageFile.checked(it, where) for it in stated]
            problem += b"".join(it.identity for it in files)
            messages = without_images(messages)
        return problem, (messages, answer, *attached(files, variables))

    def bytes_in_files(self, content: Any) -> int:
        files, _ = detached(content[2:])
        return sum(file.size_on_disk for file in files)

    def tokenize(self, rows: list[Stored]) -> list[Outcome[Prompt]]:
        rendered = [self._rendered(content, where) for where, content in rows]
        encoded = self._chat.encode(
            [row.text for row in rendered], [row.literals for row in rendered]
        )
        outcomes = []
        for (where, content), row, ids in zip(rows, rendered, encoded, strict=True):
            tokens = np.array(ids, dtype=np.int32)
            images = row.shown.place(tokens, where) if row.shown else ()
            prompt = Prompt(tokens, row.last_question, content[1], self._env_name, where, images)
            outcomes.append(self._within_limits(prompt, row.notices))
        return outcomes

    def _rendered(self, content: tuple[Any, ...], where: str) -> _Rendered:
        stored, _, *attachments = content
        files, variables = detached(attachments)
        messages, question = self._framing(standardized(stored, where))
        conversation = Conversation(self._chat, messages, variables, where, for_generation=True)
        text = conversation.prompt()
        literals = conversation.literal_places(text)
        if not files:
            return _Rendered(text, question, None, conversation.notices, literals)
        shown = self._chat.processor.show(text, files, where)
        literals = [shown.moved(place) for place in literals]
        return _Rendered(shown.text, with_tags(question), shown, conversation.notices, literals)

    def all_dropped(self, count: int, name: str) -> str:
        return (
            f"all {count} prompts of {name} are longer than {self._limits.max_length} tokens; "
            "raise policy.max_total_sequence_length or data.max_input_seq_length"
        )

    def _within_limits(self, prompt: Prompt, notices: tuple[str, ...]) -> Outcome[Prompt]:
        longest, vocab_size = self._limits.max_length, self._limits.vocab_size
        if not len(prompt.tokens) or prompt.tokens.max() >= vocab_size:
            raise UserError(
                f"{prompt.where}: the prompt has no tokens, or some beyond the model's "
                f"{vocab_size}; do the tokenizer and chat template belong to this model?"
            )
        if len(prompt.tokens) > longest:
            return Outcome(None, (f"dropped {{}} prompts that are longer than {longest} tokens",))
        return Outcome(prompt, notices)
