"""The tokenizer and its chat template: messages to token ids, and ids back to text."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from transformers import PreTrainedConfig

from nemo_rl.config.policy import TokenizerConfig
from nemo_rl.data.chat.control_tokens import ControlTokens
from nemo_rl.data.chat.messages import Messages
from nemo_rl.data.chat.template import Template
from nemo_rl.data.images.processor import Processor
from nemo_rl.errors import UserError
from nemo_rl.files import locate, read_json, read_text
from nemo_rl.tokenizer import load_tokenizer

_WITH_OFFSETS = {"add_special_tokens": False, "return_offsets_mapping": True, "verbose": False}


class ChatTokenizer:
    def __init__(
        self, folder: Path, config: TokenizerConfig, processor: Processor | None = None
    ) -> None:
        self.folder = folder
        self.processor = processor or Processor(folder, PreTrainedConfig())
        """For images. Without one, they are refused."""
        self.tokenizer = load_tokenizer(folder)
        if config.chat_template not in (None, "default"):
            self.tokenizer.chat_template = _template_text(config.chat_template)
        self.template = Template(self.tokenizer, config.chat_template_kwargs or {})
        self.control_tokens = ControlTokens(self.tokenizer)
        self._bos = self.tokenizer.bos_token_id
        self.adds_bos: bool = self.tokenizer("a")["input_ids"][:1] == [self._bos]
        """Whether the tokenizer, left to itself, starts a text with its BOS token."""
        probes = ([{"role": "user", "content": text}] for text in "ab")
        if len({self.render(messages, str(folder)) for messages in probes}) == 1:
            raise UserError(
                "the chat template leaves out the user's message; it must use `messages`"
            )

    def render(self, messages: Messages, where: str, prompting: bool = True) -> str:
        """If `prompting`, ready for a reply. With no template, the contents on separate lines."""
        return self.template.render(messages, where, prompting, variables={})

    def encode(self, texts: list[str], literals: Sequence[Sequence[int]] = ()) -> list[list[int]]:
        """With exactly one BOS token, if the template or the tokenizer or both would add it.

        `literals` may give each text's places for `encode_literally`.
        """
        encoded = self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        for index, places in enumerate(literals):
            if places:
                encoded[index], _ = self.encode_literally(texts[index], places)
        return [self._with_one_bos(ids) for ids in encoded]

    def encode_with_ends(self, texts: list[str]) -> Iterator[tuple[list[int], np.ndarray]]:
        """With nothing added: each text's ids, and the character at which each token ends."""
        encoded = self.tokenizer(texts, **_WITH_OFFSETS)
        for ids, offsets in zip(encoded["input_ids"], encoded["offset_mapping"], strict=True):
            yield ids, np.array([end for _, end in offsets])

    def encode_literally(self, text: str, places: Sequence[int]) -> tuple[list[int], np.ndarray]:
        """Like `encode_with_ends`, but a control token that covers one of `places` stays text."""
        encoded, literal = self.tokenizer(text, **_WITH_OFFSETS), set(places)
        ids, ends = [], []
        for token, (start, end) in zip(
            encoded["input_ids"], encoded["offset_mapping"], strict=True
        ):
            pieces = [token]
            if token in self.control_tokens.texts and not literal.isdisjoint(range(start, end)):
                pieces = self.control_tokens.spelled_out(text[start:end])
            ids += pieces
            ends += [end] * len(pieces)
        return ids, np.array(ends)

    def decode(self, responses: Sequence[Sequence[int]]) -> list[str]:
        """Special tokens, and ids beyond the tokenizer's vocabulary, give no text."""
        texts: list[str] = self.tokenizer.batch_decode(
            responses, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return texts

    def end_tokens(self, model_folder: Path, model: PreTrainedConfig) -> list[int]:
        """Every id that the tokenizer, the model's config or its generation config ends on."""
        stated = [getattr(it, "eos_token_id", None) for it in (model, model.get_text_config())]
        stated.append(self.tokenizer.eos_token_id)
        if (settings := model_folder / "generation_config.json").exists():
            stated.append(read_json(settings).get("eos_token_id"))
        ids = {it for entry in stated for it in (entry if isinstance(entry, list) else [entry])}
        return sorted(it for it in ids if it is not None)

    def _with_one_bos(self, ids: list[int]) -> list[int]:
        leading = next((i for i, token in enumerate(ids) if token != self._bos), len(ids))
        return [self._bos, *ids[leading:]] if leading or self.adds_bos else ids


def _template_text(template: str) -> str:
    if template.endswith(".jinja"):
        return read_text(locate(template))
    if "{" not in template:
        raise UserError(
            f"policy.tokenizer.chat_template={template} is neither Jinja text nor a .jinja file"
        )
    return template
