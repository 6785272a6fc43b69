"""A batch of requests that a stock transformers model continues, one token at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from nemo_rl.generation.engine import Group, Request, Response
from nemo_rl.generation.transformers.model import HfModel, Rows


def cached_tokens(requests: Sequence[Request]) -> int:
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
    def __init__(self, requests: Sequence[Request], model: HfModel) -> None:
        """They all have one `sampling`."""
        self.requests, self._model = requests, model
        self._groups = {it.id: [_Sample(it) for _ in range(it.samples)] for it in requests}
        self.running = [sample for group in self._groups.values() for sample in group]
        self._rows: Rows | None = None

    def drop_cache(self) -> None:
        self._rows = None

    @torch.no_grad()
    def step(
        self, random: torch.Generator, has_stopped: Callable[[list[int]], bool]
    ) -> list[Group]:
        """Returns the groups that this token ends."""
        rows, places = (self._rows, range(len(self.running))) if self._rows else self._lay_out()
        logits, experts = self._model.run(rows)
        drawn, logprobs = self.requests[0].sampling.draw(logits[[*places]], random)
        outcomes = self.running, places, drawn.tolist(), logprobs.tolist()
        for sample, place, token, logprob in zip(*outcomes, strict=True):
            if experts is not None:
                new_inputs = 1 if sample.tokens else len(sample.request.prompt)
                sample.experts.append(experts[place, -new_inputs:])
            sample.tokens.append(token)
            sample.logprobs.append(logprob)
            sample.has_stopped = has_stopped(sample.tokens)

        going = [i for i, sample in enumerate(self.running) if sample.is_running]
        self._rows = rows.continued([places[i] for i in going], drawn[going])
        self.running = [self.running[i] for i in going]
        ended = sorted(self._groups.keys() - {it.request.id for it in self.running})
        return [Group(it, [sample.response() for sample in self._groups.pop(it)]) for it in ended]

    def _lay_out(self) -> tuple[Rows, Sequence[int]]:
        """With each running sample's place. Samples that are equal so far are computed once."""
        keys = [(it.request.id, *it.tokens) for it in self.running]
        distinct = dict(zip(keys, self.running, strict=True))
        texts = [[*it.request.prompt.tolist(), *it.tokens] for it in distinct.values()]
        rows = self._model.begin(texts, [it.request.images for it in distinct.values()])
        places = {key: place for place, key in enumerate(distinct)}
        return rows, [places[key] for key in keys]
