"""This module gives one of vLLM's workers the model's multi-token prediction (MTP) head.

The head's own weights are first read from the base model's files, and vLLM keeps them in host
memory while it sleeps. If the head is trained, each sync replaces them. Its embedding and its
output layer are the very modules of the policy's model, so each sync updates those in any case.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from vllm.config import set_current_vllm_config

from nemo_rl.generation.vllm.loader import reloading
from nemo_rl.hf.pretrained import HfCheckpoint
from nemo_rl.weight_sync.buckets import NamedTensors
from nemo_rl.weight_sync.verify import norms, poison

KEPT_IN_SLEEP = "draft.*"
"""vLLM matches this against the names of the head's own weights, which it prefixes so."""


class DraftHead:
    """This loads the head when it is built, and can say whether the head still has its weights."""

    def __init__(self, worker: Any, base_model: HfCheckpoint) -> None:
        self._model = model = worker.get_draft_model()
        shared = {id(weight) for weight in worker.model_runner.get_model().parameters()}
        weights = dict(model.named_parameters())
        self._own = [name for name in norms(model) if id(weights[name]) not in shared]
        self._worker = worker
        self._loaded: dict[str, float] = {}
        with self.loading() as load:
            load((name, tensor.to(worker.device)) for name, tensor in base_model.read_mtp())

    @contextmanager
    def loading(self) -> Iterator[Callable[[NamedTensors], object]]:
        """Give a function that loads tensors, which must replace all the head's own weights."""
        worker = self._worker
        poison(self._model, self._own)
        speculation = worker.vllm_config.speculative_config
        with (
            set_current_vllm_config(speculation.apply_draft_overrides(worker.vllm_config)),
            reloading(self._model, speculation.draft_model_config, worker.device) as load,
        ):
            yield load
        self._loaded = norms(self._model, self._own)

    def unset(self) -> list[str]:
        """Return the names of the head's own weights that never arrived, or have changed since.

        A weight that did not arrive in full has a norm of NaN, which equals nothing.
        """
        present = norms(self._model, self._own)
        return [f"draft.{name}" for name in self._own if present[name] != self._loaded[name]]
