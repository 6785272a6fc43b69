"""This module loads data sources as the tokenized prompts of a run that samples."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from nemo_rl.batch.images import Image
from nemo_rl.config.data import NO_REWARD, DataConfig, SourceConfig
from nemo_rl.config.env import OwnEnvConfig
from nemo_rl.config.rollout_run import RolloutRun
from nemo_rl.data.chat.assistant_spans import Conversation
from nemo_rl.data.chat.columns import Columns
from nemo_rl.data.chat.messages import Messages, as_bytes, standardized
from nemo_rl.data.chat.prompt_template import PromptTemplate
from nemo_rl.data.chat.reply_parser import ReplyParser
from nemo_rl.data.chat.template import read_variables
from nemo_rl.data.chat.tokenizer import ChatTokenizer
from nemo_rl.data.chat.tools import read_tools
from nemo_rl.data.formats.base import RowLabel
from nemo_rl.data.images.attachments import extract_images, pack_attachments, unpack_attachments
from nemo_rl.data.images.content_parts import with_tags
from nemo_rl.data.images.processor import ExpandedText
from nemo_rl.data.sources.dataset import Dataset
from nemo_rl.data.sources.row_cache import CheckedRow
from nemo_rl.data.sources.source import Outcome
from nemo_rl.data.sources.splits import read_splits
from nemo_rl.errors import UserError


@dataclass(frozen=True, slots=True)
class Prompt:
    """A prompt is one tokenized problem, with all that its environment needs to score a reply."""

    tokens: np.ndarray
    text: str
    """This is the last user message with `prompt_file` applied, and `<image>` for each image."""
    answer: Any
    env_name: str
    where: str = ""
    """This names the prompt's row in error messages, as "train.jsonl, line 3"."""
    images: Sequence[Image] = ()
    source: str = ""
    """This is the `display_name` of the row's source."""
    messages: Messages = field(default_factory=list)
    """These are the prompt's messages with the prompt files applied, and images as in `text`.

    If the row has no prompt, `text` describes the row, and there is at most a system message.
    """
    row: Mapping[str, Any] = field(default_factory=dict)
    """This holds every column, with None for those that only other rows of the source have.

    It is empty if the environment is `math` or `first_integer`, which cannot read it.
    """
    is_conversational: bool = False
    """It is true if `row` gives the prompt as messages, and not as text."""
    variables: dict[str, Any] = field(default_factory=dict)
    """The row gives these to the chat template: its `chat_template_kwargs`, and its `tools`."""


@dataclass(frozen=True)
class PromptLimits:
    """These are the limits of a run that its prompts are checked against."""

    max_length: int
    vocab_size: int
    environments: Mapping[str, OwnEnvConfig] = field(default_factory=dict)
    """These are the user's own. Their rows need no answer, unless a class or a reward asks for it.
    """

    @classmethod
    def of(cls, config: RolloutRun, vocab_size: int) -> "PromptLimits":
        """Return a run's limits. A prompt must leave room for at least one token of a response."""
        longest = config.policy.max_total_sequence_length - 1
        longest = min(longest, config.data.max_input_seq_length or longest)
        return cls(longest, vocab_size, config.env.own)


@dataclass(frozen=True)
class _Rendered:
    """This is a prompt as text, before it is tokenized."""

    text: str
    last_question: str
    messages: Messages
    expanded: ExpandedText | None
    notices: tuple[str, ...]
    literals: list[int]
    """At these offsets, a tool's result has a control token's text, which must stay plain text."""


def load_prompts(
    config: DataConfig, chat: ChatTokenizer, limits: PromptLimits
) -> tuple[Dataset[Prompt], Dataset[Prompt]]:
    """Return the training prompts and the validation prompts."""
    return read_splits(config, lambda source: PromptReader(source, chat, limits))


class PromptReader:
    """This turns the rows of one source into GRPO prompts, in the two passes of a `Reader`.

    At the start of a run, `check` finds each row's messages and answer. They are cached as the
    tuple `(messages, answer, *attachments)`, where the attachments are the row's image files and
    chat template variables, if it has any. Later, `tokenize` makes a `Prompt` of such a tuple, or
    drops the row if the prompt is too long.
    """

    def __init__(self, source: SourceConfig, chat: ChatTokenizer, limits: PromptLimits) -> None:
        # A named set from the hub always has answers, and drops the few rows that lack one.
        own = self.environment = limits.environments.get(source.environment)
        is_optional = own is not None and not source.named.hub_name
        is_optional |= source.environment == NO_REWARD
        self._is_sent = own is None or own.needs_prompts
        self._has_own_tools = own is not None and own.kind == "tools"
        self._has_agent = own is not None and own.kind == "agent"
        if self._has_own_tools and (reason := ReplyParser(chat).why_no_tools):
            raise UserError(f"env.{source.environment} has tools, but {reason}")
        self.columns = Columns(source, needs_answers=not is_optional, needs_prompts=self._is_sent)
        self.keeps_columns = not source.needs_text
        self._source_name = source.display_name
        self._prompt_template = PromptTemplate(source)
        self._env_name = source.environment
        self._needs_text = source.needs_text
        self._chat = chat
        self._limits = limits

    def check(self, row: Any, where: RowLabel) -> tuple[bytes, Any]:
        messages, answer = self.columns.problem(row, where)
        if self._needs_text and not isinstance(answer, str):
            raise UserError(f"{where}: the {self._env_name} reward needs text as its answer")
        (last,) = standardized(messages[-1:], where)
        if last["role"] == "assistant" and "tool_calls" in last:
            raise UserError(f"{where}: continue_final_message cannot continue a tool call")
        # An agent brings its own tools and variables, and its columns may mean anything.
        side_columns = {} if self._has_agent else self.columns.side_columns(row)
        variables = read_variables(side_columns, where)
        tools = read_tools(side_columns, where)
        if tools and self._has_own_tools:
            notice = "{} rows list tools, but the model is offered those of their environment"
            self.columns.notices[notice] += 1
        elif tools:
            variables = variables | {"tools": tools}
        messages, files = extract_images(messages, self._chat.processor, where)
        problem = as_bytes(messages) + b"".join([file.identity for file in files])
        return problem, (messages, answer, *pack_attachments(files, variables))

    def bytes_in_files(self, content: Any) -> int:
        files, _ = unpack_attachments(content[2:])
        return sum(file.size_on_disk for file in files)

    def tokenize(self, rows: list[CheckedRow]) -> list[Outcome[Prompt]]:
        rendered = [self._render(content, where) for where, content, _ in rows]
        encoded = self._chat.encode(
            [row.text for row in rendered], [row.literals for row in rendered]
        )
        outcomes = []
        for (where, content, columns), row, ids in zip(rows, rendered, encoded, strict=True):
            tokens = np.array(ids, dtype=np.int32)
            has_prompt = self.columns.has_prompt(columns, where)
            prompt = Prompt(
                tokens,
                row.last_question,
                answer=content[1],
                env_name=self._env_name,
                where=str(where),
                images=row.expanded.place_images(tokens, where) if row.expanded else (),
                source=self._source_name,
                messages=row.messages if has_prompt else row.messages[:-1],
                row=self.columns.names | columns if columns else {},
                is_conversational=self.columns.prompt_is_messages(columns, where),
                variables=unpack_attachments(content[2:])[1],
            )
            outcomes.append(self._within_limits(prompt, row.notices))
        return outcomes

    def _render(self, content: tuple[Any, ...], where: RowLabel) -> _Rendered:
        stored, _, *attachments = content
        files, variables = unpack_attachments(attachments)
        messages, question = self._prompt_template(standardized(stored, where))
        conversation = Conversation(self._chat, messages, variables, where, for_generation=True)
        text = conversation.prompt()
        literals = conversation.literal_offsets(text)
        if not files:
            return _Rendered(text, question, messages, None, conversation.notices, literals)
        expanded = self._chat.processor.expand_image_tokens(text, files, where)
        literals = [expanded.shift_offset(offset) for offset in literals]
        tagged = [message | {"content": with_tags(message["content"])} for message in messages]
        return _Rendered(
            expanded.text, with_tags(question), tagged, expanded, conversation.notices, literals
        )

    def all_dropped(self, count: int, name: str) -> str:
        return (
            f"all {count} prompts of {name} are longer than {self._limits.max_length} tokens; "
            "raise policy.max_total_sequence_length or data.max_input_seq_length"
        )

    def _within_limits(self, prompt: Prompt, notices: tuple[str, ...]) -> Outcome[Prompt]:
        """Drop a prompt that is too long, and refuse one whose tokens the model does not have."""
        longest = self._limits.max_length
        vocab_size = self._limits.vocab_size
        if not len(prompt.tokens) or prompt.tokens.max() >= vocab_size:
            raise UserError(
                f"{prompt.where}: the prompt has no tokens, or some beyond the model's "
                f"{vocab_size}; do the tokenizer and chat template belong to this model?"
            )
        if not (self._is_sent or prompt.images):
            # The episode has other messages. These tokens only serve to measure the mismatch.
            prompt = replace(prompt, tokens=prompt.tokens[-longest:])
        if len(prompt.tokens) > longest:
            return Outcome(None, (f"dropped {{}} prompts that are longer than {longest} tokens",))
        return Outcome(prompt, notices)
