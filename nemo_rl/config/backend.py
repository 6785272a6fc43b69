"""`policy.backend` and `policy.fp8_cfg`: whose kernels run, and in which precision."""

from collections.abc import Mapping
from typing import Literal, Self

from pydantic import model_validator

from nemo_rl.config.section import Feature, Natural, Section
from nemo_rl.errors import UserError

Library = Literal["torch", "te"]
GraphScope = Literal["attn", "moe_router", "moe_preprocess"]

_FUSED_MLP = "NVTE_CUTEDSL_FUSED_GROUPED_MLP"


class BackendConfig(Section):
    attn: Library = "torch"
    """torch, or te for Transformer Engine: the attention kernel."""
    linear: Library = "torch"
    """The same for the linear layers inside blocks."""
    experts: Library = "torch"
    """The same for the routed experts' grouped matmuls."""
    rms_norm: Library = "torch"
    """The same for the RMS norms that have no gate."""
    te_op_fuser: bool = False
    """Run the experts as Transformer Engine's fused grouped MLP, in MXFP8."""
    glu_interleave_size: Literal[32] | None = None
    """The rows of gate and of up that alternate for that kernel. Weights on disk never do."""


class FP8Config(Feature):
    enabled: bool = False
    """Run the matmuls of linear layers and experts in FP8."""
    recipe: Literal["tensorwise", "blockwise", "mxfp8"] = "tensorwise"
    """tensorwise or blockwise, from Hopper on, or mxfp8 on Blackwell."""
    param_all_gather: bool = False
    """Send those layers' weights through FSDP's all-gather in FP8."""
    emulate: bool = False
    """Give the numerics of mxfp8 on any device, slowly."""
    num_first_layers_in_bf16: Natural = 0
    """Leading blocks that stay in policy.precision."""
    num_last_layers_in_bf16: Natural = 0
    """Trailing blocks that do."""

    @property
    def is_native(self) -> bool:
        return self.enabled and not self.emulate

    def covers(self, layers: int) -> range:
        """The blocks that run in FP8."""
        end = layers - self.num_last_layers_in_bf16 if self.enabled else 0
        return range(self.num_first_layers_in_bf16, end)

    def check_runs_on(self, device: str, recipes: tuple[str, ...]) -> None:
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
    """With any of these missing, Transformer Engine would run unfused and say nothing."""
    switches = {
        "backend.te_op_fuser=true": backend.te_op_fuser,
        "backend.glu_interleave_size=32": backend.glu_interleave_size is not None,
        f"dtensor_cfg.env_vars.{_FUSED_MLP}=1": env_vars.get(_FUSED_MLP, "0") != "0",
    }
    if (value := env_vars.get(_FUSED_MLP, "0")) not in ("0", "1"):
        raise ValueError(f"dtensor_cfg.env_vars.{_FUSED_MLP}={value} must be 0 or 1")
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
