"""What a model family declares. Modules are named by their class in transformers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from torch import nn

from nemo_rl.models.layers.vision import Tower
from nemo_rl.parallel.tensor import Split


class Prefixes(NamedTuple):
    """How a checkpoint begins the names of the text model's tensors, and of the head's."""

    body: str = "model."
    head: str = "lm_head."


@dataclass(frozen=True, kw_only=True)
class Family:
    model_types: tuple[str, ...]
    splits: Mapping[str, Split] = field(default_factory=dict)
    """How TP splits a module, with all that is inside it. With none, there is only FSDP."""
    swaps: Mapping[str, Callable[[Any], nn.Module]] = field(default_factory=dict)
    """Our layer for a stock one, which it is built from."""
    routers: Mapping[str, Literal["softmax", "sigmoid"]] = field(default_factory=dict)
    """With the function that scores their logits. A router returns (logits, weights, experts)."""
    norms: Mapping[str, Literal["plain", "zero-centred"]] = field(default_factory=dict)
    """RMS norms that another backend may replace. A zero-centred one multiplies by 1 + weight."""
    gates: tuple[str, ...] = ()
    """Attribute names of narrow linear layers that steer others, and never run in FP8."""
    float32_weights: tuple[str, ...] = ()
    """Endings of the names of small weights that are too sensitive to round. Where the starting
    model stores one in float32, it stays so in the forward pass, in a sync and in an export."""
    not_in_peft: tuple[str, ...] = ()
    """Attribute names of linear layers that peft will not adapt. LoRA does only if asked to."""
    refused: tuple[str, ...] = ()
    """Keys of the text model's config that must be off, as we would not compute them."""

    prefixes: tuple[Prefixes, ...] = (Prefixes(),)
    """Those that checkpoints use. A generator is sent the first."""
    sends_fused_experts: bool = False
    """Whether vLLM reads [experts, ...] tensors. Checkpoints may hold either kind."""
    tower: type[Tower] | None = None
    """What encodes images, if the config has a `vision_config`."""
    towers: Mapping[str, str] = field(default_factory=dict)
    """Prefixes of a tower's tensors in checkpoints, each with the module of `tower` that has them.
    A generator is sent a module under the first. While the model has no tower, syncs and exports
    carry them from the starting model."""
    vllm_args: Mapping[str, Any] = field(default_factory=dict)
    """Engine arguments, which `vllm_kwargs` may override."""
    vllm_wrapper: tuple[str, str] | None = None
    """For a text model that vLLM knows only as part of another: that one's type and class."""

    @property
    def is_dense(self) -> bool:
        """Whether it is known to have only attention and MLPs."""
        return bool(self.splits) and not self.swaps
