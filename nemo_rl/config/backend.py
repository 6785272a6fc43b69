"""This module defines the sections that choose the trainer's kernels and their precision."""

from collections.abc import Mapping
from typing import Literal, Self

from pydantic import model_validator

from nemo_rl.config.section import Count, Feature, Natural, Section
from nemo_rl.errors import UserError

Library = Literal["torch", "te"]
GraphScope = Literal["attn", "moe_router", "moe_preprocess"]

_FUSED_MLP = "NVTE_CUTEDSL_FUSED_GROUPED_MLP"


class BackendConfig(Section):
    """The `policy.backend` section chooses the trainer's kernels, and how EP moves tokens."""

    attn: Library = "torch"
    """Attention runs on this library's kernel: `torch`, or `te` for Transformer Engine."""
    linear: Library = "torch"
    """The linear layers inside blocks run on this library's kernels: `torch` or `te`. Blocks that
    run in FP8 ignore this.
    """
    experts: Library = "torch"
    """The routed experts' grouped matmuls run on this library's kernels: `torch` or `te`. Blocks
    that run in FP8 use FP8 kernels instead.
    """
    rms_norm: Library = "torch"
    """The RMS norms that have no gate run on this library's kernels: `torch` or `te`."""
    gdn: Literal["auto", "fla", "cudnn"] = "auto"
    """Gated DeltaNet runs on this library's kernel: `fla`, or `cudnn`, which needs heads of 128 and
    a Hopper or Blackwell GPU. `auto` is `fla`.
    """
    dispatcher: Literal["auto", "all_to_all", "fused"] = "auto"
    """Under EP, this takes tokens to their experts. `all_to_all` sends a copy for each expert.
    `fused` sends a token once to each rank, and needs more memory. With torch's experts, its host
    never waits. `auto` is `all_to_all`.
    """
    dispatcher_num_sms: Count = 20
    """The `fused` dispatcher moves tokens with at most this many of a GPU's SMs."""
    te_op_fuser: bool = False
    """If true, the experts run as Transformer Engine's fused grouped MLP, in MXFP8. This needs
    several other settings, and the error names any that are missing.
    """
    glu_interleave_size: Literal[32] | None = None
    """The fused grouped MLP interleaves the gate and up weights in blocks of this many rows. It
    must be 32 with `te_op_fuser`, and null without. Saved weights are never interleaved.
    """


class FP8Config(Feature):
    """The `policy.fp8_cfg` section sets up training in FP8."""

    enabled: bool = False
    """If true, the matmuls of the linear layers and experts inside blocks run in FP8. Routers and a
    few small gating layers do not.
    """
    recipe: Literal["tensorwise", "blockwise", "mxfp8"] = "tensorwise"
    """This says how values are scaled into FP8. `tensorwise` needs Ada or later, `blockwise` needs
    Hopper or later, and `mxfp8` needs Blackwell.
    """
    param_all_gather: bool = False
    """If true, FSDP all-gathers the weights of the FP8 layers in FP8."""
    emulate: bool = False
    """If true, the rounding of `mxfp8` is emulated, which works on any device but is slow."""
    num_first_layers_in_bf16: Natural = 0
    """This many blocks at the start of the model stay in `policy.precision`."""
    num_last_layers_in_bf16: Natural = 0
    """This many blocks at the end of the model stay in `policy.precision`."""

    @property
    def is_native(self) -> bool:
        """It is true if the matmuls run on the GPU's FP8 hardware, and are not emulated."""
        return self.enabled and not self.emulate

    def covers(self, layers: int) -> range:
        """Return the indices of the blocks that run in FP8, in a model of `layers` blocks."""
        end = layers - self.num_last_layers_in_bf16 if self.enabled else 0
        return range(self.num_first_layers_in_bf16, end)

    def check_runs_on(self, device: str, recipes: tuple[str, ...]) -> None:
        """Refuse FP8 that is not emulated, if its recipe is not among the `recipes` of `device`."""
        if self.is_native and self.recipe not in recipes:
            present = f"its recipes are {' and '.join(recipes)}" if recipes else "it has no FP8"
            raise UserError(
                f"policy.fp8_cfg.recipe={self.recipe} cannot run on {device}: {present}. "
                "policy.fp8_cfg.recipe=mxfp8 policy.fp8_cfg.emulate=true runs on any device, slowly"
            )

    @model_validator(mode="after")
    def _only_mxfp8_is_emulated(self) -> Self:
        if self.enabled and self.emulate and self.recipe != "mxfp8":
            raise ValueError(f"emulate cannot give recipe={self.recipe}; set recipe=mxfp8")
        return self


def check_fused_mlp(backend: BackendConfig, fp8: FP8Config, env_vars: Mapping[str, str]) -> None:
    """Refuse a config that asks for the fused grouped MLP, but lacks a setting that it needs.

    With any of those missing, Transformer Engine would silently run the unfused kernels.
    """
    variable = env_vars.get(_FUSED_MLP, "0")
    if variable not in ("0", "1"):
        raise ValueError(f"dtensor_cfg.env_vars.{_FUSED_MLP}={variable} must be 0 or 1")
    switches = {
        "backend.te_op_fuser=true": backend.te_op_fuser,
        "backend.glu_interleave_size=32": backend.glu_interleave_size is not None,
        f"dtensor_cfg.env_vars.{_FUSED_MLP}=1": variable == "1",
    }
    needs = switches | {
        "backend.experts=te": backend.experts == "te",
        "fp8_cfg.enabled=true": fp8.enabled,
        "fp8_cfg.recipe=mxfp8": fp8.recipe == "mxfp8",
        "fp8_cfg.emulate=false": not fp8.emulate,
    }
    if any(switches.values()) and not all(needs.values()):
        present = " and ".join(name for name, is_set in switches.items() if is_set)
        missing = " and ".join(name for name, is_set in needs.items() if not is_set)
        raise ValueError(f"the fused grouped MLP is asked for by {present}, and needs {missing}")
