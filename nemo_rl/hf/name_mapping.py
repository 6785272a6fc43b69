"""The names under which files and generators hold a model's weights."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from nemo_rl.models.causal_lm import CausalLM
from nemo_rl.models.family import Prefixes
from nemo_rl.models.layers.experts import Experts


@dataclass(frozen=True)
class WeightSlice:
    """Where a stored tensor of `shape` lies in the model: all of a weight, or an expert's part."""

    weight: str
    shape: tuple[int, ...]
    expert: int | None = None
    first_row: int = 0

    @property
    def box(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Its corner and its shape, in the dimensions of the weight."""
        if self.expert is None:
            return (0,) * len(self.shape), self.shape
        return (self.expert, self.first_row, 0), (1, *self.shape)

    def of(self, whole: Tensor) -> Tensor:
        """A view."""
        if self.expert is None:
            return whole
        return whole[self.expert, self.first_row : self.first_row + self.shape[0]]


def places(model: CausalLM, prefixes: Prefixes, fused: bool) -> dict[str, WeightSlice]:
    """Each weight of a text model that is not yet split, once, in one way of naming them."""
    return dict(_places(model, prefixes, fused))


def tower_places(model: CausalLM) -> dict[str, WeightSlice]:
    """Under every name that a file may use."""
    if model.tower is None:
        return {}
    return {
        prefix + name: WeightSlice(f"tower.{path}.{name}", tuple(weight.shape))
        for prefix, path in model.family.towers.items()
        for name, weight in model.tower.get_submodule(path).state_dict().items()
    }


def engine_tower_name_map(model: CausalLM) -> dict[str, WeightSlice]:
    """Each once, under the first of its names, which is the one that vLLM reads."""
    first_names = {place: name for name, place in reversed(tower_places(model).items())}
    return {name: place for place, name in first_names.items()}


def engine_name_map(model: CausalLM) -> dict[str, WeightSlice]:
    """As a generator is sent them. vLLM drops some of the other forms without an error."""
    return places(model, model.family.prefixes[0], model.family.sends_fused_experts)


def known_places(model: CausalLM) -> dict[str, WeightSlice]:
    """Under every name that a file may use, a tied head's included."""
    known = tower_places(model)
    for prefixes in model.family.prefixes:
        known |= places(model, prefixes, fused=False) | places(model, prefixes, fused=True)
    if model.lm_head is None:
        table = next(name for name, it in model.named_modules() if it is model.vocabulary_tables[0])
        embedding = next(it for it in known.values() if it.weight == f"{table}.weight")
        known |= {f"{prefixes.head}weight": embedding for prefixes in model.family.prefixes}
    return known


def _places(model: CausalLM, prefixes: Prefixes, fused: bool) -> Iterator[tuple[str, WeightSlice]]:
    for name, weight in model.state_dict().items():
        root, _, rest = name.partition(".")
        if root == "tower":
            continue
        stored = (prefixes.body if root == "model" else prefixes.head) + rest
        path, _, attribute = name.rpartition(".")
        owner = model.get_submodule(path)
        if fused or not isinstance(owner, Experts):
            yield stored, WeightSlice(name, tuple(weight.shape))
            continue
        parts, experts = owner.parts[attribute], stored.removesuffix(attribute)
        shape = (weight.shape[1] // len(parts), weight.shape[2])
        for expert in range(len(weight)):
            for number, part in enumerate(parts):
                place = WeightSlice(name, shape, expert, number * shape[0])
                yield f"{experts}{expert}.{part}.weight", place
