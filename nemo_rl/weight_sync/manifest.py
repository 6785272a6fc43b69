"""The manifest lists the tensors of a sync, from what the workers hold and the engines need."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from nemo_rl.hf.adapter_slices import factor_slices
from nemo_rl.hf.name_mapping import WeightSlice, engine_tower_name_map, mtp_name_map, text_name_map
from nemo_rl.hf.pretrained import HfCheckpoint
from nemo_rl.models.lora import LoraSpec
from nemo_rl.weight_sync.buckets import Section


class HeldShard(NamedTuple):
    """This is the rectangular part of a weight that one worker holds. It may be empty."""

    offset: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype
    """The weight is sent in this dtype, which may be narrower than the one it is held in."""
    is_trained: bool


Holdings = Mapping[str, HeldShard]
"""These are one worker's shards, under the trainer's names. It need not hold every weight."""


@dataclass(frozen=True)
class Needs:
    """This says what one rank of an engine wants from a sync."""

    experts: frozenset[int] | None = None
    """The rank holds only these of each layer's routed experts. With None, it needs them all."""
    adapted: frozenset[str] = frozenset()
    """The engine applies the LoRA adapters of these weights itself. It merges any others."""
    keeps_frozen: bool = True
    """If this is false, the engine can only replace all of its weights at once."""
    drafts: bool = False
    """It is true if the engine has an MTP head. It is sent one only if that head is trained."""


class SentTensor(NamedTuple):
    """An engine gets this slice of a weight as one tensor, under `name`."""

    name: str
    source: WeightSlice
    dtype: torch.dtype


Manifest = dict[Section, list[SentTensor]]


def factor_names(weight: str) -> tuple[str, str]:
    """Return the names under which a sync sends `down` and `up` of the adapter of `weight`.

    `weight` is an engine's name. The results follow peft's convention.
    """
    layer = weight.removesuffix(".weight")
    return f"{layer}.lora_A.weight", f"{layer}.lora_B.weight"


def lora_weights(base_model: HfCheckpoint) -> list[str]:
    """Return the engine's names of the linear layers' weights that have a LoRA adapter.

    An engine may apply these itself. Those of routed experts are always merged.
    """
    lora = base_model.config.lora
    if lora is None:
        return []
    weights = {f"{layer}.weight" for layer in lora.layers}
    return [name for name, source in base_model.engine_names.items() if source.weight in weights]


def build_manifest(
    base_model: HfCheckpoint, holdings: Sequence[Holdings], needs: Sequence[Needs]
) -> Manifest:
    """List the tensors of each section, in the order in which an engine will load them.

    The factors of a LoRA adapter are in the section "adapters" if the engines apply it themselves.
    Otherwise they come just before its weight, into which the engines merge them.
    """
    shards = {weight: shard for held in holdings for weight, shard in held.items()}
    names = sent_names(base_model, needs)
    (adapted,) = {need.adapted for need in needs}
    factors = sent_factors(base_model.config.lora, names)
    merged = factors.keys() - adapted
    # vLLM fuses layers that have one parent, such as q_proj and k_proj, and may rebuild the result
    # from nothing when a part arrives. So a change to one layer resends all of its parent module.
    changing = {
        source.weight.rsplit(".", 2)[0]
        for name, source in names.items()
        if name in merged or shards[source.weight].is_trained
    }
    keeps_frozen = all(need.keeps_frozen for need in needs)
    manifest: Manifest = {"mtp": [], "frozen": [], "trained": [], "adapters": []}
    for name, source in names.items():
        is_frozen = keeps_frozen and not _lies_in(source.weight, changing)
        section = manifest["frozen" if is_frozen else "trained"]
        if name in merged:
            section += factors[name]
        elif name in adapted:
            manifest["adapters"] += factors[name]
        section.append(SentTensor(name, source, shards[source.weight].dtype))
    if base_model.config.trains_mtp and all(need.drafts for need in needs):
        of_mtp = mtp_name_map(base_model.config.build(), _sends_fused(base_model, needs))
        manifest["mtp"] = [
            SentTensor(name, it, shards[it.weight].dtype) for name, it in of_mtp.items()
        ]
    return manifest


def sent_names(base_model: HfCheckpoint, needs: Sequence[Needs]) -> dict[str, WeightSlice]:
    """Return the usual names, or one for each expert if some rank needs only some experts."""
    config = base_model.config
    if _sends_fused(base_model, needs) == config.family.sends_fused_experts:
        return base_model.engine_names
    model = config.build()
    return text_name_map(model, model.family.prefixes[0], fused=False) | engine_tower_name_map(
        model
    )


def _sends_fused(base_model: HfCheckpoint, needs: Sequence[Needs]) -> bool:
    wants_all = all(need.experts is None for need in needs)
    return base_model.config.family.sends_fused_experts and wants_all


def _lies_in(weight: str, modules: set[str]) -> bool:
    parts = weight.split(".")
    return any(".".join(parts[:length]) in modules for length in range(1, len(parts)))


def sent_factors(
    lora: LoraSpec | None, names: Mapping[str, WeightSlice]
) -> dict[str, list[SentTensor]]:
    """Map each of `names` that has an adapter to its `down` and `up`, as a sync sends them."""
    return {
        name: [
            SentTensor(sent_name, factor, torch.float32)
            for sent_name, factor in zip(factor_names(name), factors, strict=True)
        ]
        for name, source in names.items()
        if lora and (factors := factor_slices(lora, source))
    }
