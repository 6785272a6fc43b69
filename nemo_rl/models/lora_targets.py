"""This module finds the linear layers that the names and wildcards of `lora_cfg` choose."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from torch import nn

from nemo_rl.errors import UserError, did_you_mean
from nemo_rl.models.causal_lm import CausalLM
from nemo_rl.models.layers.experts import Experts

_KEY = "policy.dtensor_cfg.lora_cfg"
_ALL_LINEAR = "all-linear"  # peft's name for every linear layer but the head.


def adapted_layers(
    model: CausalLM, targets: Sequence[str], excluded: Sequence[str]
) -> tuple[str, ...]:
    """Return the paths of the linear layers that match `targets` and not `excluded`, in order.

    Only layers inside the blocks can match. The target `all-linear` stands for every linear layer
    in the blocks, except those that the family lists in `not_in_peft`. An empty `targets` means the
    same. A pattern that matches no linear layer in the blocks is refused, and so is a choice that
    leaves no layer to adapt.
    """
    named = [target for target in targets if target.lower() != _ALL_LINEAR]
    linears = [
        path
        for path, module in model.model.layers.named_modules(prefix="model.layers")
        if type(module) is nn.Linear  # A subclass may compute something else.
    ]
    for key, patterns in (("target_modules", named), ("exclude_modules", excluded)):
        for pattern in patterns:
            if not _matching(linears, [pattern]):
                raise UserError(
                    f"{_KEY}.{key} has {pattern}, which matches no linear layer in the model's "
                    f"blocks; {_hint(model, linears, pattern)}"
                )
    chosen = set(_matching(linears, named))
    if not targets or len(named) < len(targets):
        chosen |= set(linears) - set(_matching(linears, model.family.not_in_peft))
    chosen -= set(_matching(linears, excluded))
    if layers := tuple(path for path in linears if path in chosen):
        return layers
    raise UserError(f"{_KEY}.exclude_modules={[*excluded]} leaves no layer to adapt; exclude less")


def _matching(paths: Iterable[str], patterns: Sequence[str]) -> list[str]:
    """Return the paths that any of `patterns` matches, either whole or in the part after a dot.

    For example, `up_proj` and `mlp.*` both match `model.layers.0.mlp.up_proj`, but `proj` does not.
    """
    return [path for path in paths if any(fnmatchcase(f".{path}", f"*.{end}") for end in patterns)]


def _expert_paths(model: CausalLM) -> list[str]:
    """Return the names by which a user might mean routed experts, fused or one by one."""
    paths = []
    for path, module in model.named_modules():
        if isinstance(module, Experts):
            paths.append(path)
            for weight, parts in module.parts.items():
                paths.append(f"{path}.{weight}")
                paths += [f"{path}.0.{part}" for part in parts]
    return paths


def _hint(model: CausalLM, linears: Sequence[str], pattern: str) -> str:
    """Say why `pattern` matches nothing, or which name the user may have meant."""
    modules = dict(model.named_modules())
    others = {
        "the head": ["lm_head"],
        "the embedding": [
            path for path, module in modules.items() if isinstance(module, nn.Embedding)
        ],
        "a router": [path for path, module in modules.items() if module in model.routers],
        "routed experts": _expert_paths(model),
    }
    for kind, paths in others.items():
        if _matching(paths, [pattern]):
            return f"it names {kind}, which LoRA never adapts, so take it out"
    depth = pattern.strip("*.").count(".") + 1
    ends = {".".join(path.split(".")[-depth:]) for path in linears}
    return did_you_mean(pattern.strip("*."), ends)
