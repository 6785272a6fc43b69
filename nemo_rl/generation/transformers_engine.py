"""Generation with a stock transformers model: slow, and runs anywhere."""

from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer

from nemo_rl.generation.engine import EngineSpec, Group, Request, Response
from nemo_rl.models.skeleton import build_skeleton
from nemo_rl.transfer.coverage import poison, still_poisoned
from nemo_rl.transfer.links import Link, Parcel, Receiver

_CACHED_TOKENS = 32_768


class TransformersEngine:
    def __init__(self, spec: EngineSpec) -> None:
        self._spec = spec
        self._device = torch.device(spec.device_type)
        self._stop_strings = spec.policy.generation.stop_strings or []
        if self._stop_strings:
            self._tokenizer = AutoTokenizer.from_pretrained(spec.tokenizer_folder)
        dtype = getattr(torch, spec.policy.precision)
        self._model: Any = build_skeleton(spec.source.config.parsed, dtype, "sdpa")
        self.wake_weights()
        self._queue: deque[Request] = deque()
        self._random = torch.Generator(self._device)

    def submit(self, requests: list[Request], seed: int) -> None:
        self._random.manual_seed(seed)
        self._queue += requests

    def collect(self) -> list[Group]:
        requests = [self._queue.popleft()]
        while self._queue and _fit_together([*requests, self._queue[0]]):
            requests.append(self._queue.popleft())
        responses = iter(self._generate(requests))
        return [
            Group(request.number, [next(responses) for _ in range(request.samples)])
            for request in requests
        ]

    def connect(self, link: Link) -> None:
        self._receiver = Receiver(link, 0, self._device)

    def begin_update(self) -> None:
        poison(self._model)

    def update(self, parcel: Parcel) -> None:
        weights = self._model.state_dict()
        with self._receiver.fetched(parcel) as bucket:
            for name, tensor in bucket.tensors():
                # The rest are towers, which text does not pass through.
                if place := self._spec.source.sent.get(name):
                    place.of(weights[place.weight]).copy_(tensor)

    def finish_update(self) -> list[str]:
        return still_poisoned(self._model)

    def sleep(self) -> None:
        self._replace_weights(torch.device("meta"))
        torch.cuda.empty_cache()

    def wake_weights(self) -> None:
        self._replace_weights(self._device)
        self._model.to(self._device)

    def wake_cache(self) -> None:
        """The cache lives only as long as a batch."""

    def _replace_weights(self, device: torch.device) -> None:
        weights = {
            name: torch.zeros_like(w, device=device) for name, w in self._model.named_parameters()
        }
        self._model.load_state_dict(weights, strict=False, assign=True)
        self._model.tie_weights()

    @torch.no_grad()
    def _generate(self, requests: list[Request]) -> list[Response]:
        """Each prompt is computed once, and its cache copied for each of its samples."""
        prompts = [torch.tensor(request.prompt, dtype=torch.long) for request in requests]
        inputs, mask = (
            pad_sequence(rows, batch_first=True, padding_side="left").to(self._device)
            for rows in (prompts, [torch.ones_like(prompt) for prompt in prompts])
        )
        rows = [row for row, request in enumerate(requests) for _ in range(request.samples)]
        limits = [requests[row].max_new_tokens for row in rows]
        tokens: list[list[int]] = [[] for _ in rows]
        logprobs: list[list[float]] = [[] for _ in rows]
        running, stopped, cache = list(range(len(rows))), set(), None
        while running:
            logits, cache = self._next_logits(inputs, mask, cache)
            drawn, drawn_logprobs = requests[0].sampling.draw(logits[rows], self._random)
            for sample, token, logprob in zip(
                running, drawn.tolist(), drawn_logprobs.tolist(), strict=True
            ):
                tokens[sample].append(token)
                logprobs[sample].append(logprob)
                if self._has_stopped(tokens[sample]):
                    stopped.add(sample)
            going = [
                i for i, s in enumerate(running) if s not in stopped and len(tokens[s]) < limits[s]
            ]
            kept = torch.tensor([rows[i] for i in going], dtype=torch.long, device=self._device)
            cache.reorder_cache(kept)
            inputs = drawn[going, None]
            mask = torch.cat([mask[kept], torch.ones_like(inputs)], dim=1)
            running, rows = [running[i] for i in going], list(range(len(going)))
        return [
            Response(np.array(ids, np.int32), np.array(values, np.float32), sample not in stopped)
            for sample, (ids, values) in enumerate(zip(tokens, logprobs, strict=True))
        ]

    def _next_logits(self, inputs: Tensor, mask: Tensor, cache: Any) -> tuple[Tensor, Any]:
        output = self._model(
            input_ids=inputs,
            attention_mask=mask,
            position_ids=(mask.cumsum(1) - 1).clamp(min=0)[:, -inputs.shape[1] :],
            past_key_values=cache,
            use_cache=True,
            logits_to_keep=1,
        )
        return output.logits[:, -1], output.past_key_values

    def _has_stopped(self, tokens: list[int]) -> bool:
        if tokens[-1] in self._spec.stop_token_ids:
            return True
        text = self._tokenizer.decode(tokens) if self._stop_strings else ""
        return any(stop in text for stop in self._stop_strings)


def _fit_together(requests: list[Request]) -> bool:
    longest = max(len(request.prompt) + request.max_new_tokens for request in requests)
    samples = sum(request.samples for request in requests)
    return samples * longest <= _CACHED_TOKENS and requests[0].sampling == requests[-1].sampling


ENGINE = TransformersEngine
