"""A batch of requests that a stock transformers model continues, one token at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from nemo_rl.generation.engine import Group, Request, Response


def cached_tokens(requests: Sequence[Request]) -> int:
    longest = max(len(request.prompt) + request.max_new_tokens for request in requests)
    return longest * sum(request.samples for request in requests)


@dataclass
class _Sample:
    request: Request
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    has_stopped: bool = False

    @property
    def is_running(self) -> bool:
        return not self.has_stopped and len(self.tokens) < self.request.max_new_tokens

    def response(self) -> Response:
        tokens, logprobs = np.array(self.tokens, np.int32), np.array(self.logprobs, np.float32)
        return Response(tokens, logprobs, not self.has_stopped)


class Decoding:
    def __init__(self, requests: Sequence[Request], device: torch.device) -> None:
        """They all have one `sampling`."""
        self.requests, self._device = requests, device
        self._groups = {it.number: [_Sample(it) for _ in range(it.samples)] for it in requests}
        self.running = [sample for group in self._groups.values() for sample in group]
        self._cache: Any = None
        self._inputs = self._mask = torch.empty(0)

    def drop_cache(self) -> None:
        self._cache = None

    @torch.no_grad()
    def step(
        self, model: Any, random: torch.Generator, has_stopped: Callable[[list[int]], bool]
    ) -> list[Group]:
        """Returns the groups that this token ends."""
        rows = self._lay_out() if self._cache is None else list(range(len(self.running)))
        drawn, logprobs = self.requests[0].sampling.draw(self._next_logits(model)[rows], random)
        for sample, token, logprob in zip(
            self.running, drawn.tolist(), logprobs.tolist(), strict=True
        ):
            sample.tokens.append(token)
            sample.logprobs.append(logprob)
            sample.has_stopped = has_stopped(sample.tokens)

        going = [i for i, sample in enumerate(self.running) if sample.is_running]
        kept = torch.tensor([rows[i] for i in going], dtype=torch.long, device=self._device)
        self._cache.reorder_cache(kept)
        self._inputs = drawn[going, None]
        self._mask = torch.cat([self._mask[kept], torch.ones_like(self._inputs)], dim=1)
        self.running = [self.running[i] for i in going]
        ended = sorted(self._groups.keys() - {it.request.number for it in self.running})
        return [Group(it, [sample.response() for sample in self._groups.pop(it)]) for it in ended]

    def _lay_out(self) -> list[int]:
        """Each running sample's row. Samples that are equal so far are computed once."""
        keys = [(it.request.number, *it.tokens) for it in self.running]
        distinct = dict(zip(keys, self.running, strict=True))
        texts = [
            torch.tensor([*it.request.prompt.tolist(), *it.tokens]) for it in distinct.values()
        ]
        self._inputs, self._mask = (
            pad_sequence(rows, batch_first=True, padding_side="left").to(self._device)
            for rows in (texts, [torch.ones_like(text) for text in texts])
        )
        rows = {key: row for row, key in enumerate(distinct)}
        return [rows[key] for key in keys]

    def _next_logits(self, model: Any) -> Tensor:
        output = model(
            input_ids=self._inputs,
            attention_mask=self._mask,
            position_ids=(self._mask.cumsum(1) - 1).clamp(min=0)[:, -self._inputs.shape[1] :],
            past_key_values=self._cache,
            use_cache=True,
            logits_to_keep=1,
        )
        self._cache = output.past_key_values
        logits: Tensor = output.logits[:, -1]
        return logits
