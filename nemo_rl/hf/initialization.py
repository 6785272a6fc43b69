"""This module finds out how transformers would initialize a model, without allocating it.

It runs transformers' own initialization, so that no family's rules need to be repeated here. Only
vectors and scalars, such as biases, are allocated and get real values. Weights of two or more
dimensions stay on the meta device, and a tracer records the distribution that each would be drawn
from.
"""

import copy
import math
from dataclasses import dataclass, replace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig
from transformers.core_model_loading import revert_weight_conversion
from transformers.initialization import TORCH_INIT_FUNCTIONS, no_tie_weights

from nemo_rl.errors import UserError
from nemo_rl.models.families import family_of
from nemo_rl.models.meta_init import without_fla
from nemo_rl.models.random_tensors import Distribution

_ELEMENTWISE = ("add", "mul", "div", "erfinv", "clamp")


@dataclass(frozen=True)
class InitialWeight:
    """This describes the initial values of one weight."""

    shape: tuple[int, ...]
    values: Distribution | np.ndarray
    """A weight of two or more dimensions has a distribution to draw from.

    A vector or a scalar has its actual values, since they may depend on the index.
    """


def initial_weights(
    config: PreTrainedConfig, seed: int
) -> tuple[dict[str, InitialWeight], dict[str, InitialWeight]]:
    """Return the initial weights of the text model, and those of any towers.

    The text model's are under `CausalLM`'s names, and the towers' are under their names on disk.
    `seed` decides the values of random vectors. Matrices are only described, and not drawn. This
    refuses a model if the initialization of any weight cannot be traced. It also refuses a
    multimodal model whose `Family` declares no `towers`.
    """
    hf_model = _build_hf_model(config)
    traceable = patch.dict(TORCH_INIT_FUNCTIONS, _SKIPPED_ON_META)
    with torch.random.fork_rng(devices=[]), traceable, _Tracer() as tracer:
        torch.default_generator.manual_seed(int(np.random.SeedSequence(seed).generate_state(1)[0]))
        hf_model.initialize_weights()

    def initial(name: str, weight: Tensor) -> InitialWeight:
        values = tracer.distribution(weight) if weight.is_meta else weight.detach().numpy()
        if values is None or (isinstance(values, np.ndarray) and np.isnan(values).any()):
            raise UserError(
                f"policy.init=random cannot tell how transformers initializes {name} of a "
                f"{config.model_type} model; save one from transformers, and start from that"
            )
        return InitialWeight(tuple(weight.shape), values)

    parts = nn.ModuleDict(
        {"model": hf_model.get_decoder(), "lm_head": hf_model.get_output_embeddings()}
    )
    text = parts.state_dict(keep_vars=True)
    in_text = set(text.values())
    all_weights = hf_model.state_dict(keep_vars=True)
    rest = {name: weight for name, weight in all_weights.items() if weight not in in_text}
    towers = revert_weight_conversion(hf_model, rest)
    return (
        {name: initial(name, weight) for name, weight in text.items()},
        {name: initial(name, weight) for name, weight in towers.items()},
    )


def _build_hf_model(config: PreTrainedConfig) -> Any:
    """Build the Hugging Face model with vectors of NaN, and all else on the meta device.

    A NaN that survives the initialization shows that a vector was missed. The head is not tied to
    the embedding, because initializing the head would then overwrite the embedding.
    """
    is_multimodal = config.get_text_config() is not config
    if is_multimodal and not family_of(config.model_type).towers:
        raise UserError(
            f"policy.init=random cannot make the towers of a {config.model_type} model; give the "
            "config of its text model"
        )
    auto = AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM
    with without_fla(), no_tie_weights(), torch.device("meta"):
        hf_model = auto.from_config(copy.deepcopy(config), dtype=torch.float32)
    # The padding token gets a random embedding, not zeros, because it may be EOS too. A sample that
    # began with zeros would stay zero in every block, and each norm would multiply the gradient by
    # 1 / sqrt(eps), until it overflowed.
    hf_model.get_input_embeddings().padding_idx = None
    vectors = {
        name: torch.full(weight.shape, math.nan)
        for name, weight in hf_model.state_dict().items()
        if weight.ndim <= 1
    }
    hf_model.load_state_dict(vectors, strict=False, assign=True)
    return hf_model


@torch.no_grad()
def _fill_truncated_normal(
    tensor: Tensor, mean: float, std: float, a: float, b: float, generator: torch.Generator | None
) -> Tensor:
    """Fill `tensor` with normal numbers between `a` and `b`, by inverting the normal's CDF."""
    width = std * math.sqrt(2)
    low, high = (math.erf((bound - mean) / width) for bound in (a, b))
    tensor.uniform_(low, high, generator=generator)
    return tensor.erfinv_().mul_(width).add_(mean).clamp_(a, b)


@torch.no_grad()
def _fill_untraceably(tensor: Tensor, **_: Any) -> Tensor:
    """Stand in for an initialization whose elements are not independent, so that it is refused."""
    return tensor.cumsum_(0)


# In torch 2.14 these functions do nothing on the meta device, so the tracer would miss them.
_SKIPPED_ON_META = {
    "trunc_normal_": _fill_truncated_normal,
    **dict.fromkeys(("dirac_", "orthogonal_", "sparse_"), _fill_untraceably),
}


class _Tracer(TorchDispatchMode):
    """The tracer records which distribution is written to each tensor on the meta device.

    After an operation that it cannot follow, a tensor's distribution is None.
    """

    def __init__(self) -> None:
        super().__init__()
        self._known: dict[torch.UntypedStorage, Distribution | None] = {}

    def distribution(self, tensor: Tensor) -> Distribution | None:
        return self._known.get(tensor.untyped_storage())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        if not (args and isinstance(args[0], Tensor) and args[0].is_meta) or func.is_view:
            return func(*args, **kwargs)
        result = args[0] if name.endswith("_") else func(*args, **kwargs)
        if isinstance(result, Tensor):
            has_no_options = all(value is None for value in kwargs.values())
            after = self._after(name.removesuffix("_"), *args) if has_no_options else None
            self._known[result.untyped_storage()] = after
        return result

    def _after(self, operation: str, tensor: Tensor, *args: Any) -> Distribution | None:
        """Return the distribution of `tensor` after `operation`, or None if it is unknown."""
        if tensor.nbytes < tensor.untyped_storage().nbytes():
            return None  # The operation writes to only a part of the weight.
        if operation == "copy":
            return self.distribution(args[0]) if args[0].shape == tensor.shape else None
        if any(isinstance(arg, Tensor) for arg in args):
            return None
        if operation in ("normal", "uniform"):
            first, second = args + (0.0, 1.0)[len(args) :]  # torch leaves defaults out of `args`.
            if operation == "normal":
                return Distribution("normal", first, second)
            return Distribution("uniform", first, second - first)
        if operation in ("zero", "fill"):
            return Distribution("constant", args[0] if args else 0.0)
        if operation in _ELEMENTWISE and (before := self.distribution(tensor)):
            return replace(before, steps=(*before.steps, (f"{operation}_", args)))
        return None
