"""This module maps the tensor names of files and of engines to slices of the model's weights.

Each map goes from such a name to a `WeightSlice`. The model keeps a layer's experts fused in one
tensor, which a file or an engine may hold as one tensor for each expert and projection.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from nemo_rl.models.causal_lm import CausalLM
from nemo_rl.models.family import Prefixes
from nemo_rl.models.layers.experts import Experts
from nemo_rl.models.mtp import MTP_PREFIX


@dataclass(frozen=True)
class WeightSlice:
    """This says where a stored tensor of `shape` lies in the model's weight named `weight`.

    If `expert` is None, the tensor is the whole weight. Otherwise it is `shape[0]` rows of that
    expert's matrix or bias, starting at `first_row`. For example, an expert's `up_proj` is the
    second half of its rows in the fused `gate_up_proj`.
    """

    weight: str
    shape: tuple[int, ...]
    expert: int | None = None
    first_row: int = 0
    is_transposed: bool = False
    """It is true if the tensor is a layer's fused experts, with each one's matrix transposed."""

    def transposed(self) -> "WeightSlice":
        """Return the same fused experts, as a file holds them that transposes each matrix."""
        return replace(self, shape=_swapped(self.shape), is_transposed=not self.is_transposed)

    @property
    def box(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """These are the slice's offset and shape, in the dimensions of the full weight."""
        if self.expert is None:
            shape = _swapped(self.shape) if self.is_transposed else self.shape
            return (0,) * len(shape), shape
        return (self.expert, self.first_row, 0)[: 1 + len(self.shape)], (1, *self.shape)

    def of(self, full_tensor: Tensor) -> Tensor:
        """Return this slice of the full weight, as a view."""
        if self.expert is None:
            return full_tensor.mT if self.is_transposed else full_tensor
        return full_tensor[self.expert, self.first_row : self.first_row + self.shape[0]]

    def read(self, stored: Any, index: tuple[slice, ...]) -> Tensor:
        """Read from the `stored` tensor the part that `index` picks of this slice's `box`."""
        index = index[-len(self.shape) :]
        part: Tensor = stored[_swapped(index)].mT if self.is_transposed else stored[index]
        return part


def _swapped(by_dimension: tuple[Any, ...]) -> tuple[Any, ...]:
    return *by_dimension[:-2], by_dimension[-1], by_dimension[-2]


def text_name_map(model: CausalLM, prefixes: Prefixes, fused: bool) -> dict[str, WeightSlice]:
    """Map the text model's weights under one naming scheme. `model` must not be sharded yet.

    `prefixes` gives the start of the names, for the body and for the head. With `fused`, each
    weight of a layer's experts has one name. Without it, each expert's projection has its own, and
    the family's `renames` apply.
    """
    renames = {} if fused else model.family.renames
    return {
        ".".join(renames.get(word, word) for word in name.split(".")): weight_slice
        for name, weight_slice in _text_slices(model, prefixes, fused)
    }


def tower_name_map(model: CausalLM) -> dict[str, WeightSlice]:
    """Map the tower's weights under every name that a file may use, or none without a tower."""
    if model.tower is None:
        return {}
    return {
        prefix + name: WeightSlice(f"tower.{path}.{name}", tuple(weight.shape))
        for prefix, path in model.family.towers.items()
        for name, weight in model.tower.get_submodule(path).state_dict().items()
    }


def engine_tower_name_map(model: CausalLM) -> dict[str, WeightSlice]:
    """Map each weight of the tower under the one name that a sync sends to the engines.

    The family's `towers` may list several prefixes for the same weights. vLLM reads the first.
    """
    first_names = {
        weight_slice: name for name, weight_slice in reversed(tower_name_map(model).items())
    }
    return {name: weight_slice for weight_slice, name in first_names.items()}


def mtp_name_map(model: CausalLM, fused: bool) -> dict[str, WeightSlice]:
    """Map the weights of any MTP head that `model` holds, as files and engines both name them."""
    if model.mtp is None:
        return {}
    return dict(
        entry
        for name, weight in model.mtp.state_dict().items()
        for entry in _slices(model, MTP_PREFIX + name, weight, model.mtp.stored_name(name), fused)
    )


def engine_name_map(model: CausalLM) -> dict[str, WeightSlice]:
    """Map the text model's weights under the names that a sync sends to the engines.

    A model's files may use other names for the same weights. A sync does not use the files' names,
    since vLLM would silently drop the tensors under some of them.
    """
    return text_name_map(model, model.family.prefixes[0], model.family.sends_fused_experts)


def new_file_name_map(model: CausalLM) -> dict[str, WeightSlice]:
    """Map the text model's weights under names from which vLLM and transformers both load them."""
    if model.family.stores_fused_experts:
        return text_name_map(model, model.family.prefixes[0], fused=True)
    if not model.family.files_transpose_experts:
        return engine_name_map(model)
    fused = text_name_map(model, model.family.prefixes[0], fused=True)
    return {name: it.transposed() if len(it.shape) == 3 else it for name, it in fused.items()}


def as_stored(model: CausalLM, weight_slice: WeightSlice, shape: list[int]) -> WeightSlice:
    """Return `weight_slice`, or its transpose if the family allows that and only it has `shape`.

    transformers 5.27 also tells the two apart by their shapes.
    """
    may_transpose = model.family.files_transpose_experts and len(weight_slice.shape) == 3
    if may_transpose and weight_slice.shape != tuple(shape) == _swapped(weight_slice.shape):
        return weight_slice.transposed()
    return weight_slice


def file_name_map(model: CausalLM) -> dict[str, WeightSlice]:
    """Map all weights under every name that a file may use, including that of a tied head."""
    known = tower_name_map(model) | mtp_name_map(model, False) | mtp_name_map(model, True)
    for prefixes in model.family.prefixes:
        known |= text_name_map(model, prefixes, fused=False) | text_name_map(
            model, prefixes, fused=True
        )
    if model.lm_head is None and model.score is None:
        table = model.vocabulary_tables[0]
        path = next(name for name, module in model.named_modules() if module is table)
        embedding = next(entry for entry in known.values() if entry.weight == f"{path}.weight")
        known |= {f"{prefixes.head}weight": embedding for prefixes in model.family.prefixes}
    return known


def _text_slices(
    model: CausalLM, prefixes: Prefixes, fused: bool
) -> Iterator[tuple[str, WeightSlice]]:
    for name, weight in model.state_dict().items():
        root, _, rest = name.partition(".")
        if root in ("tower", "mtp"):
            continue
        stored_name = {"model": prefixes.body, "lm_head": prefixes.head}.get(
            root, f"{root}."
        ) + rest
        yield from _slices(model, name, weight, stored_name, fused)


def _slices(
    model: CausalLM, name: str, weight: Tensor, stored_name: str, fused: bool
) -> Iterator[tuple[str, WeightSlice]]:
    """Yield the whole of the weight `name`, or without `fused` the pieces of any experts in it."""
    path, _, attribute = name.rpartition(".")
    owner = model.get_submodule(path)
    if fused or not isinstance(owner, Experts):
        yield stored_name, WeightSlice(name, tuple(weight.shape))
        return
    pieces = owner.names_of_one(attribute)
    experts_prefix = stored_name.removesuffix(attribute)
    shape = (weight.shape[1] // len(pieces), *weight.shape[2:])
    for expert in range(len(weight)):
        for number, piece in enumerate(pieces):
            weight_slice = WeightSlice(name, shape, expert, number * shape[0])
            yield f"{experts_prefix}{expert}.{piece}", weight_slice
