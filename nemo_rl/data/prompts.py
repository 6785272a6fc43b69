"""From data sources to tokenised prompts, all checked before any model loads."""

import logging
import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, zip_longest
from string import Formatter
from typing import Any

import numpy as np

from nemo_rl.config.data import DataConfig, EnvName, SourceConfig
from nemo_rl.data.chat import Chat
from nemo_rl.data.sources import Messages, Problem, final_answer, read_problems
from nemo_rl.errors import UserError
from nemo_rl.files import locate, read_text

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
    """The training prompts, and the validation prompts with their sources taking turns.

    So a limit on the number of validation prompts leaves out no source.
    """
    splits = [_split(_source_prompts(it, chat, limits), it) for it in config.train_sources]
    validation = [held_out for _, held_out in splits]
    validation += [_source_prompts(source, chat, limits) for source in config.validation_sources]
    in_turns = [prompt for turn in zip_longest(*validation) for prompt in turn if prompt]
    return [prompt for kept, _ in splits for prompt in kept], in_turns


def _split(prompts: list[Prompt], source: SourceConfig) -> tuple[list[Prompt], list[Prompt]]:
    """By distinct prompt, since data sets repeat a problem with several solutions."""
    if not source.split_validation_size:
        return prompts, []
    distinct = list({prompt.tokens.tobytes(): prompt for prompt in prompts}.values())
    count = max(1, round(source.split_validation_size * len(distinct)))
    held_out = random.Random(42 if source.seed is None else source.seed).sample(distinct, count)
    taken = {prompt.tokens.tobytes() for prompt in held_out}
    return [prompt for prompt in prompts if prompt.tokens.tobytes() not in taken], held_out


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
    template = _read_template(source.prompt_file) if source.prompt_file else "{}"
    system = _read_prompt(source.system_prompt_file) if source.system_prompt_file else None
    env_name = source.env_name or "math"
    remaining = read_problems(source)
    while problems := list(islice(remaining, _ROWS_AT_ONCE)):
        framed = [_framed(problem, template, system) for problem in problems]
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


def _framed(problem: Problem, template: str, system: str | None) -> tuple[Messages, str]:
    """The messages with the template around the last user message, and that message's text."""
    messages = list(problem.messages)
    users = [i for i, message in enumerate(messages) if message["role"] == "user"]
    if not users:
        raise UserError(f"{problem.where}: the messages include none from the user")
    try:
        "".join(message["content"] for message in messages).encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{problem.where}: the prompt holds half a surrogate pair") from error
    text = template.format(messages[users[-1]]["content"])
    messages[users[-1]] = messages[users[-1]] | {"content": text}
    if system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    return messages, text


def _read_prompt(name: str) -> str:
    return read_text(locate(name)).rstrip("\n")


def _read_template(name: str) -> str:
    template = _read_prompt(name)
    rule = f"{name} must hold exactly one {{}}, and write any other brace twice: \\boxed{{{{}}}}"
    try:
        slots = [part[1:] for part in Formatter().parse(template) if part[1] is not None]
    except ValueError as error:
        raise UserError(rule) from error
    if slots != [("", "", None)]:
        raise UserError(rule)
    return template
