"""From the names and wildcards of `lora_cfg` to the linear layers that get an adapter."""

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
    """Return the paths of the layers to adapt, in the model's order.

    `all-linear`, like an empty `targets`, stands for all those that peft could load.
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
    """A pattern matches a whole path, or its end from any dot."""
    return [it for it in paths if any(fnmatchcase(f".{it}", f"*.{end}") for end in patterns)]


def _hint(model: CausalLM, linears: Sequence[str], pattern: str) -> str:
    modules = dict(model.named_modules())
    others = {
        "the head": ["lm_head"],
        "the embedding": [path for path, it in modules.items() if isinstance(it, nn.Embedding)],
        "a router": [path for path, it in modules.items() if it in model.routers],
        "routed experts": [
            path + end
            for path, it in modules.items()
            if isinstance(it, Experts)
            for weight, parts in it.parts.items()
            for end in ("", f".{weight}", *(f".0.{part}" for part in parts))
        ],
    }
    for kind, paths in others.items():
        if _matching(paths, [pattern]):
            return f"it names {kind}, which LoRA never adapts, so take it out"
    depth = pattern.strip("*.").count(".") + 1
    ends = {".".join(path.split(".")[-depth:]) for path in linears}
    return did_you_mean(pattern.strip("*."), ends)
