"""This module writes the tensors of a weight sync into the model of one of vLLM's workers."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader.reload import finish_reload, start_reload
from vllm.model_executor.model_loader.reload.direct import mark_loaded, reloads_directly
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.model_executor.model_loader.reload.meta import SKIP_LOAD_TENSORS

from nemo_rl.generation.vllm import lora
from nemo_rl.hf.pretrained import HfCheckpoint
from nemo_rl.weight_sync.buckets import NamedTensors
from nemo_rl.weight_sync.manifest import Needs
from nemo_rl.weight_sync.receiver import Adapters
from nemo_rl.weight_sync.verify import poison

_Loading = Callable[[], AbstractContextManager[Callable[[NamedTensors], object]]]


class VllmLoader:
    """This `Loader` goes through vLLM's own weight loaders, which keep each rank's slice."""

    def __init__(self, worker: Any, base_model: HfCheckpoint, loading_mtp: _Loading | None) -> None:
        """`loading_mtp` is that of the engine's MTP head, if it has one."""
        self._loading_mtp = loading_mtp
        self._worker = worker
        self.model = worker.model_runner.get_model()
        # Only a dense, unquantized model can be updated in place. In others, the kernels keep the
        # weights in a form of their own, so vLLM must reload each layer.
        is_quantized = worker.model_config.quantization is not None
        self._reloads = is_quantized or not base_model.config.family.is_dense
        self.keeps_tensors = self._reloads
        self.needs = Needs(
            _local_experts(self.model),
            lora.adapted_weights(self.model, base_model),
            # A direct reload converts every weight for its kernel, even one that already was.
            keeps_frozen=not (self._reloads and reloads_directly(self.model)),
            drafts=loading_mtp is not None,
        )

    def loading(self) -> AbstractContextManager[Callable[[NamedTensors], object]]:
        if not self._reloads:
            return nullcontext(self.model.load_weights)
        return reloading(self.model, self._worker.model_config, self._worker.device)

    def loading_mtp(self) -> AbstractContextManager[Callable[[NamedTensors], object]]:
        assert self._loading_mtp
        return self._loading_mtp()

    def set_adapters(self, adapters: Adapters) -> None:
        self._worker.add_lora(lora.request_to_replace(adapters))


@contextmanager
def reloading(
    model: Any, model_config: Any, device: torch.device
) -> Iterator[Callable[[NamedTensors], object]]:
    """Give a function that loads tensors, and then put them in the form that the kernels need."""
    start_reload(model)
    # vLLM would raise an error for a missing weight. The NaN that is left reports it.
    for name, _ in model.named_parameters():
        mark_loaded(model, name)
    yield model.load_weights
    incomplete = [*filter(_is_incomplete, model.modules())]
    finish_reload(model, model_config, device)
    for layer in incomplete:
        poison(layer)
    torch.cuda.empty_cache()


def _local_experts(model: torch.nn.Module) -> frozenset[int] | None:
    """Return the experts that this rank holds in any layer, or None without expert parallelism."""
    layers = [layer for layer in model.modules() if isinstance(layer, RoutedExperts)]
    slots: list[Any] = [layer.expert_map for layer in layers]
    if not slots or any(by_expert is None for by_expert in slots):
        return None
    is_local = torch.stack(slots).ge(0).any(dim=0)  # Another rank's expert has the slot -1.
    return frozenset(is_local.nonzero()[:, 0].tolist())


def _is_incomplete(layer: torch.nn.Module) -> bool:
    """Return whether vLLM is about to rebuild `layer` with only some of its weights loaded.

    vLLM fills the rest with zeros, so the caller fills such a layer with NaN afterward. A table of
    the vocabulary is loaded in one piece, and only its padding can be missing.
    """
    info = get_layerwise_info(layer)
    # vLLM 0.36 also counts constants that no checkpoint has, such as one in Gemma 4's router.
    constants = sum(
        buffer.numel()
        for name, buffer in layer.named_buffers(recurse=False)
        if name in layer._non_persistent_buffers_set - SKIP_LOAD_TENSORS
    )
    is_partial = 0 < info.load_numel < (info.load_numel_total or 0) - constants
    return bool(is_partial and not isinstance(layer, VocabParallelEmbedding))
