"""The tokenizer and its chat template: messages to token ids, and ids back to text."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from transformers import PreTrainedConfig

from nemo_rl.config.policy import TokenizerConfig
from nemo_rl.data.columns import Messages, check_text
from nemo_rl.data.parts import with_parts
from nemo_rl.data.processor import Processor
from nemo_rl.errors import UserError
from nemo_rl.files import locate, read_json, read_text
from nemo_rl.tokenizer import load_tokenizer


class Chat:
    def __init__(
        self, folder: Path, config: TokenizerConfig, processor: Processor | None = None
    ) -> None:
        self.folder = folder
        self.processor = processor or Processor(folder, PreTrainedConfig())
        """For images. Without one, they are refused."""
        self.tokenizer = load_tokenizer(folder)
        if config.chat_template not in (None, "default"):
            self.tokenizer.chat_template = _template_text(config.chat_template)
        self._template_kwargs = config.chat_template_kwargs or {}
        self._bos = self.tokenizer.bos_token_id
        self._adds_bos = self.tokenizer("a")["input_ids"][:1] == [self._bos]
        probes = ([{"role": "user", "content": text}] for text in "ab")
        if len({self.render(messages, str(folder)) for messages in probes}) == 1:
            raise UserError(
                "the chat template leaves out the user's message; it must use `messages`"
            )

    def render(
        self, messages: Messages, where: str, prompting: bool = True, tools: list[Any] | None = None
    ) -> str:
        """If `prompting`, ready for a reply. With no template, the contents on separate lines."""
        if self.tokenizer.chat_template is None:
            return "\n".join(message["content"] for message in messages)
        options = self._template_kwargs | ({"tools": tools} if tools else {})
        try:
            text: str = self.tokenizer.apply_chat_template(
                with_parts(messages), tokenize=False, add_generation_prompt=prompting, **options
            )
        except Exception as error:  # A template is a program, and may fail in any way.
            raise UserError(f"{where}: the chat template failed: {error}") from error
        return check_text(text, where)

    def encode(self, texts: list[str]) -> list[list[int]]:
        """With exactly one BOS token, if the template or the tokenizer or both would add it."""
        encoded = self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        return [self._with_one_bos(ids) for ids in encoded]

    def encode_with_ends(self, texts: list[str]) -> Iterator[tuple[list[int], np.ndarray]]:
        """With nothing added: each text's ids, and the character at which each token ends."""
        options = {"add_special_tokens": False, "return_offsets_mapping": True, "verbose": False}
        encoded = self.tokenizer(texts, **options)
        for ids, offsets in zip(encoded["input_ids"], encoded["offset_mapping"], strict=True):
            yield ids, np.array([end for _, end in offsets])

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
        return [self._bos, *ids[leading:]] if leading or self._adds_bos else ids


def _template_text(template: str) -> str:
    if template.endswith(".jinja"):
        return read_text(locate(template))
    if "{" not in template:
        raise UserError(
            f"policy.tokenizer.chat_template={template} is neither Jinja text nor a .jinja file"
        )
    return template
