"""This module plugs our weight sync and its checks into vLLM's workers, as vLLM extensions."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from vllm.distributed.weight_transfer.base import (
    WeightTransferEngine,
    WeightTransferInitInfo,
    WeightTransferUpdateInfo,
)
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.model_executor.model_loader.reload import (
    finish_reload,
    record_metadata_for_reloading,
    start_reload,
)
from vllm.model_executor.model_loader.reload.direct import mark_loaded
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info

from nemo_rl.hf.disk_weights import DiskWeights
from nemo_rl.models.families import family_of
from nemo_rl.weight_sync.transports import BucketHandle, Receiver, ReceiverConfig
from nemo_rl.weight_sync.verify import checksums, poison, still_poisoned

TRANSFER_BACKEND = LOAD_FORMAT = "nemo_rl"


class WorkerExtension:
    """vLLM mixes this class into each worker, and the engine calls its methods by name.

    The engine passes this class's name to vLLM as `worker_extension_cls`. So each of vLLM's workers
    imports this module, which registers `_PlaceholderLoader` and `_BucketTransfer` there.
    """

    def still_poisoned(self: Any) -> list[str]:
        return still_poisoned(self.model_runner.get_model())

    def checksums(self: Any) -> dict[str, int]:
        return checksums(self.model_runner.get_model())


@register_model_loader(LOAD_FORMAT)
class _PlaceholderLoader(DummyModelLoader):
    """This loader fills the model with dummy weights, which the first sync replaces.

    It first widens the family's `float32_weights`, such as `dt_bias`, to float32. vLLM 0.36 holds
    them in the compute dtype, and would round the float32 values that a sync may send.
    """

    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        sensitive = family_of(model_config.hf_config.model_type).float32_weights
        for name, weight in model.named_parameters():
            if name.endswith(sensitive) and weight.dtype != torch.float32:
                weight.data = weight.data.float()
                # The new dtype is recorded, as a layerwise reload rebuilds layers from the record.
                with weight.device:
                    record_metadata_for_reloading(model.get_submodule(name.rpartition(".")[0]))
        super().load_weights(model, model_config)


@dataclass
class _Setup(WeightTransferInitInfo):
    receiver_config: ReceiverConfig
    dense: bool


@dataclass
class _Update(WeightTransferUpdateInfo):
    weights: BucketHandle | DiskWeights


class _BucketTransfer(WeightTransferEngine[_Setup, _Update]):
    """This transfer engine loads our buckets into vLLM's model.

    vLLM's own transfer engines need vLLM in the sender, and the trainer must not import it.
    """

    init_info_cls = _Setup
    update_info_cls = _Update

    def init_transfer_engine(self, init_info: _Setup) -> None:
        self._receiver = Receiver(init_info.receiver_config, self.parallel_config.rank, self.device)
        # Only a dense, unquantized model can be updated in place. In others, the kernels keep the
        # weights in a form of their own, so vLLM must rebuild each layer.
        self._in_place = init_info.dense and self.model_config.quantization is None

    def start_weight_update(self) -> None:
        poison(self.model)
        if not self._in_place:
            start_reload(self.model)
            # vLLM would raise an error for a missing weight. The NaN that is left reports it.
            for name, _ in self.model.named_parameters():
                mark_loaded(self.model, name)

    def receive_weights(self, update_info: _Update) -> None:
        model: Any = self.model
        weights = update_info.weights
        if isinstance(weights, DiskWeights):
            model.load_weights((name, tensor.to(self.device)) for name, tensor in weights.tensors())
            return
        with self._receiver.fetched(weights) as bucket:
            if self._in_place:
                model.load_weights(bucket.tensors())
            else:
                # The bucket is copied, since vLLM may hold its tensors until later ones arrive.
                copied = replace(bucket, data=bucket.data.clone())
                model.load_weights(copied.tensors())

    def finish_weight_update(self) -> None:
        if not self._in_place:
            incomplete = [*filter(_is_incomplete, self.model.modules())]
            finish_reload(self.model, self.model_config, self.device)
            for layer in incomplete:
                poison(layer)
            torch.cuda.empty_cache()

    def shutdown(self) -> None:
        """Do nothing, since the connection ends with the process."""


def _is_incomplete(layer: torch.nn.Module) -> bool:
    """Return whether vLLM is about to rebuild `layer` with only some of its weights loaded.

    vLLM fills the rest with zeros, so the caller fills such a layer with NaN afterward. A table of
    the vocabulary is loaded in one piece, and only its padding can be missing.
    """
    info = get_layerwise_info(layer)
    is_partial = 0 < info.load_numel < (info.load_numel_total or 0)
    return bool(is_partial and not isinstance(layer, VocabParallelEmbedding))


WeightTransferEngineFactory.register_engine(TRANSFER_BACKEND, _BucketTransfer)
