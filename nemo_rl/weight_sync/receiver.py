"""This is an engine's side of a sync: it loads the buckets, and checks that none was missing."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import chain, groupby
from typing import Protocol

import torch
from torch import Tensor, nn

from nemo_rl.hf.adapter_slices import merged
from nemo_rl.hf.disk_weights import DiskWeights
from nemo_rl.hf.pretrained import HfCheckpoint
from nemo_rl.weight_sync.buckets import Bucket, NamedTensors
from nemo_rl.weight_sync.manifest import Needs, factor_names, sent_factors, sent_names
from nemo_rl.weight_sync.verify import poison, still_poisoned


class BucketSource(Protocol):
    """An engine's rank gets its buckets from an `Exchange`, or from a `Handoff` if colocated."""

    def buckets(self, with_frozen: bool) -> Iterator[Bucket]:
        """Run one sync, and yield its buckets. Each is valid until the next is asked for."""


Connector = Callable[[torch.device], BucketSource]
"""An engine's rank calls this once, with its device, to connect to the workers."""


class NoTrainer:
    """This is the `Connector` and the source of an engine that only loads weights from disk."""

    def __init__(self, device: torch.device) -> None:
        """Connect to nothing."""

    def buckets(self, with_frozen: bool) -> Iterator[Bucket]:
        raise RuntimeError("an engine with no trainer cannot run a weight sync")


Adapters = Mapping[str, tuple[Tensor, Tensor]]
"""This maps the engine's name of a weight to `down` and `up`, in float32 on the host.

`up` includes LoRA's scale, so the layer must compute as if `up @ down` were added to its weight.
"""


class Loader(Protocol):
    """A loader writes tensors into the model of one kind of engine."""

    model: nn.Module
    keeps_tensors: bool
    """It is true if the loader may hold on to a tensor until later ones have arrived."""
    needs: Needs

    def loading(self) -> AbstractContextManager[Callable[[NamedTensors], object]]:
        """Give a function that loads tensors. They are all in the model when the `with` ends.

        Layers for which no tensor comes keep their weights, if `needs.keeps_frozen` is true.
        """

    def loading_mtp(self) -> AbstractContextManager[Callable[[NamedTensors], object]]:
        """Do as `loading` does for all of the engine's MTP head. It has one if `needs.drafts`."""

    def set_adapters(self, adapters: Adapters) -> None:
        """Replace the adapters of all the weights in `needs.adapted`."""


class Receiver:
    """A receiver replaces the weights of one rank of an engine, through `loader`."""

    def __init__(self, source: BucketSource, loader: Loader, base_model: HfCheckpoint) -> None:
        self._source = source
        self._loader = loader
        self._lora = base_model.config.lora
        # Experts may come one by one in a sync, and stacked from disk.
        self._sources = base_model.engine_names | sent_names(base_model, [loader.needs])
        self._merged = sent_factors(self._lora, self._sources).keys() - loader.needs.adapted
        self._merged_factors = {name for weight in self._merged for name in factor_names(weight)}
        self._expects_mtp = base_model.config.trains_mtp and loader.needs.drafts
        self._awaiting_weight: dict[str, Tensor] = {}
        self._replaced: list[str] | None = None
        """Every sync must replace these parameters of the engine. None stands for all of them."""

    def receive(self, with_frozen: bool) -> list[str]:
        """Run one sync, and return the names of the weights that it left unset or NaN."""
        buckets = self._source.buckets(with_frozen)
        try:
            return self._load_sections(buckets, with_frozen)
        except Exception:
            # vLLM reports one rank's error only after the ranks before it have returned, and they
            # would wait for this one in their next collective.
            for _ in buckets:
                pass
            raise

    def load_from_disk(self, weights: DiskWeights, device: torch.device) -> list[str]:
        """Replace all weights, frozen or not, and return the names of those left unset or NaN.

        If the files hold adapters, they are applied as after a sync. Otherwise the engine keeps any
        adapters that it has.
        """
        poison(self._loader.model)
        factors = _saved_factors(weights.base_model)
        to_merge = [(name, factors[name]) for name in factors.keys() & self._merged_factors]
        tensors = ((name, tensor.to(device)) for name, tensor in chain(to_merge, weights.tensors()))
        with self._loader.loading() as load:
            load(self._with_adapters_merged(tensors) if factors else tensors)
        unset = still_poisoned(self._loader.model)
        return unset + self._set_adapters(factors) if factors else unset

    def _load_sections(self, buckets: Iterator[Bucket], with_frozen: bool) -> list[str]:
        model = self._loader.model
        if with_frozen:
            self._replaced = None
        poison(model, self._replaced)
        factors: dict[str, Tensor] = {}
        missing_head = ["the MTP head"] if self._expects_mtp else []
        for section, section_buckets in groupby(buckets, lambda bucket: bucket.section):
            if section == "mtp":
                self._load_mtp(section_buckets)
                missing_head = []
                continue
            if section == "adapters":
                for bucket in section_buckets:
                    factors.update(replace(bucket, data=bucket.data.to("cpu", copy=True)).tensors())
                continue
            self._load(section_buckets)
            if section == "frozen":
                # The engine has its own names for its parameters, so this is how we learn which
                # are not frozen. One that was filled only in part is emptied again, and reported.
                self._replaced = still_poisoned(model)
                poison(model, self._replaced)
        return still_poisoned(model) + self._set_adapters(factors) + missing_head

    def _set_adapters(self, factors: dict[str, Tensor]) -> list[str]:
        """Give the engine its adapters, or return the names of factors that are missing or NaN."""
        names = {weight: factor_names(weight) for weight in sorted(self._loader.needs.adapted)}
        unset = [
            name
            for name in chain.from_iterable(names.values())
            if name not in factors or factors[name].isnan().any()
        ]
        if self._lora and names and not unset:
            scale = self._lora.scale
            adapters = {
                weight: (factors[down], scale * factors[up]) for weight, (down, up) in names.items()
            }
            self._loader.set_adapters(adapters)
        return unset

    def _load(self, buckets: Iterable[Bucket]) -> None:
        with self._loader.loading() as load:
            for bucket in buckets:
                if self._loader.keeps_tensors:
                    bucket = replace(bucket, data=bucket.data.clone())
                load(self._with_adapters_merged(bucket.tensors()))

    def _load_mtp(self, buckets: Iterable[Bucket]) -> None:
        with self._loader.loading_mtp() as load:
            for bucket in buckets:
                load(replace(bucket, data=bucket.data.clone()).tensors())

    def _with_adapters_merged(self, tensors: NamedTensors) -> NamedTensors:
        """Pass on `tensors`, but hold back LoRA's factors and merge them into their weights."""
        for name, tensor in tensors:
            if name in self._merged_factors:
                self._awaiting_weight[name] = tensor.clone()  # The weight may be a bucket later.
            elif self._lora and name in self._merged:
                down, up = (self._awaiting_weight.pop(factor) for factor in factor_names(name))
                yield name, merged(self._lora, self._sources[name], tensor, down, up)
            else:
                yield name, tensor


def _saved_factors(base_model: HfCheckpoint) -> dict[str, Tensor]:
    """Read the factors of any adapters in the model's files, under the names that a sync uses."""
    lora, saved = base_model.config.lora, base_model.read_adapters()
    if not (lora and saved):
        return {}
    return {
        factor.name: factor.source.of(saved[factor.source.weight])
        for factors in sent_factors(lora, base_model.engine_names).values()
        for factor in factors
    }
