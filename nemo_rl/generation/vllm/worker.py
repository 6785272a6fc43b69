"""This module plugs our weight sync and its checks into vLLM's workers, as vLLM extensions."""

from collections.abc import Sequence
from dataclasses import dataclass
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
from vllm.model_executor.model_loader.reload import record_metadata_for_reloading
from vllm.model_executor.models.interfaces import supports_multimodal
from vllm.utils.nccl import unpinned_nccl_env

from nemo_rl.generation.vllm.all_reduce import turn_off_flashinfer, turn_off_minimax_fusion
from nemo_rl.generation.vllm.loader import VllmLoader
from nemo_rl.generation.vllm.mtp import DraftHead
from nemo_rl.hf.disk_weights import DiskWeights
from nemo_rl.hf.pretrained import HfCheckpoint
from nemo_rl.models.families import family_of
from nemo_rl.models.layer_inputs import LayerInputs, LayerRecorder
from nemo_rl.weight_sync.manifest import Needs
from nemo_rl.weight_sync.receiver import Connector, Receiver
from nemo_rl.weight_sync.verify import checksums

TRANSFER_BACKEND = LOAD_FORMAT = "nemo_rl"

# A worker imports this module before it sets up its collectives.
turn_off_flashinfer()
turn_off_minimax_fusion()


class WorkerExtension:
    """vLLM mixes this class into each worker, and the engine calls its methods by name.

    The engine passes this class's name to vLLM as `worker_extension_cls`. So each of vLLM's workers
    imports this module, which registers `_PlaceholderLoader` and `_BucketTransfer` there.
    """

    def prepare_for_syncs(self: Any, base_model: HfCheckpoint) -> Needs:
        """Return what this rank wants from a sync, and load any MTP head. It must be awake."""
        self._mtp_head = head = (
            None if self.get_draft_model() is None else DraftHead(self, base_model)
        )
        self._sync_model = base_model
        self._sync_loader = loader = VllmLoader(self, base_model, head.loading if head else None)
        return loader.needs

    def connect_for_syncs(self: Any, connectors: Sequence[Connector]) -> None:
        source = connectors[self.rank](self.device)
        receiver = Receiver(source, self._sync_loader, self._sync_model)
        self.init_weight_transfer_engine({"receiver": receiver})

    def unset_weights(self: Any) -> list[str]:
        """Return the names of the weights that the last sync left unset or NaN.

        They include any that an MTP head lacks, whether or not a sync sends those.
        """
        unset: list[str] = self.weight_transfer_engine.unset
        return unset + self._mtp_head.unset() if self._mtp_head else unset

    def checksums(self: Any) -> dict[str, int]:
        return checksums(self.model_runner.get_model())

    def record_layers(self: Any, tokens: int) -> None:
        model = self.model_runner.get_model()
        text = model.get_language_model() if supports_multimodal(model) else model
        body = next(module for module in text.modules() if hasattr(module, "layers"))
        self._recorder = LayerRecorder(body, self._sync_model.config.costs.width, tokens)

    def recorded_layers(self: Any) -> LayerInputs:
        recorded: LayerInputs = self._recorder.finish()
        return {} if self.rank else recorded  # Every TP rank has the same.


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
    receiver: Receiver


@dataclass
class _Update(WeightTransferUpdateInfo):
    with_frozen: bool = True
    from_disk: DiskWeights | None = None


class _BucketTransfer(WeightTransferEngine[_Setup, _Update]):
    """This transfer engine runs a whole sync as one update, through our `Receiver`.

    vLLM's own transfer engines need vLLM in the sender, and the trainer must not import it.
    """

    init_info_cls = _Setup
    update_info_cls = _Update

    def init_transfer_engine(self, init_info: _Setup) -> None:
        self._receiver = init_info.receiver

    def start_weight_update(self) -> None:
        """Do nothing, since the receiver starts a reload for each section that needs one."""

    def receive_weights(self, update_info: _Update) -> None:
        if update_info.from_disk:
            self.unset = self._receiver.load_from_disk(update_info.from_disk, self.device)
        else:
            # `VLLM_BATCH_INVARIANT=1` changes NCCL's settings in this process. A group hangs unless
            # all its ranks agree on them, and NCCL reads them in the first sync.
            with unpinned_nccl_env():
                self.unset = self._receiver.receive(update_info.with_frozen)

    def finish_weight_update(self) -> None:
        """Do nothing, since the receiver has finished each reload."""

    def shutdown(self) -> None:
        """Do nothing, since the connection ends with the process."""


WeightTransferEngineFactory.register_engine(TRANSFER_BACKEND, _BucketTransfer)
