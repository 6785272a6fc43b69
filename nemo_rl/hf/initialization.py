"""How transformers would initialise a model, found out without making its matrices.

Its own initialisation runs on a model whose vectors are real and whose other weights are on the
meta device. So each family gets its own rules, and none of them is restated here.
"""

import copy
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig
from transformers.core_model_loading import revert_weight_conversion
from transformers.initialization import no_tie_weights

from nemo_rl.errors import UserError
from nemo_rl.models.families import family_of
from nemo_rl.models.meta_init import without_fla
from nemo_rl.models.random_tensors import Distribution

_ELEMENTWISE = ("add", "mul", "div", "erfinv", "clamp")


@dataclass(frozen=True)
class Initial:
    shape: tuple[int, ...]
    values: Distribution | np.ndarray
    """A vector comes whole, as its elements may depend on their place."""


def initial_weights(
    config: PreTrainedConfig, seed: int
) -> tuple[dict[str, Initial], dict[str, Initial]]:
    """The text model's under `CausalLM`'s names, and any tower's under their names on disk."""
    stock = _stock_model(config)
    with torch.random.fork_rng(devices=[]), _Tracer() as tracer:
        torch.default_generator.manual_seed(int(np.random.SeedSequence(seed).generate_state(1)[0]))
        stock.initialize_weights()

    def initial(name: str, weight: Tensor) -> Initial:
        values = tracer.distribution(weight) if weight.is_meta else weight.detach().numpy()
        if values is None or (isinstance(values, np.ndarray) and np.isnan(values).any()):
            raise UserError(
                f"policy.init=random cannot tell how transformers initialises {name} of a "
                f"{config.model_type} model; save one from transformers, and start from that"
            )
        return Initial(tuple(weight.shape), values)

    parts = nn.ModuleDict({"model": stock.get_decoder(), "lm_head": stock.get_output_embeddings()})
    text = parts.state_dict(keep_vars=True)
    in_text = set(text.values())
    rest = {name: it for name, it in stock.state_dict(keep_vars=True).items() if it not in in_text}
    towers = revert_weight_conversion(stock, rest)
    return (
        {name: initial(name, it) for name, it in text.items()},
        {name: initial(name, it) for name, it in towers.items()},
    )


def _stock_model(config: PreTrainedConfig) -> Any:
    """Its vectors are NaN. Its head is not tied, or it would overwrite the embedding."""
    is_multimodal = config.get_text_config() is not config
    if is_multimodal and not family_of(config.model_type).towers:
        raise UserError(
            f"policy.init=random cannot make the towers of a {config.model_type} model; give the "
            "config of its text model"
        )
    auto = AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM
    with without_fla(), no_tie_weights(), torch.device("meta"):
        stock = auto.from_config(copy.deepcopy(config), dtype=torch.float32)
    # A padding token may be EOS too. A sample that began with its row of zeros would stay zero in
    # every block, and each norm would multiply the gradient by 1 / sqrt(eps), until it overflowed.
    stock.get_input_embeddings().padding_idx = None
    vectors = {
        name: torch.full(it.shape, math.nan)
        for name, it in stock.state_dict().items()
        if it.ndim <= 1
    }
    stock.load_state_dict(vectors, strict=False, assign=True)
    return stock


class _Tracer(TorchDispatchMode):
    """Follows what is written to tensors on the meta device, and forgets what it cannot follow."""

    def __init__(self) -> None:
        super().__init__()
        self._known: dict[torch.UntypedStorage, Distribution | None] = {}

    def distribution(self, tensor: Tensor) -> Distribution | None:
        return self._known.get(tensor.untyped_storage())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if not (args and isinstance(args[0], Tensor) and args[0].is_meta) or func.is_view:
            return func(*args, **kwargs)
        result = args[0] if name.endswith("_") else func(*args, **kwargs)
        if isinstance(result, Tensor):
            plain = all(it is None for it in kwargs.values())
            after = self._after(name.removesuffix("_"), *args) if plain else None
            self._known[result.untyped_storage()] = after
        return result

    def _after(self, operation: str, tensor: Tensor, *args: Any) -> Distribution | None:
        if tensor.nbytes < tensor.untyped_storage().nbytes():
            return None
        if operation == "copy":
            return self.distribution(args[0]) if args[0].shape == tensor.shape else None
        if any(isinstance(it, Tensor) for it in args):
            return None
        if operation in ("normal", "uniform"):
            first, second = args + (0.0, 1.0)[len(args) :]  # Defaults are left out.
            if operation == "normal":
                return Distribution("normal", first, second)
            return Distribution("uniform", first, second - first)
        if operation in ("zero", "fill"):
            return Distribution("constant", args[0] if args else 0.0)
        if operation in _ELEMENTWISE and (before := self.distribution(tensor)):
            return replace(before, steps=(*before.steps, (f"{operation}_", args)))
        return None
