"""What runs inside vLLM's workers, through its extension points."""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from vllm.distributed.weight_transfer.base import (
    WeightTransferEngine,
    WeightTransferInitInfo,
    WeightTransferUpdateInfo,
)
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.model_executor.model_loader.reload import (
    finalize_layerwise_reload,
    initialize_layerwise_reload,
    record_metadata_for_reloading,
)
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.executor.uniproc_executor import UniProcExecutor

from nemo_rl.hf.disk_weights import DiskWeights
from nemo_rl.models.families import family_of
from nemo_rl.weight_sync.transports import BucketHandle, Receiver, ReceiverConfig
from nemo_rl.weight_sync.verify import checksums, poison, poisoned_allocations, still_poisoned

TRANSFER_BACKEND = LOAD_FORMAT = "nemo_rl"


class WorkerExtension:
    """Mixed into each worker. Naming it also makes every worker import this module."""

    def reseed(self, seed: int) -> None:
        set_random_seed(seed)

    def still_poisoned(self: Any) -> list[str]:
        return still_poisoned(self.model_runner.get_model())

    def checksums(self: Any) -> dict[str, int]:
        return checksums(self.model_runner.get_model())


class SingleProcessExecutor(UniProcExecutor):
    """Meets itself through a file. vLLM 0.26 would open a port, which replicas can race for."""

    def _distributed_args(self) -> tuple[str, int, int]:
        self._scratch = tempfile.TemporaryDirectory(prefix="nemo_rl_vllm_")
        return Path(self._scratch.name, "store").as_uri(), 0, 0


@register_model_loader(LOAD_FORMAT)
class _PlaceholderLoader(DummyModelLoader):
    """Starts on dummy weights, with room for those that a sync may send in float32.

    vLLM 0.26 holds `dt_bias`, among others, in the compute dtype and would round it on arrival.
    """

    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        sensitive = family_of(model_config.hf_config.model_type).float32_weights
        for name, weight in model.named_parameters():
            if name.endswith(sensitive) and weight.dtype != torch.float32:
                weight.data = weight.data.float()
                # A layerwise reload builds the layer anew, with the dtypes that are on record.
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
    """vLLM's own transfer engines need vLLM in the sender, and the trainer must not import it."""

    init_info_cls = _Setup
    update_info_cls = _Update

    def init_transfer_engine(self, init_info: _Setup) -> None:
        self._receiver = Receiver(init_info.receiver_config, self.parallel_config.rank, self.device)
        # Otherwise kernels keep weights in a form of their own, and vLLM must rebuild each layer.
        self._in_place = init_info.dense and self.model_config.quantization is None

    def start_weight_update(self) -> None:
        poison(self.model)
        if not self._in_place:
            initialize_layerwise_reload(self.model)

    def receive_weights(self, update_info: _Update) -> None:
        model: Any = self.model
        if isinstance(weights := update_info.weights, DiskWeights):
            model.load_weights((name, it.to(self.device)) for name, it in weights.tensors())
            return
        with self._receiver.fetched(weights) as bucket:
            if self._in_place:
                model.load_weights(bucket.tensors())
            else:
                # vLLM may hold these tensors until later ones arrive.
                own = replace(bucket, data=bucket.data.clone())
                with poisoned_allocations():
                    model.load_weights(own.tensors())

    def finish_weight_update(self) -> None:
        if not self._in_place:
            partial = [*filter(_is_quantized_from_a_part, self.model.modules())]
            with poisoned_allocations():
                finalize_layerwise_reload(self.model, self.model_config)
            for layer in partial:
                poison(layer)
            torch.cuda.empty_cache()

    def shutdown(self) -> None:
        """The link ends with the process."""

    @staticmethod
    def trainer_send_weights(iterator: Any, trainer_args: Any) -> None:
        raise TypeError("weights are sent by nemo_rl.weight_sync.transports.Sender")


def _is_quantized_from_a_part(layer: torch.nn.Module) -> bool:
    """Quantising may lose the NaN that marks what a sync left out."""
    info, method = get_layerwise_info(layer), getattr(layer, "quant_method", None)
    is_quantized = getattr(method, "uses_meta_device", False)
    return bool(is_quantized and 0 < info.load_numel < (info.load_numel_total or 0))


WeightTransferEngineFactory.register_engine(TRANSFER_BACKEND, _BucketTransfer)
