"""This module generates with a Hugging Face model. That is slow, but runs anywhere."""

import time
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch

from nemo_rl.generation.engine import Collected, EngineSpec, Group, Request
from nemo_rl.generation.transformers.decoding import Decoding, cached_tokens
from nemo_rl.generation.transformers.loader import HfLoader
from nemo_rl.generation.transformers.model import HfModel
from nemo_rl.hf.disk_weights import DiskWeights
from nemo_rl.models.layer_inputs import LayerInputs, LayerRecorder
from nemo_rl.tokenizer import load_tokenizer
from nemo_rl.weight_sync.manifest import Needs
from nemo_rl.weight_sync.receiver import Connector, Receiver
from nemo_rl.weight_sync.verify import checksums

_MAX_CACHED_TOKENS = 32_768
# Up to this many batches take turns, because a batch cannot take in requests once it has begun.
_MAX_BATCHES = 4


class TransformersEngine:
    """This `Engine` decodes padded batches with transformers' own model code."""

    def __init__(self, spec: EngineSpec) -> None:
        self._spec = spec
        self._device = torch.device(spec.device_type)
        self._hf_model = HfModel(spec)
        self._model = self._hf_model.module
        self._loader = HfLoader(self._hf_model, spec.base_model)
        self.wake_weights()
        self._queue: list[Request] = []
        self._batches: list[Decoding] = []
        self._random = torch.Generator(self._device)

    def submit(self, requests: list[Request], seed: int | None) -> None:
        if seed is not None:
            self._random.manual_seed(seed)
        self._queue = sorted(self._queue + requests, key=lambda request: request.priority)

    def collect(self, seconds: float) -> Collected:
        finished: list[Group] = []
        steps = 0
        deadline = time.monotonic() + seconds
        while (self._queue or self._batches) and not finished:
            self._admit()
            batch = min(self._batches, key=lambda batch: batch.requests[0].priority)
            finished = batch.step(self._random, self._has_stopped)
            steps += 1
            self._batches.remove(batch)
            if batch.running:
                self._batches.append(batch)
            if time.monotonic() >= deadline:
                break
        waiting = sum(request.samples for request in self._queue)
        running = sum(len(batch.running) for batch in self._batches)
        return Collected(finished, steps, waiting + running)

    def needs(self) -> list[Needs]:
        return [self._loader.needs]

    def connect(self, connectors: Sequence[Connector]) -> None:
        (connect,) = connectors
        self._receiver = Receiver(connect(self._device), self._loader, self._spec.base_model)

    def receive_weights(self, with_frozen: bool) -> list[str]:
        self._drop_caches()
        return self._receiver.receive(with_frozen)

    def load_from_disk(self, weights: DiskWeights) -> list[str]:
        self._drop_caches()
        return self._receiver.load_from_disk(weights, self._device)

    def checksums(self) -> dict[str, int]:
        return checksums(self._model)

    def record_layers(self, tokens: int) -> None:
        width = self._spec.base_model.config.costs.width
        self._recorder = LayerRecorder(self._model.get_decoder(), width, tokens)

    def recorded_layers(self) -> LayerInputs:
        return self._recorder.finish()

    def sleep(self) -> None:
        self._replace_weights(torch.device("meta"))
        torch.cuda.empty_cache()

    def wake_weights(self) -> None:
        self._replace_weights(self._device)
        self._model.to(self._device)

    def wake_cache(self) -> None:
        """Do nothing, since a cache lives only as long as its batch."""

    def _drop_caches(self) -> None:
        for batch in self._batches:
            batch.drop_cache()

    def _replace_weights(self, device: torch.device) -> None:
        weights = {
            name: torch.zeros_like(weight, device=device)
            for name, weight in self._model.named_parameters()
        }
        self._model.load_state_dict(weights, strict=False, assign=True)
        self._model.tie_weights()

    def _admit(self) -> None:
        """Start at most one batch, from the requests at the head of the queue that fit together.

        The new batch and the running ones must together stay within `_MAX_CACHED_TOKENS` and
        `_MAX_BATCHES`. But the new batch starts regardless if no batch is running, or if it is more
        urgent (has a lower `priority`) than every running batch.
        """
        queue = self._queue
        running = [batch.requests for batch in self._batches]
        if not queue:
            return
        size = 1
        while size < len(queue) and _fit_together(queue[: size + 1]):
            size += 1
        needed = sum(map(cached_tokens, [queue[:size], *running]))
        is_urgent = all(queue[0].priority < requests[0].priority for requests in running)
        if is_urgent or (needed <= _MAX_CACHED_TOKENS and len(running) < _MAX_BATCHES):
            self._batches.append(Decoding(queue[:size], self._hf_model))
            del queue[:size]

    @cached_property
    def _tokenizer(self) -> Any:
        """The tokenizer is loaded at the first stop string, since nothing else needs it."""
        return load_tokenizer(self._spec.tokenizer_folder)

    def _has_stopped(self, request: Request, tokens: list[int]) -> bool:
        if tokens[-1] in self._spec.stop_token_ids:
            return True
        stop_strings = self._spec.stop_strings(request)
        text = self._tokenizer.decode(tokens) if stop_strings else ""
        return any(stop in text for stop in stop_strings)


def _fit_together(requests: list[Request]) -> bool:
    """Return whether the last of `requests` may join the batch that the others form.

    It must have their sampling and priority, and keep the batch within `_MAX_CACHED_TOKENS`.
    """
    first, last = requests[0], requests[-1]
    alike = (first.sampling, first.priority) == (last.sampling, last.priority)
    return alike and cached_tokens(requests) <= _MAX_CACHED_TOKENS


ENGINE = TransformersEngine
