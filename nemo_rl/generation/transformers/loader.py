"""This module writes the tensors of a weight sync into the transformers engine's model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NoReturn

import torch.nn.functional as F
from torch import Tensor, nn

from nemo_rl.generation.transformers.model import HfModel
from nemo_rl.hf.pretrained import HfCheckpoint
from nemo_rl.weight_sync.buckets import NamedTensors
from nemo_rl.weight_sync.manifest import Needs, lora_weights
from nemo_rl.weight_sync.receiver import Adapters


class HfLoader:
    """This `Loader` copies each tensor straight into its place in a weight.

    It applies LoRA's adapters through hooks, except on the layers that the family lists as
    `not_in_peft`, whose weights the model may use without calling the layer.
    """

    keeps_tensors = False

    def __init__(self, hf_model: HfModel, base_model: HfCheckpoint) -> None:
        self.model = hf_model.module
        self._name_of = hf_model.name_of
        self._sources = base_model.engine_names
        not_called = tuple(f".{layer}.weight" for layer in base_model.config.family.not_in_peft)
        weights = lora_weights(base_model)
        adapted = frozenset(name for name in weights if not name.endswith(not_called))
        self.needs = Needs(adapted=adapted)
        self._adapters: Adapters = {}
        for name in adapted:
            layer = self._name_of(self._sources[name].weight).removesuffix(".weight")
            self.model.get_submodule(layer).register_forward_hook(partial(self._adapt, name))

    @contextmanager
    def loading(self) -> Iterator[Callable[[NamedTensors], None]]:
        weights = self.model.state_dict()

        def load(tensors: NamedTensors) -> None:
            for name, tensor in tensors:
                source = self._sources[name]
                source.of(weights[self._name_of(source.weight)]).copy_(tensor)

        yield load

    def loading_mtp(self) -> NoReturn:
        raise RuntimeError("the transformers engine has no MTP head")

    def set_adapters(self, adapters: Adapters) -> None:
        like = self.model.get_input_embeddings().weight
        self._adapters = {
            name: (down.to(like), up.to(like)) for name, (down, up) in adapters.items()
        }

    def _adapt(self, name: str, layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        down, up = self._adapters[name]
        return output + F.linear(F.linear(inputs[0], down), up)
