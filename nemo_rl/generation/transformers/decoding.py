"""This module decodes a batch of requests with a Hugging Face model, one token at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from nemo_rl.generation.engine import Group, Request, Response
from nemo_rl.generation.transformers.model import HfModel, PaddedBatch


def cached_tokens(requests: Sequence[Request]) -> int:
    """Estimate how many tokens, padding included, a batch of `requests` will cache.

    Each sample counts as the largest sum of prompt length and `max_new_tokens` among the requests.
    The real cache can grow larger than the estimate if a short prompt with a long reply is padded
    to the length of a long prompt.
    """
    longest = max(len(request.prompt) + request.max_new_tokens for request in requests)
    return longest * sum(request.samples for request in requests)


@dataclass
class _Sample:
    request: Request
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    experts: list[np.ndarray] = field(default_factory=list)
    has_stopped: bool = False

    @property
    def is_running(self) -> bool:
        return not self.has_stopped and len(self.tokens) < self.request.max_new_tokens

    def response(self) -> Response:
        tokens, logprobs = np.array(self.tokens, np.int32), np.array(self.logprobs, np.float32)
        experts = np.concatenate(self.experts) if self.experts else None
        return Response(tokens, logprobs, not self.has_stopped, experts)


class Decoding:
    """This is a batch of requests that are being decoded together."""

    def __init__(self, requests: Sequence[Request], model: HfModel) -> None:
        """Start on `requests`, which must all have the same `sampling`."""
        self.requests = requests
        self._model = model
        self._groups = {
            request.id: [_Sample(request) for _ in range(request.samples)] for request in requests
        }
        self.running = [sample for group in self._groups.values() for sample in group]
        self._batch: PaddedBatch | None = None
        self._own_streams = {
            request.id: torch.Generator(model.device).manual_seed(request.seed)
            for request in requests
            if request.seed is not None
        }

    def drop_cache(self) -> None:
        """Drop the KV cache. The next step computes it again from the tokens."""
        self._batch = None

    @torch.no_grad()
    def step(
        self, random: torch.Generator, has_stopped: Callable[[Request, list[int]], bool]
    ) -> list[Group]:
        """Sample one token for each running sample, and return the groups that have finished.

        A group is returned once, by the step that ends its last sample. `has_stopped` is given a
        sample's request and generated tokens, and says whether they end it. A sample also ends, as
        truncated, when it reaches its request's `max_new_tokens`.
        """
        indices: Sequence[int]
        if self._batch:
            batch, indices = self._batch, range(len(self.running))
        else:
            batch, indices = self._prefill_batch()
        logits, experts = self._model.run(batch)
        drawn, logprobs = self._draw(logits[[*indices]], random)
        outcomes = self.running, indices, drawn.tolist(), logprobs.tolist()
        for sample, index, token, logprob in zip(*outcomes, strict=True):
            if experts is not None:
                new_inputs = 1 if sample.tokens else len(sample.request.prompt)
                sample.experts.append(experts[index, -new_inputs:])
            sample.tokens.append(token)
            sample.logprobs.append(logprob)
            sample.has_stopped = has_stopped(sample.request, sample.tokens)

        unfinished = [i for i, sample in enumerate(self.running) if sample.is_running]
        self._batch = batch.continued([indices[i] for i in unfinished], drawn[unfinished])
        self.running = [self.running[i] for i in unfinished]
        ended = sorted(self._groups.keys() - {sample.request.id for sample in self.running})
        return [self._pop_group(request_id) for request_id in ended]

    def _draw(self, logits: Tensor, random: torch.Generator) -> tuple[Tensor, Tensor]:
        """Draw a token from `logits` [running, vocab] for each sample, with its log-probability.

        A request with a seed uses its own random stream, and the others share `random`.
        """
        streams = [self._own_streams.get(sample.request.id, random) for sample in self.running]
        runs = [(stream, len(list(samples))) for stream, samples in groupby(streams)]
        parts = logits.split([length for _, length in runs])
        draws = [
            self.requests[0].sampling.draw(part, stream)
            for part, (stream, _) in zip(parts, runs, strict=True)
        ]
        tokens, logprobs = zip(*draws, strict=True)
        return torch.cat(tokens), torch.cat(logprobs)

    def _pop_group(self, request_id: int) -> Group:
        return Group(request_id, [sample.response() for sample in self._groups.pop(request_id)])

    def _prefill_batch(self) -> tuple[PaddedBatch, Sequence[int]]:
        """Return a batch of all tokens so far, and each running sample's index in it.

        Samples of one request that have the same tokens so far are computed once.
        """
        keys = [(sample.request.id, *sample.tokens) for sample in self.running]
        distinct = dict(zip(keys, self.running, strict=True))
        sequences = [
            [*sample.request.prompt.tolist(), *sample.tokens] for sample in distinct.values()
        ]
        batch = self._model.pad(sequences, [sample.request.images for sample in distinct.values()])
        indices = {key: index for index, key in enumerate(distinct)}
        return batch, [indices[key] for key in keys]
