"""The `policy` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from nemo_rl.config.backend import BackendConfig, FP8Config, GraphScope, check_fused_mlp
from nemo_rl.config.generation import GenerationConfig, Precision
from nemo_rl.config.section import Count, Feature, Name, NonNegative, Positive, Section, Variables
from nemo_rl.parallel.layout import Layout


class TokenizerConfig(Section):
    name: Name | None = None
    """Hub name or folder; null takes the model's."""
    chat_template: Name | None = None
    """Jinja text or a .jinja file; null or `default` takes the tokenizer's own."""
    chat_template_kwargs: dict[str, Any] | None = None
    """Variables for the template, such as enable_thinking."""


class LoraConfig(Feature):
    enabled: bool = False
    """Freeze the model, and train low-rank adapters on its linear layers."""
    dim: Count = 8
    """The rank of each adapter."""
    alpha: Positive = 32
    """An adapter's output is multiplied by alpha / dim."""
    dropout: Annotated[NonNegative, Field(lt=1)] = 0.0
    """For SFT: the share of an adapter's inputs that is dropped in training."""
    target_modules: list[Name] = []
    """The layers to adapt: names such as q_proj, wildcards such as `*.mlp.*`, or all-linear."""
    exclude_modules: list[Name] = []
    """Layers to leave out, named in the same way."""
    match_all_linear: bool = True
    """With no target_modules, adapt the linear layers of every block."""

    @field_validator("target_modules", "exclude_modules", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _has_targets(self) -> Self:
        if self.enabled and not (self.target_modules or self.match_all_linear):
            raise ValueError("no layer is adapted; set target_modules, or match_all_linear=true")
        return self


class RouterReplayConfig(Feature):
    enabled: bool = False
    """For GRPO of a mixture of experts: train each token on the experts that generated it."""


class DTensorConfig(Section):
    dp_replicate_size: Count = 1
    """Copies of the sharded model (HSDP); must divide the number of policy workers."""
    activation_checkpointing: bool = False
    """Recompute each block in the backward pass, to save memory."""
    cpu_offload: bool = False
    """Keep weights, gradients and optimizer state in host memory."""
    env_vars: Variables = {}
    """Environment variables for the policy workers."""
    tensor_parallel_size: Count = 1
    """Ranks that split each layer's heads, MLP width and vocabulary."""
    sequence_parallel: bool = False
    """Between layers, split the tokens over those ranks too."""
    context_parallel_size: Count = 1
    """Ranks that split the tokens of each micro-batch."""
    expert_parallel_size: Count = 1
    """Ranks that split the experts. They are the same ranks as those of the other axes."""
    lora_cfg: LoraConfig = LoraConfig()


class TokenBudgetConfig(Feature):
    enabled: bool = False
    """Take micro-batch token budgets from this section. Samples are packed either way."""
    train_mb_tokens: Count | Literal["auto"] = "auto"
    """Tokens in a training micro-batch."""
    logprob_mb_tokens: Count | Literal["auto"] = "auto"
    """Tokens in a micro-batch that needs no gradient."""


class SequencePackingConfig(TokenBudgetConfig):
    enabled: bool = True
    """Take micro-batch token budgets from this section, unless dynamic_batching is enabled."""


class OptimizerConfig(Section):
    name: Name = "torch.optim.AdamW"
    """Dotted name of an optimizer class."""
    kwargs: dict[str, Any] = {"lr": 5e-6, "weight_decay": 0.01, "betas": [0.9, 0.999], "eps": 1e-8}
    """Its arguments. Without lr, the rate is 5e-6."""

    @field_validator("kwargs")
    @classmethod
    def _default_rate(cls, kwargs: dict[str, Any]) -> dict[str, Any]:
        return {"lr": 5e-6} | kwargs


class SchedulerEntry(Section):
    """A scheduler, or the milestones that close a list of them."""

    name: Name | None = None
    kwargs: dict[str, Any] = {}
    milestones: list[Count] | None = None


class PolicyConfig(Section):
    model_name: Name
    """Hub name or folder of a model with safetensors weights, or a checkpoint's step folder."""
    init: Literal["pretrained", "random"] = "pretrained"
    """random draws new weights from the run's seed, and needs only a config and a tokenizer."""
    hf_config_overrides: dict[str, Any] = {}
    """Changes to the model's config.json."""
    train_global_batch_size: Count = 512
    """Samples in one optimizer update; must divide the samples of a step."""
    train_micro_batch_size: Count = 4
    """Times max_total_sequence_length: the token budget on a CPU, or with no section enabled."""
    logprob_batch_size: Count | None = None
    """The same for passes with no gradient; null takes train_micro_batch_size."""
    max_total_sequence_length: Count = 512
    """Limit on prompt plus response, in tokens."""
    precision: Literal["auto", Precision] = "bfloat16"
    """Compute dtype; auto is bfloat16 on a GPU and float32 on a CPU. Masters stay float32."""
    logprob_chunk_size: Count | None = None
    """Tokens whose logits exist at once; null lets the head choose, and spend memory on speed."""
    max_grad_norm: Positive | None = 1.0
    """Clip the gradient to this norm; null does not clip."""
    router_aux_loss_coef: NonNegative = 0.0
    """For SFT of a mixture of experts: the weight of the routers' balancing loss."""
    freeze_vision_tower: bool = True
    """Leave a multimodal model's vision tower and projector as they are; false trains them."""
    scheduler: list[SchedulerEntry] | None = None
    """One {name, kwargs}, or a list of them closed by {milestones}. It ticks once a step."""
    cuda_graph_scope: list[GraphScope] = []
    """The parts that run as CUDA graphs: any of attn, moe_router and moe_preprocess."""
    backend: BackendConfig = BackendConfig()
    fp8_cfg: FP8Config = FP8Config()
    router_replay: RouterReplayConfig = RouterReplayConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    tokenizer: TokenizerConfig = TokenizerConfig()
    dtensor_cfg: DTensorConfig = DTensorConfig()
    sequence_packing: SequencePackingConfig = SequencePackingConfig()
    dynamic_batching: TokenBudgetConfig = TokenBudgetConfig()
    generation: GenerationConfig = GenerationConfig()

    @property
    def layout(self) -> Layout:
        axes = self.dtensor_cfg.model_dump(exclude={"env_vars", "lora_cfg"})
        return Layout(**axes, precision=self.precision)

    @property
    def engine_length(self) -> int:
        return self.generation.vllm_cfg.max_model_len or self.max_total_sequence_length

    @property
    def engine_precision(self) -> str:
        return self.generation.vllm_cfg.precision or self.precision

    @property
    def token_budgets(self) -> TokenBudgetConfig | None:
        """The section that sets micro-batch token budgets, if one is enabled."""
        sections = (self.dynamic_batching, self.sequence_packing)
        return next((section for section in sections if section.enabled), None)

    @property
    def transformer_engine_keys(self) -> list[str]:
        """The settings that need it."""
        keys = [f"backend.{name}=te" for name, value in self.backend if value == "te"]
        return keys + ["fp8_cfg.enabled=true"] * self.fp8_cfg.is_native

    @field_validator("cuda_graph_scope", mode="before")
    @classmethod
    def _as_scopes(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else [] if value is None else value

    @field_validator("scheduler", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, dict) and value else value or None

    @field_validator("scheduler")
    @classmethod
    def _well_formed(cls, entries: list[SchedulerEntry] | None) -> list[SchedulerEntry] | None:
        if entries is None:
            return None
        milestones = entries[-1].milestones
        schedulers = entries if milestones is None else entries[:-1]
        if any(entry.name is None or entry.milestones is not None for entry in schedulers):
            raise ValueError("every entry needs a name, except a last one that holds milestones")
        if milestones is not None and (entries[-1].name or entries[-1].kwargs):
            raise ValueError("milestones go in an entry of their own, after the schedulers")
        if len(milestones or []) != len(schedulers) - 1:
            raise ValueError(
                f"{len(schedulers)} schedulers need a last entry with {len(schedulers) - 1} "
                "milestones"
            )
        return entries

    @model_validator(mode="after")
    def _kernels_combine(self) -> Self:
        check_fused_mlp(self.backend, self.fp8_cfg, self.dtensor_cfg.env_vars)
        captures_attention = "attn" in self.cuda_graph_scope
        keys = self.transformer_engine_keys + ["cuda_graph_scope=attn"] * captures_attention
        if keys and self.precision == "float32":
            raise ValueError(f"{keys[0]} needs precision=bfloat16")
        if captures_attention and self.dtensor_cfg.context_parallel_size > 1:
            raise ValueError(
                "cuda_graph_scope cannot have attn under context parallelism, which puts "
                "collectives inside attention; take it out"
            )
        return self

    @model_validator(mode="after")
    def _lora_combines(self) -> Self:
        if not (lora := self.dtensor_cfg.lora_cfg).enabled:
            return self
        if self.init == "random":
            raise ValueError(
                "LoRA would freeze the random weights of init=random; set init=pretrained, or "
                "dtensor_cfg.lora_cfg.enabled=false"
            )
        if not self.freeze_vision_tower:
            raise ValueError("LoRA trains only its adapters; set freeze_vision_tower=true")
        if lora.dropout and "attn" in self.cuda_graph_scope:
            raise ValueError(
                f"dtensor_cfg.lora_cfg.dropout={lora.dropout} needs a new mask for each pass, "
                "which a CUDA graph cannot draw; set it to 0, or take attn out of cuda_graph_scope"
            )
        return self

    @model_validator(mode="after")
    def _longest_sample_fits(self) -> Self:
        limits: dict[str, object] = {
            "generation.vllm_cfg.max_model_len": self.generation.vllm_cfg.max_model_len
        }
        if budgets := self.token_budgets:
            limits |= budgets.model_dump(exclude={"enabled"})
        for key, limit in limits.items():
            if isinstance(limit, int) and limit < self.max_total_sequence_length:
                raise ValueError(
                    f"{key}={limit} cannot hold a sample of max_total_sequence_length="
                    f"{self.max_total_sequence_length} tokens; raise the first or lower the second"
                )
        return self
