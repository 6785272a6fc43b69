"""A `Family` declares how to parallelize and load one architecture of transformers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from torch import nn

from nemo_rl.models.layers.vision import Tower
from nemo_rl.parallel.tensor import Split

Values = tuple[Any, ...] | Callable[[Any], tuple[Any, ...]]
"""These are the values that a key of a config may have, or a function from the text config to them.

A missing key passes, and an error suggests the first value.
"""
OUTER = "outer."
"""A key is a dotted path in the text config, or, after this prefix, in the whole config."""
SILU = ("silu", "swish")


class Prefixes(NamedTuple):
    """These begin the names of the text model's tensors, and of the head's, in a checkpoint."""

    body: str = "model."
    head: str = "lm_head."


class MtpLayout(NamedTuple):
    """This describes an MTP head. The last four fields name its modules in a checkpoint."""

    depth: int
    """The head has separate blocks for this many successive guesses."""
    blocks: Mapping[str, Any]
    """These changes to the text config turn the model's blocks into the head's."""
    embedding_norm: str
    hidden_norm: str
    join: str
    """This linear layer takes the two normalized inputs, the embedding first."""
    last_norm: str


@dataclass(frozen=True, kw_only=True)
class Family:
    """A family declares what is particular to its `model_types`.

    Its mappings name a module by the name of its class in transformers.
    """

    model_types: tuple[str, ...]
    splits: Mapping[str, Split] = field(default_factory=dict)
    """This says how TP splits a module, with all that is inside it. If empty, only FSDP works."""
    swaps: Mapping[str, Callable[[Any], nn.Module]] = field(default_factory=dict)
    """Each function builds our replacement for a Hugging Face module, from that module."""
    overlapped: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    """With the fused dispatcher, each function replaces the `forward` of a mixture of experts, and
    runs its shared expert while the tokens travel.
    """
    routers: Mapping[str, Literal["softmax", "sigmoid", "probabilities"]] = field(
        default_factory=dict
    )
    """This names the routers, each with the function that scores its logits.

    A router must return (logits, weights, experts). One of the kind "probabilities" returns the
    softmax of its logits in their place.
    """
    norms: Mapping[str, Literal["plain", "zero-centered"]] = field(default_factory=dict)
    """`policy.backend.rms_norm=te` replaces these RMS norms with Transformer Engine's. A
    zero-centered one multiplies by 1 + weight.
    """
    window_in_config: bool = False
    """It is true if attention reads its sliding window from the config, and has no attribute."""
    mrope: Mapping[str, Any] = field(default_factory=dict)
    """These are the `mrope_section` that transformers assumes for multimodal rotary embeddings, if
    the config has none, and the `mrope_interleaved` that it follows whatever the config says.
    """
    gates: tuple[str, ...] = ()
    """Linear layers with these attribute names compute small gates, and keep torch's kernel.

    They run neither in FP8 nor in Transformer Engine.
    """
    float32_weights: tuple[str, ...] = ()
    """Weights whose names end like this are small, and too sensitive to round.

    If the base model stores one in float32, it stays so in the forward pass, in a weight sync and
    in an export.
    """
    unusual_attention: str | None = None
    """This names anything in attention that rules out the kernels of other libraries.

    Transformer Engine's is then refused, and the transformers engine attends without a kernel.
    """
    attends_in_chunks: bool = False
    """It is true if some layers need `chunked_attention`, which no CUDA graph can capture."""
    caps_logits: bool = False
    """It is true if the model applies its config's `final_logit_softcapping`."""
    per_layer: tuple[str, ...] = ()
    """Only these settings of the text config may differ between layers."""
    not_in_peft: tuple[str, ...] = ()
    """`all-linear` omits the linear layers of these names: routers', and those peft refuses."""
    refused: tuple[str, ...] = ()
    """A model is refused if its text config turns on any of these keys, which we do not support."""
    refused_because: Mapping[str, str] = field(default_factory=dict)
    """These keys are refused too, each with its reason."""
    assumed: Mapping[str, Any] = field(default_factory=dict)
    """transformers computes as if these keys of the text config had these values, whatever it says.

    So any other value is refused. vLLM reads the keys, and is given these values.
    """
    ignored: Mapping[str, Values] = field(default_factory=dict)
    """transformers ignores these keys too, though vLLM or the model's own code follows them.

    Each has the values that mean what transformers computes, and any other is refused. Unlike the
    `assumed` ones, vLLM needs none of them stated.
    """
    vllm_needs: Mapping[str, Values] = field(default_factory=dict)
    """vLLM 0.36 computes what transformers does only if these keys have these values.

    Any other is refused in a run that generates with vLLM.
    """
    tower_ignored: Mapping[str, Values] = field(default_factory=dict)
    """These keys are `ignored` too, but matter only in a run that uses the vision tower."""
    tower_vllm_needs: Mapping[str, Values] = field(default_factory=dict)
    """These are added to `vllm_needs` in a run that uses the vision tower."""
    partial_rotary: tuple[str, ...] | Literal["any"] = ()
    """transformers follows a `partial_rotary_factor` only under these kinds of rotary embedding."""

    prefixes: tuple[Prefixes, ...] = (Prefixes(),)
    """A checkpoint may use any of these. Weights are sent to a generator under the first."""
    renames: Mapping[str, str] = field(default_factory=dict)
    """Where experts are stored one by one, these words between the dots of a name are replaced."""
    untrained: Callable[[Any], tuple[str, ...]] = lambda _: ()
    """This takes a text config, and returns the prefixes of any tensors that lie in a checkpoint's
    body but are no part of the model. They are not loaded, and an export copies them.
    """
    sends_fused_experts: bool = False
    """It is true if a weight sync sends vLLM a layer's experts fused, as [experts, ...] tensors.

    This does not restrict checkpoints, which may hold the experts fused or separate.
    """
    files_transpose_experts: bool = False
    """It is true if files may hold fused experts as [experts, inputs, outputs]."""
    stores_fused_experts: bool = False
    """It is true if transformers can load only fused experts, which a new model then gets."""
    tower: type[Tower] | None = None
    """This class encodes images, if the config has a `vision_config`."""
    towers: Mapping[str, str] = field(default_factory=dict)
    """This maps each prefix of vision tensors in a checkpoint to the submodule of `tower` for them.

    A module is sent to a generator under its first prefix. If the model was built with no tower,
    an export copies these tensors from the base model.
    """
    mtp: Callable[[Any], MtpLayout | None] | None = None
    """This takes a text config, and describes any multi-token prediction (MTP) head that it has.

    A family has this only if vLLM can draft with its head, whose tensors are named `mtp.*`.
    """
    vllm_args: Mapping[str, Any] = field(default_factory=dict)
    """These are default arguments for vLLM's engine, which `vllm_kwargs` may override.

    For a model with a tower, `language_model_only` is on exactly if the run has no images.
    """

    merges_lora: bool = False
    """It is true if vLLM's own LoRA is not known to survive a sync, so that adapters are merged."""
    vllm_attention: str | None = None
    """This names vLLM's attention kernel for GPUs other than Hopper, if it needs a special one."""

    @property
    def is_dense(self) -> bool:
        """It is true if the family is known to have only attention and MLPs."""
        return bool(self.splits) and not self.swaps
