"""The chat tokenizer turns messages into token ids, and ids back into text."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from transformers import PreTrainedConfig

from nemo_rl.config.policy import TokenizerConfig
from nemo_rl.data.chat.control_tokens import ControlTokens
from nemo_rl.data.chat.messages import Messages
from nemo_rl.data.chat.template import ChatTemplate
from nemo_rl.data.images.processor import Processor
from nemo_rl.errors import UserError
from nemo_rl.files import locate, read_json, read_text
from nemo_rl.tokenizer import load_tokenizer

_WITH_OFFSETS = {"add_special_tokens": False, "return_offsets_mapping": True, "verbose": False}


class ChatTokenizer:
    """This bundles a model's tokenizer, its chat template and its image processor."""

    def __init__(
        self, folder: Path, config: TokenizerConfig, processor: Processor | None = None
    ) -> None:
        self.folder = folder
        self.processor = processor or Processor(folder, PreTrainedConfig())
        """This expands images into tokens. The default one refuses every image."""
        self.tokenizer = load_tokenizer(folder)
        if config.chat_template not in (None, "default"):
            self.tokenizer.chat_template = _template_text(config.chat_template)
        self.template = ChatTemplate(self.tokenizer, config.chat_template_kwargs or {})
        self.control_tokens = ControlTokens(self.tokenizer)
        self._bos = self.tokenizer.bos_token_id
        self.adds_bos: bool = self.tokenizer("a")["input_ids"][:1] == [self._bos]
        """This is true if the tokenizer by default starts a text with its BOS token."""
        probes = ([{"role": "user", "content": text}] for text in "ab")
        if len({self.render(messages, str(folder)) for messages in probes}) == 1:
            raise UserError(
                "the chat template leaves out the user's message; it must use `messages`"
            )

    def render(self, messages: Messages, where: str, add_generation_prompt: bool = True) -> str:
        """Render the messages with the config's template variables, and none from a row."""
        return self.template.render(messages, where, add_generation_prompt, variables={})

    def encode(self, texts: list[str], literals: Sequence[Sequence[int]] = ()) -> list[list[int]]:
        """Tokenize prompts, with exactly one leading BOS if the template or tokenizer adds any.

        `literals` may give, for each text, the offsets to pass to `encode_literally`.
        """
        encoded = self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        for index, offsets in enumerate(literals):
            if offsets:
                encoded[index], _ = self.encode_literally(texts[index], offsets)
        return [self._with_one_bos(ids) for ids in encoded]

    def encode_with_ends(self, texts: list[str]) -> Iterator[tuple[list[int], np.ndarray]]:
        """Yield each text's token ids, and the character offset at which each token ends.

        No BOS or EOS is added.
        """
        encoded = self.tokenizer(texts, **_WITH_OFFSETS)
        for ids, offsets in zip(encoded["input_ids"], encoded["offset_mapping"], strict=True):
            yield ids, np.array([end for _, end in offsets])

    def encode_literally(self, text: str, offsets: Sequence[int]) -> tuple[list[int], np.ndarray]:
        """Return one text's token ids, and the character offset at which each token ends.

        A control token that covers any of the character `offsets` is encoded as ordinary tokens.
        """
        encoded = self.tokenizer(text, **_WITH_OFFSETS)
        literal = set(offsets)
        ids, ends = [], []
        for token, (start, end) in zip(
            encoded["input_ids"], encoded["offset_mapping"], strict=True
        ):
            token_ids = [token]
            if token in self.control_tokens.texts and not literal.isdisjoint(range(start, end)):
                token_ids = self.control_tokens.spelled_out(text[start:end])
            ids += token_ids
            ends += [end] * len(token_ids)
        return ids, np.array(ends)

    def decode(self, responses: Sequence[Sequence[int]]) -> list[str]:
        """Decode each response, skipping special tokens and ids beyond the vocabulary."""
        texts: list[str] = self.tokenizer.batch_decode(
            responses, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return texts

    def end_tokens(self, model_folder: Path, model: PreTrainedConfig) -> list[int]:
        """Return every EOS id of the tokenizer, the model's config and its generation config."""
        configs = (model, model.get_text_config())
        entries = [getattr(config, "eos_token_id", None) for config in configs]
        entries.append(self.tokenizer.eos_token_id)
        generation_config = model_folder / "generation_config.json"
        if generation_config.exists():
            entries.append(read_json(generation_config).get("eos_token_id"))
        ids: set[Any] = set()
        for entry in entries:
            ids.update(entry if isinstance(entry, list) else [entry])
        return sorted(ids - {None})

    def _with_one_bos(self, ids: list[int]) -> list[int]:
        leading = next((i for i, token in enumerate(ids) if token != self._bos), len(ids))
        return [self._bos, *ids[leading:]] if leading or self.adds_bos else ids


def _template_text(template: str) -> str:
    """Return the Jinja text that `policy.tokenizer.chat_template` holds or names."""
    if template.endswith(".jinja"):
        return read_text(locate(template))
    if "{" not in template:
        raise UserError(
            f"policy.tokenizer.chat_template={template} is neither Jinja text nor a .jinja file"
        )
    return template
