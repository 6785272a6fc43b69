"""This module finds the layers and experts that the names and wildcards of `lora_cfg` choose."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import nn

from nemo_rl.errors import UserError, did_you_mean
from nemo_rl.models.causal_lm import CausalLM
from nemo_rl.models.layers.experts import Experts

_KEY = "policy.dtensor_cfg.lora_cfg"
_ALL_LINEAR = "all-linear"  # peft's name for every linear layer but the head.


class Targets(NamedTuple):
    """These are the fields of `LoraSpec` that say where the adapters go."""

    layers: tuple[str, ...]
    experts: tuple[str, ...]
    transposed_experts: bool


def find_targets(
    model: CausalLM, targets: Sequence[str], excluded: Sequence[str], of_experts: Sequence[str]
) -> Targets:
    """Return the layers and experts that match `targets` and not `excluded`, in order.

    Only layers inside the blocks can match. The target `all-linear` stands for every linear layer
    in the blocks, except those that the family lists in `not_in_peft`. No targets mean the same.
    Routed experts match only those targets that are also in `of_experts`. A pattern that matches
    nothing is refused, and so is a choice that leaves nothing to adapt.
    """
    named = [target for target in targets if target.lower() != _ALL_LINEAR]
    linears = [
        path
        for path, module in model.model.layers.named_modules(prefix="model.layers")
        if type(module) is nn.Linear  # A subclass may compute something else.
    ]
    experts = _expert_weights(model)

    def matches(pattern: str, with_experts: bool) -> set[str]:
        found = _matching(linears, [pattern])
        if with_experts:
            found += [it for it in experts if _matching([it, it.rpartition(".")[0]], [pattern])]
        if not found:
            key = "target_modules" if pattern in named else "exclude_modules"
            raise UserError(
                f"{_KEY}.{key} has {pattern}, which matches no linear layer in the model's "
                f"blocks; {_hint(model, linears, pattern)}"
            )
        return set(found)

    chosen: set[str] = set()
    if not targets or len(named) < len(targets):
        chosen |= set(linears) - set(_matching(linears, model.family.not_in_peft))
    for pattern in named:
        chosen |= matches(pattern, with_experts=pattern in of_experts)
    for pattern in excluded:
        chosen -= matches(pattern, with_experts=True)
    if not chosen:
        raise UserError(
            f"{_KEY}.exclude_modules={[*excluded]} leaves no layer to adapt; exclude less"
        )
    layers, stacked = (tuple(it for it in paths if it in chosen) for paths in (linears, experts))
    return Targets(layers, stacked, any(experts[weight].is_transposed for weight in stacked))


def _matching(paths: Iterable[str], patterns: Sequence[str]) -> list[str]:
    """Return the paths that any of `patterns` matches, either whole or in the part after a dot.

    For example, `up_proj` and `mlp.*` both match `model.layers.0.mlp.up_proj`, but `proj` does not.
    """
    return [path for path in paths if any(fnmatchcase(f".{path}", f"*.{end}") for end in patterns)]


def _expert_weights(model: CausalLM) -> dict[str, Experts]:
    """Map the name of each stacked matrix of routed experts to its module."""
    return {
        f"{path}.{name}": module
        for path, module in model.named_modules()
        if isinstance(module, Experts)
        for name in module.parts
    }


def _hint(model: CausalLM, linears: Sequence[str], pattern: str) -> str:
    """Say why `pattern` matches nothing, or which name the user may have meant."""
    modules = dict(model.named_modules())
    others = {
        "the head": ["lm_head"],
        "the embedding": [
            path for path, module in modules.items() if isinstance(module, nn.Embedding)
        ],
        "a router": [path for path, module in modules.items() if module in model.routers],
    }
    for kind, paths in others.items():
        if _matching(paths, [pattern]):
            return f"it names {kind}, which LoRA never adapts, so take it out"
    if experts := _expert_weights(model):
        names = dict.fromkeys(weight.rpartition(".")[2] for weight in experts)
        if ".experts." in f".{pattern}." or _matching(experts, [pattern]):
            choices = " or ".join(f"experts.{name}" for name in names)
            return f"to adapt routed experts, write experts, or {choices}"
    depth = pattern.strip("*.").count(".") + 1
    ends = {".".join(path.split(".")[-depth:]) for path in linears}
    return did_you_mean(pattern.strip("*."), ends)
