"""The first training rows as the model will see them, for `nemo-rl preview`."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from nemo_rl.checkpoint.hub import fetch
from nemo_rl.config.grpo_run import GRPORun
from nemo_rl.config.schema import Config
from nemo_rl.config.sft import SFTRun
from nemo_rl.data.chat.tokenizer import ChatTokenizer
from nemo_rl.data.prompts import PromptLimits, load_prompts
from nemo_rl.data.sft import load_examples
from nemo_rl.data.text_packing import first_samples
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.run.preflight import open_chat

_CONTEXT_TOKENS = 8


@dataclass(frozen=True)
class PreviewRow:
    length: int
    """In tokens."""
    text: str
    spans: list[tuple[str, bool]]
    """The text in order, cut wherever the loss turns on or off, and whether each span has loss."""
    answer: Any = None
    """What GRPO scores a reply against. An SFT row has none."""

    def as_json(self) -> str:
        fields: dict[str, Any] = {"text": self.text}
        fields["trained"] = [span for span, has_loss in self.spans if has_loss]
        if self.answer is not None:
            fields["answer"] = self.answer
        return json.dumps(fields, default=str)

    def as_text(self, number: int) -> str:
        marked = "".join(f"⟦{span}⟧" if has_loss else span for span, has_loss in self.spans)
        if self.answer is None:
            heading = f"Row {number}: {self.length} tokens, with loss on ⟦these⟧"
        else:
            heading = f"Row {number}: {self.length} tokens, with the answer {self.answer!r}"
        return _printable(f"--- {heading} ---\n{marked}\n")


def preview(config: Config, count: int) -> list[PreviewRow]:
    """Read the rows as training does, and return the first `count` in the order of their files."""
    policy = config.policy
    folder = fetch(policy.model_name, "policy.model_name")
    model = ModelConfig.read(folder, policy.hf_config_overrides)
    chat, vocab_size = open_chat(policy, folder, model), model.text.vocab_size
    data = config.data.model_copy(update={"validation": None})
    if isinstance(config, SFTRun):
        rows, _ = load_examples(config.model_copy(update={"data": data}), chat, vocab_size)
        samples = first_samples(rows, policy.max_total_sequence_length, count)
        return [_decoded(chat, sample.tokens, sample.loss_mask) for sample in samples]
    assert isinstance(config, GRPORun)
    prompts, _ = load_prompts(data, chat, PromptLimits.of(config, vocab_size))
    return [
        _decoded(chat, prompt.tokens, np.zeros(len(prompt.tokens), bool), prompt.answer)
        for prompt in prompts[:count]
    ]


def _decoded(
    chat: ChatTokenizer, tokens: np.ndarray, loss_mask: np.ndarray, answer: Any = None
) -> PreviewRow:
    def decode(ids: Sequence[int]) -> str:
        text: str = chat.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        return text

    ids, spans = tokens.tolist(), []
    for start, stop in pairwise([0, *(np.flatnonzero(np.diff(loss_mask)) + 1), len(ids)]):
        # SentencePiece drops a leading space, so a span is decoded behind the tokens before it.
        context = ids[max(start - _CONTEXT_TOKENS, 0) : start]
        span = decode(context + ids[start:stop])[len(decode(context)) :]
        spans.append((span, bool(loss_mask[start])))
    return PreviewRow(len(ids), decode(ids), spans, answer)


def _printable(text: str) -> str:
    """Write control codes and invisible characters as escapes, so that no terminal acts on them."""
    return "".join(
        character if character.isprintable() or character in "\n\t" else ascii(character)[1:-1]
        for character in text
    )
