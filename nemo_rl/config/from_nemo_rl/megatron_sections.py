"""This module defines the keys of an enabled `megatron_cfg` that are translated to ours."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from nemo_rl.config.section import Count, Natural, NonNegative, Positive, Section, Variables

_Beta = Annotated[NonNegative, Field(lt=1)]

LINEAR_LAYERS = {
    "linear_qkv": ["q_proj", "k_proj", "v_proj"],
    "linear_proj": ["o_proj"],
    "linear_fc1": ["gate_proj", "up_proj"],
    "linear_fc2": ["down_proj"],
}
"""This maps each of Megatron's linear layers to the layers of transformers that it holds."""


def _is_linear_layer(name: str) -> str:
    if name not in LINEAR_LAYERS:
        raise ValueError(f"only these layers can be translated: {', '.join(LINEAR_LAYERS)}")
    return name


_LinearLayer = Annotated[str, AfterValidator(_is_linear_layer)]


class MegatronOptimizer(Section):
    """This is `megatron_cfg.optimizer`."""

    optimizer: Literal["adam", "sgd"] = "adam"
    lr: NonNegative = 0.0
    min_lr: NonNegative = 0.0
    weight_decay: NonNegative = 0.0
    adam_beta1: _Beta = 0.9
    adam_beta2: _Beta = 0.999
    adam_eps: Positive = 1e-8
    sgd_momentum: NonNegative = 0.9
    clip_grad: NonNegative | None = None
    optimizer_cpu_offload: bool = False


class MegatronScheduler(Section):
    """This is `megatron_cfg.scheduler`. An iteration is one of our steps."""

    start_weight_decay: NonNegative | None = None
    end_weight_decay: NonNegative | None = None
    weight_decay_incr_style: Literal["constant", "linear", "cosine"] = "constant"
    lr_decay_style: Literal["constant", "linear", "cosine", "inverse-square-root", "WSD"] = (
        "constant"
    )
    lr_decay_iters: Count | None = 1000
    lr_warmup_iters: Natural = 0
    lr_warmup_init: NonNegative = 0.0
    lr_wsd_decay_iters: Count | None = None
    lr_wsd_decay_style: Literal["exponential", "linear", "cosine", "minus_sqrt"] = "exponential"

    @model_validator(mode="after")
    def _decay_has_a_length(self) -> Self:
        if self.lr_decay_style == "constant":
            return self
        if self.lr_decay_style == "inverse-square-root" and not self.lr_warmup_iters:
            # Megatron would take the warm-up to be one sample long, and not one step.
            raise ValueError("lr_decay_style=inverse-square-root needs lr_warmup_iters above 0")
        if self.lr_decay_iters is None:
            raise ValueError(
                f"lr_decay_style={self.lr_decay_style} needs lr_decay_iters; set it to the number "
                "of steps that the run takes"
            )
        if self.lr_decay_iters <= self.lr_warmup_iters:
            raise ValueError(
                f"lr_decay_iters={self.lr_decay_iters} counts the warm-up too, so it must be above "
                f"lr_warmup_iters={self.lr_warmup_iters}"
            )
        return self


class MegatronFP8(Section):
    """This is an enabled `megatron_cfg.fp8_cfg`."""

    enabled: bool = True
    fp8: Literal["e4m3", "hybrid"] = "e4m3"
    fp8_recipe: Literal["tensorwise", "blockwise", "mxfp8"] = "blockwise"
    fp8_param: bool = False

    @model_validator(mode="after")
    def _has_the_recipes_format(self) -> Self:
        ours = "hybrid" if self.fp8_recipe == "tensorwise" else "e4m3"
        if self.fp8 != ours:
            raise ValueError(
                f"fp8={self.fp8} with fp8_recipe={self.fp8_recipe} is not supported; set fp8={ours}"
            )
        return self


class MegatronPeft(Section):
    """This is an enabled `megatron_cfg.peft`."""

    enabled: bool = True
    target_modules: list[_LinearLayer] = []
    exclude_modules: list[_LinearLayer] = []
    dim: Count = 8
    alpha: Positive = 32
    dropout: _Beta = 0.0
    dropout_position: Literal["pre", "post"] = "post"
    lora_A_init_method: Literal["xavier", "kaiming"] = "xavier"


class MegatronConfig(Section):
    """This is an enabled `megatron_cfg`, once the keys of `megatron_keys` are taken out."""

    enabled: bool = True
    tensor_model_parallel_size: Count = 1
    pipeline_model_parallel_size: Count = 1
    virtual_pipeline_model_parallel_size: Count | None = None
    context_parallel_size: Count = 1
    expert_model_parallel_size: Count = 1
    sequence_parallel: bool = False
    activation_checkpointing: bool = False
    env_vars: Variables = {}
    moe_enable_deepep: bool = False
    moe_token_dispatcher_type: Literal["allgather", "alltoall", "flex"] = "alltoall"
    freeze_moe_router: bool = False
    moe_router_load_balancing_type: str | None = "none"
    moe_aux_loss_coeff: NonNegative | None = None
    moe_router_bias_update_rate: NonNegative | None = 0.0
    optimizer: MegatronOptimizer = MegatronOptimizer()
    scheduler: MegatronScheduler = MegatronScheduler()
    fp8_cfg: MegatronFP8 | None = None
    peft: MegatronPeft | None = None

    @property
    def weight_decays(self) -> tuple[float, float]:
        """These are the first and the last. Megatron's scheduler overwrites the optimizer's."""
        start, end = self.scheduler.start_weight_decay, self.scheduler.end_weight_decay
        default = self.optimizer.weight_decay
        return default if start is None else start, default if end is None else end

    @model_validator(mode="after")
    def _weight_decay_is_constant(self) -> Self:
        start, end = self.weight_decays
        if start != end:
            raise ValueError(
                f"a weight decay that moves from scheduler.start_weight_decay={start} to "
                f"scheduler.end_weight_decay={end} is not supported; make them equal"
            )
        return self

    @model_validator(mode="after")
    def _lr_is_the_peak(self) -> Self:
        lr, scheduler = self.optimizer.lr, self.scheduler
        if scheduler.lr_warmup_iters and scheduler.lr_warmup_init > lr:
            raise ValueError(
                f"scheduler.lr_warmup_init={scheduler.lr_warmup_init} is above optimizer.lr={lr}; "
                "lower it"
            )
        if scheduler.lr_decay_style != "constant" and self.optimizer.min_lr > lr:
            raise ValueError(
                f"optimizer.min_lr={self.optimizer.min_lr} is above optimizer.lr={lr}; lower it"
            )
        return self


class _Model(Section):
    megatron_cfg: MegatronConfig


class MegatronModels(Section):
    """This holds each `megatron_cfg` at its place in a config, so that errors give whole keys."""

    policy: _Model | None = None
    teacher: _Model | None = None
    value: _Model | None = None
