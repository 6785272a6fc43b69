"""The `reward_model` reward has a sequence classifier of transformers score each conversation."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedConfig

from nemo_rl.checkpoint.classifier import (
    load_classifier,
    load_classifier_tokenizer,
    template_variables_of,
)
from nemo_rl.checkpoint.hub import fetch, tokenizer_folder
from nemo_rl.config.policy import TokenizerConfig
from nemo_rl.config.reward_model import RewardModelConfig
from nemo_rl.data.chat.contexts import ContextEncoder
from nemo_rl.data.chat.messages import Messages
from nemo_rl.data.chat.reasoning import continued
from nemo_rl.data.chat.tokenizer import ChatTokenizer
from nemo_rl.environments.failures import finite_score
from nemo_rl.environments.tools.types import Schema
from nemo_rl.environments.types import Message, Problem, Reply, Score
from nemo_rl.errors import UserError
from nemo_rl.files import expanded

GPU_DTYPE = torch.bfloat16
# A row's other variables are switches of the policy's template, and tell nothing of the problem.
_ROW_VARIABLES = ("tools", "documents")

_Encoding = Mapping[str, list[int]]
"""This has a sample's `input_ids`, and whatever else its model takes for each token."""


class RewardModel:
    """This scores a group's replies in padded batches, in bfloat16 on a GPU or else in float32.

    A batch never mixes groups. Rounding depends on the batch, so scores would otherwise depend on
    which groups happened to end together. A relative `model_name` starts at `working_folder`.
    """

    def __init__(self, config: RewardModelConfig, working_folder: Path, device: str) -> None:
        local = working_folder / expanded(config.model_name)
        folder = fetch(str(local) if local.is_dir() else config.model_name, "model_name", True)
        dtype = GPU_DTYPE if device == "cuda" else torch.float32
        self._model = load_classifier(folder, dtype).to(device)
        self._tokenizer = load_classifier_tokenizer(folder)
        self._encoder: ContextEncoder | None = None
        if self._tokenizer.chat_template:
            variables = template_variables_of(folder) | config.chat_template_kwargs
            settings = TokenizerConfig(chat_template_kwargs=variables)
            self._encoder = ContextEncoder(ChatTokenizer(tokenizer_folder(folder), settings), ())
        self._text_config = self._model.config.get_text_config()
        self._text_config.use_cache = False
        self._pad_token_id: int | None = getattr(self._text_config, "pad_token_id", None)
        self._batch_tokens = config.max_batch_tokens
        positions = getattr(self._text_config, "max_position_embeddings", self._batch_tokens)
        if not self._encoder:  # RoBERTa has fewer positions than its config says.
            positions = min(positions, self._tokenizer.model_max_length)
        self._max_length = min(positions, self._batch_tokens)
        if device == "cuda":
            # torch keeps this memory once it is freed, so the trainer will not count on it.
            size = activation_bytes(self._model.config, self._batch_tokens)
            torch.empty(size, dtype=torch.uint8, device=device)

    def __call__(
        self, problem: Problem, replies: Sequence[Reply], tools: Sequence[Schema] = ()
    ) -> list[Score]:
        """Score each reply. One that cannot be rendered or is too long fails, and is never cut."""
        scores: dict[int, Score] = {}
        encoded: dict[int, _Encoding] = {}
        for number, reply in enumerate(replies):
            try:
                encoded[number] = self._encode(problem, reply, tools)
            except UserError as error:
                scores[number] = Score(0.0, str(error))
        lengths = {number: len(encoding["input_ids"]) for number, encoding in encoded.items()}
        for numbers in _batches(lengths, self._batch_tokens):
            values = self._forward([encoded[number] for number in numbers])
            for number, value in zip(numbers, values, strict=True):
                scores[number] = finite_score(value, "the reward model gave")
        return [scores[number] for number in range(len(replies))]

    def _encode(self, problem: Problem, reply: Reply, tools: Sequence[Schema]) -> _Encoding:
        """Tokenize the whole conversation, or with no chat template, a pair of prompt and reply.

        A reply that spells a control token stays text. It could otherwise end its own turn, and
        write one in which the user thanks it.
        """
        given, said = _with_prefill_joined(problem.messages, reply.messages)
        if self._encoder:
            variables = {key: it for key, it in problem.variables.items() if key in _ROW_VARIABLES}
            variables |= {"tools": list(tools)} if tools else {}
            ids = self._encoder.encode_finished([*given, *said], len(given) or None, variables)
            encoding = {"input_ids": ids}
        else:
            # Given as lists, an empty reply still makes a pair.
            texts = [problem.text], [said[-1]["content"]]
            pairs = self._tokenizer(*texts, split_special_tokens=True, verbose=False)
            encoding = {name: values[0] for name, values in pairs.items()}
        length = len(encoding["input_ids"])
        if length > self._max_length:
            limit = "max_batch_tokens" if length > self._batch_tokens else "the model's length"
            raise UserError(f"{length} tokens exceed the {self._max_length} that {limit} allows")
        return encoding | {"attention_mask": [1] * length}

    @torch.inference_mode()
    def _forward(self, encodings: Sequence[_Encoding]) -> list[float]:
        pad = self._pad_token_id
        if pad is None:
            # Such a model scores a lone sample's last token. It does the same in a batch if the pad
            # token ends no sample.
            ends = {encoding["input_ids"][-1] for encoding in encodings}
            pad = self._text_config.pad_token_id = min(set(range(len(ends) + 1)) - ends)
        inputs: dict[str, Any] = {}
        for name in encodings[0]:
            rows = [torch.tensor(encoding[name]) for encoding in encodings]
            padded = pad_sequence(rows, True, pad if name == "input_ids" else 0)
            inputs[name] = padded.to(self._model.device)
        scores: list[float] = self._model(**inputs).logits[:, 0].float().tolist()
        return scores


def activation_bytes(config: PreTrainedConfig, tokens: int) -> int:
    """Estimate the most bytes that a forward pass over `tokens` holds, beside the weights.

    With no gradients, that is one block's activations, and the attention masks.
    """
    text = config.get_text_config()
    width = text.hidden_size
    per_expert = width + getattr(text, "moe_intermediate_size", 0)
    in_experts = getattr(text, "num_experts_per_tok", 0) * per_expert
    in_mlp = max(getattr(text, "intermediate_size", None) or 4 * width, in_experts)
    per_token: int = GPU_DTYPE.itemsize * (16 * width + 4 * in_mlp)
    length: int = min(tokens, getattr(text, "max_position_embeddings", tokens))
    return tokens * (per_token + (1 + GPU_DTYPE.itemsize) * length)


def _with_prefill_joined(
    given: Sequence[Message], said: Sequence[Message]
) -> tuple[Messages, Messages]:
    """Move any prefill at the end of the `given` messages into the reply that continues it."""
    if not given or given[-1]["role"] != "assistant":
        return [*given], [*said]
    *earlier, prefill = given
    content = continued(prefill["content"], said[0]["content"])
    return earlier, [prefill | {"content": content}, *said[1:]]


def _batches(lengths: Mapping[int, int], budget: int) -> Iterator[list[int]]:
    """Yield the keys of `lengths` in batches of at most `budget` tokens, padding included."""
    longest_first = sorted(lengths, key=lambda number: -lengths[number])
    while longest_first:
        size = budget // lengths[longest_first[0]]
        yield longest_first[:size]
        longest_first = longest_first[size:]
