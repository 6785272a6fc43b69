"""Data sources: the named sets, and reading any source's rows as problems with answers."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from nemo_rl.config.data import SourceConfig
from nemo_rl.data.larger_number import larger_number_rows
from nemo_rl.data.rows import Rows, is_file_name, read_rows
from nemo_rl.errors import UserError, did_you_mean

Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class NamedSet:
    hub_name: str | None = None
    input_key: str = "input"
    output_key: str = "output"
    subset: str | None = None
    split: str = "train"
    answer_marker: str | None = None
    """If set, the answer is what follows this in the output."""
    context_key: str | None = None
    """If set, this column's text goes before the input."""


_DAPO = ("prompt", "reward_model.ground_truth")
NAMED_SETS = {
    "ResponseDataset": NamedSet(),
    "openai_format": NamedSet(),
    "larger_number": NamedSet(),
    "GSM8K": NamedSet("openai/gsm8k", "question", "answer", subset="main", answer_marker="####"),
    "OpenMathInstruct-2": NamedSet(
        "nvidia/OpenMathInstruct-2", "problem", "expected_answer", split="train_1M"
    ),
    "DeepScaler": NamedSet("agentica-org/DeepScaleR-Preview-Dataset", "problem", "answer"),
    "DAPOMath17K": NamedSet("BytedTsinghua-SIA/DAPO-Math-17k", *_DAPO),
    "DAPOMathAIME2024": NamedSet("BytedTsinghua-SIA/AIME-2024", *_DAPO),
    "AIME2024": NamedSet("HuggingFaceH4/aime_2024", "problem", "answer"),
    "tulu3_sft_mixture": NamedSet("allenai/tulu-3-sft-mixture"),
    "squad": NamedSet("rajpurkar/squad", "question", "answers.text.0", context_key="context"),
}


@dataclass(frozen=True)
class Problem:
    where: str
    messages: Messages
    answer: Any
    """Text, a list or map as the row holds it, or None if the row has none."""
    no_answer: str | None
    """Why there is none."""


def read_problems(source: SourceConfig) -> Iterator[Problem]:
    name = source.dataset_name or "ResponseDataset"
    named = next((it for known, it in NAMED_SETS.items() if known.lower() == name.lower()), None)
    if named is None:
        raise UserError(f"unknown dataset_name {name}; {did_you_mean(name, NAMED_SETS)}")
    input_key = source.input_key or named.input_key
    output_key = source.output_key or named.output_key
    for where, row in _rows(name, named, source):
        if not isinstance(row, dict):
            raise UserError(f"{where}: expected an object with {input_key} and {output_key}")
        messages = _messages(row, input_key, where)
        if named.context_key:
            context = _messages(row, named.context_key, where)[0]["content"]
            messages[0]["content"] = f"{context}\n\n{messages[0]['content']}"
        answer = _lookup(row, output_key)
        if messages[-1]["role"] == "assistant" and len(messages) > 1:
            reply = messages.pop()["content"]
            answer = reply if answer is None else answer
        answer = _answer(answer, named.answer_marker)
        yield Problem(where, messages, answer, _lacks(row, output_key) if answer is None else None)


def _rows(name: str, named: NamedSet, source: SourceConfig) -> Rows:
    split = source.split or named.split
    if named is NAMED_SETS["larger_number"]:
        if source.data_path:
            raise UserError(
                f"larger_number is generated; to read {source.data_path}, also set "
                "dataset_name=ResponseDataset"
            )
        return larger_number_rows(split)
    path = source.data_path or named.hub_name
    if path is None:
        raise UserError(f"a {name} source needs a data_path")
    if is_file_name(path) and (source.subset or split not in ("train", named.split)):
        raise UserError(f"{path} is one file, with no subsets or splits; set those keys to null")
    return read_rows(path, source.subset or named.subset, split)


def _lookup(row: Any, key: str) -> Any:
    """The value at `key`, in which a dot steps into a map or a list; None if there is none."""
    if isinstance(row, list):
        row = {str(index): entry for index, entry in enumerate(row)}
    if not isinstance(row, dict):
        return None
    first, dot, rest = key.partition(".")
    return _lookup(row.get(first), rest) if dot and key not in row else row.get(key)


def _lacks(row: dict[str, Any], key: str) -> str:
    if key in row:
        return f"{key} is empty"
    return f"there is no column {key}, only {', '.join(map(repr, row))}"


def _messages(row: dict[str, Any], key: str, where: str) -> Messages:
    content = _lookup(row, key)
    content = row.get("messages") if content is None else content
    if isinstance(content, int | float) and math.isfinite(content):
        content = str(content)
    if isinstance(content, str) and content.strip():
        return [{"role": "user", "content": content}]
    if not content or isinstance(content, str):
        raise UserError(f"{where}: {_lacks(row, key)}; input_key names the column of prompts")
    if not isinstance(content, list) or not all(map(_is_message, content)):
        raise UserError(f"{where}: a prompt is text, or a list of messages with role and content")
    return list(content)


def _is_message(message: Any) -> bool:
    fields = ("role", "content")
    return isinstance(message, dict) and all(isinstance(message.get(it), str) for it in fields)


def _answer(value: Any, marker: str | None) -> Any:
    """A single value becomes text, so that every file format gives the same answer."""
    if value is None or isinstance(value, list | dict):
        return value
    if isinstance(value, float) and math.isnan(value):
        return None
    text = str(value).rpartition(marker)[2].strip() if marker else str(value)
    return text if text.strip() else None
