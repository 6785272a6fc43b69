"""`nemo-rl preview` shows the first training rows, before any shuffle, as the model sees them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from nemo_rl.checkpoint.hub import fetch
from nemo_rl.config.algorithms import ALGORITHMS
from nemo_rl.config.base_run import Config
from nemo_rl.data.chat.tokenizer import ChatTokenizer
from nemo_rl.files import as_json_value
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.run.preflight import TokenizedRow, open_chat

_CONTEXT_TOKENS = 8


@dataclass(frozen=True)
class PreviewRow:
    """This is one row as text, with the spans that carry loss."""

    length: int
    """This is its number of tokens."""
    text: str
    spans: list[tuple[str, bool]]
    """The text is cut wherever the loss turns on or off. Each span says whether it has loss."""
    answer: Any = None
    """GRPO scores a reply against this. An SFT row has none."""
    rejected: "PreviewRow | None" = None
    """In a pair, this row has the chosen reply, and that one the rejected."""

    def as_json(self) -> str:
        return json.dumps(as_json_value(self._as_map()))

    def as_text(self, number: int) -> str:
        if self.rejected:
            sides = {"chosen": self, "rejected": self.rejected}
            return "\n".join(row._shown(f"Row {number}, {name}") for name, row in sides.items())
        return self._shown(f"Row {number}")

    def _as_map(self) -> dict[str, Any]:
        fields: dict[str, Any] = {"text": self.text}
        fields["trained"] = [span for span, has_loss in self.spans if has_loss]
        if self.answer is not None:
            fields["answer"] = self.answer
        if self.rejected:
            fields["rejected"] = self.rejected._as_map()
        return fields

    def _shown(self, title: str) -> str:
        marked = "".join(f"⟦{span}⟧" if has_loss else span for span, has_loss in self.spans)
        if self.answer is None:
            heading = f"{title}: {self.length} tokens, with loss on ⟦these⟧"
        else:
            heading = f"{title}: {self.length} tokens, with the answer {self.answer!r}"
        return printable(f"--- {heading} ---\n{marked}\n")


def preview(config: Config, count: int) -> list[PreviewRow]:
    """Read the rows as training does, and return the first `count` in the order of their files.

    With packed text, these are the samples that `first_samples` makes of the rows. The sources of
    `data.validation` are not read.
    """
    policy = config.policy
    folder = fetch(policy.model_name, "policy.model_name")
    model = ModelConfig.read(folder, policy.hf_config_overrides)
    chat = open_chat(policy, folder, model)
    data = config.data.model_copy(update={"validation": None})
    config = config.model_copy(update={"data": data})
    algorithm = ALGORITHMS[config.algorithm].load()
    rows = algorithm.first_rows(config, chat, model.text.vocab_size, count)
    return [_decoded(chat, row) for row in rows]


def _decoded(chat: ChatTokenizer, row: TokenizedRow) -> PreviewRow:
    tokens, loss_mask, answer, rejected = row

    def decode(ids: Sequence[int]) -> str:
        text: str = chat.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        return text

    ids = tokens.tolist()
    spans = []
    for start, stop in pairwise([0, *(np.flatnonzero(np.diff(loss_mask)) + 1), len(ids)]):
        # SentencePiece drops a leading space, so a span is decoded together with a few of the
        # tokens before it.
        context = ids[max(start - _CONTEXT_TOKENS, 0) : start]
        span = decode(context + ids[start:stop])[len(decode(context)) :]
        spans.append((span, bool(loss_mask[start])))
    return PreviewRow(len(ids), decode(ids), spans, answer, rejected and _decoded(chat, rejected))


def printable(text: str) -> str:
    """Write control codes and invisible characters as escapes, so that no terminal acts on them.

    Newlines and tabs are kept.
    """
    return "".join(
        character if character.isprintable() or character in "\n\t" else ascii(character)[1:-1]
        for character in text
    )
