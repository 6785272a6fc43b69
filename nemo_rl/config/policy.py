"""This module defines the `policy` section, which describes the model and how it is trained."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from nemo_rl.config.backend import BackendConfig, FP8Config, GraphScope, check_fused_mlp
from nemo_rl.config.generation import GenerationConfig, Precision
from nemo_rl.config.muon import MUON
from nemo_rl.config.section import Count, Feature, Name, NonNegative, Positive, Section, Variables
from nemo_rl.parallel.layout import Layout

_DEFAULT_LR = 5e-6


class TokenizerConfig(Section):
    """The `policy.tokenizer` section chooses the tokenizer and its chat template."""

    name: Name | None = None
    """The tokenizer comes from this hub name or folder. With null, it is the model's own."""
    chat_template: Name | None = None
    """This chat template, given as Jinja text or a `.jinja` file, renders the messages. With null
    or `default`, the tokenizer's own does. Beside NeMo RL's base files, null
    [means no template](../start/from-nemo-rl.md#what-behaves-differently).
    """
    chat_template_kwargs: dict[str, Any] | None = None
    """These variables, such as `enable_thinking`, are passed to the chat template."""


class LoraConfig(Feature):
    """The `policy.dtensor_cfg.lora_cfg` section sets up training with LoRA."""

    enabled: bool = False
    """If true, the model is frozen, and low-rank adapters are trained on its linear layers."""
    dim: Count = 8
    """Each adapter has this rank."""
    alpha: Positive = 32
    """An adapter's output is multiplied by `alpha / dim`."""
    dropout: Annotated[NonNegative, Field(lt=1)] = 0.0
    """This fraction of an adapter's inputs is dropped in training. GRPO does not allow it."""
    lora_A_init: Literal["uniform", "xavier"] = "uniform"
    """An adapter's first matrix is drawn as peft draws it, or with `xavier` from Xavier's normal
    distribution. The second starts at zero.
    """
    target_modules: list[Name] = []
    """These linear layers inside the blocks get adapters. Give names such as `q_proj`, wildcards
    such as `*.mlp.*`, or `all-linear`. Routed experts get one only from a name that has
    `experts` in it, such as `experts` or `experts.down_proj`.
    """
    exclude_modules: list[Name] = []
    """These layers get no adapter. They are named as in `target_modules`."""
    match_all_linear: bool = True
    """If this is true, an empty `target_modules` means `all-linear`: the linear layers of every
    block, except Nemotron-H's `out_proj`. `exclude_modules` still applies.
    """

    @property
    def expert_targets(self) -> list[str]:
        """These targets ask for routed experts, which no wildcard does."""
        return [target for target in self.target_modules if "experts" in target.split(".")]

    @property
    def adapts_experts(self) -> bool:
        return self.enabled and bool(self.expert_targets)

    @field_validator("target_modules", "exclude_modules", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _has_targets(self) -> Self:
        if self.enabled and not (self.target_modules or self.match_all_linear):
            raise ValueError("no layer is adapted; set target_modules, or match_all_linear=true")
        if self.dropout and self.adapts_experts:
            raise ValueError(
                f"dropout={self.dropout} does not work on routed experts; set it to 0, or take "
                "them out of target_modules"
            )
        return self


class RouterReplayConfig(Feature):
    """The `policy.router_replay` section makes the trainer route as the generator did."""

    enabled: bool = False
    """If true, GRPO trains each token of a mixture of experts on the experts that the generator
    chose for it.
    """


class RefusedPartsConfig(Section):
    """The `refuse_models_with` section holds refusals that must wait until the model is known."""

    experts: Name | None = None
    """If this is set, a mixture of experts is refused, with this reason. Loading a
    [Megatron recipe](../start/from-nemo-rl.md#megatron-recipes) may set it.
    """
    router_bias: Name | None = None
    """If this is set, a model whose routers have a bias is refused, with this reason."""


class DTensorConfig(Section):
    """The `policy.dtensor_cfg` section says how the model is split over the policy workers."""

    dp_replicate_size: Count = 1
    """The workers hold this many copies of the model, each sharded by FSDP (HSDP). It must divide
    the number of policy workers.
    """
    activation_checkpointing: bool = False
    """If true, each block is recomputed in the backward pass, which saves memory and costs time."""
    cpu_offload: bool = False
    """If true, weights, gradients and optimizer state are kept in host memory."""
    env_vars: Variables = {}
    """These environment variables are set in the policy workers."""
    tensor_parallel_size: Count = 1
    """This many ranks split each layer's attention heads and MLP width, and the vocabulary."""
    sequence_parallel: bool = False
    """If true, the tensor-parallel ranks also split the tokens between layers, which saves
    activation memory.
    """
    async_tensor_parallel: bool = False
    """If true, the collectives around attention and MLPs overlap with their matmuls. It needs
    `sequence_parallel`, and each tensor-parallel group on one node.
    """
    context_parallel_size: Count = 1
    """This many ranks split the tokens of each micro-batch."""
    expert_parallel_size: Count = 1
    """This many ranks split each layer's experts. EP reuses the ranks of the other axes, so it
    needs no further GPUs.
    """
    pipeline_parallel_size: Count = 1
    """The blocks are divided among this many pipeline stages, each with an equal share of the
    workers. The other axes split each stage.
    """
    virtual_pipeline_parallel_size: Count = 1
    """Each stage holds this many separate runs of blocks. More than one shortens the time for which
    stages wait for each other, and sends that many times as many messages.
    """
    lora_cfg: LoraConfig = LoraConfig()


class TokenBudgetConfig(Feature):
    """This section sets the size of micro-batches in tokens.

    It is `policy.dynamic_batching`, and the base of `policy.sequence_packing`.
    """

    enabled: bool = False
    """If true, this section sets the size of micro-batches, in place of `sequence_packing`. Samples
    are packed either way.
    """
    train_mb_tokens: Count | Literal["auto"] = "auto"
    """A training micro-batch has at most this many tokens. `auto` sizes it from the free GPU
    memory, or on a CPU from `policy.train_micro_batch_size`.
    """
    logprob_mb_tokens: Count | Literal["auto"] = "auto"
    """A micro-batch that needs no gradient has at most this many tokens. `auto` sizes it from the
    free GPU memory, or on a CPU from `policy.logprob_batch_size`.
    """


class SequencePackingConfig(TokenBudgetConfig):
    """The `policy.sequence_packing` section sets the token budget, and is enabled by default."""

    enabled: bool = True
    """If true, this section sets the size of micro-batches, unless `dynamic_batching` is enabled.
    Samples are packed either way.
    """


class OptimizerConfig(Section):
    """The `policy.optimizer` section names the optimizer and its arguments."""

    name: Name = "torch.optim.AdamW"
    """This is the dotted name of the optimizer's class, or [`muon`](../guides/muon.md)."""
    kwargs: dict[str, Any] = {
        "lr": _DEFAULT_LR,
        "weight_decay": 0.01,
        "betas": [0.9, 0.999],
        "eps": 1e-8,
    }
    """These arguments are passed to the optimizer. They replace the whole default, except that a
    missing `lr` is 5e-6.
    """
    decay_norms_and_biases: bool = True
    """If false, weight decay leaves out biases and every weight of one dimension, as in Megatron.
    `muon` does not read this.
    """

    @field_validator("kwargs")
    @classmethod
    def _default_rate(cls, kwargs: dict[str, Any]) -> dict[str, Any]:
        return {"lr": _DEFAULT_LR} | kwargs


class SchedulerEntry(Section):
    """This is one entry of `policy.scheduler`.

    An entry is a learning-rate scheduler, with `name` and `kwargs`. If there are several, a last
    entry holds only `milestones`, the steps at which each next scheduler takes over.
    """

    name: Name | None = None
    kwargs: dict[str, Any] = {}
    milestones: list[Count] | None = None


class PolicyConfig(Section):
    """The `policy` section names the model, and says how it is trained and sampled."""

    samples_per_row: ClassVar[int] = 1
    """A row of the data gives this many samples, which must be in one micro-batch."""
    head: ClassVar[Literal["tokens", "reward", "value"]] = "tokens"
    """The model predicts this. A reward or a value comes from a score head."""

    model_name: Name
    """Training starts from this model: a hub name or a folder with safetensors weights, or a
    checkpoint's step folder.
    """
    init: Literal["pretrained", "random"] = "pretrained"
    """`pretrained` loads the model's weights. `random` draws new ones from the run's seed, and
    needs only the model's config and tokenizer. It is refused with a checkpoint's step folder.
    """
    hf_config_overrides: dict[str, Any] = {}
    """These values replace those in the model's `config.json`."""
    train_global_batch_size: Count = 512
    """One optimizer update trains on this many samples. In GRPO, it must divide the number of
    samples in a step.
    """
    train_micro_batch_size: Count = 4
    """A training micro-batch has room for this many samples of full length. This applies only if
    `train_mb_tokens` is `auto` on a CPU, or if neither `sequence_packing` nor `dynamic_batching` is
    enabled.
    """
    logprob_batch_size: Count | None = None
    """This replaces `train_micro_batch_size` in passes that need no gradient, unless it is null."""
    max_total_sequence_length: Count = 512
    """A sample has at most this many tokens, counting both prompt and response."""
    precision: Literal["auto", Precision] = "bfloat16"
    """The trainer computes in `bfloat16` or `float32`. `auto` chooses `bfloat16` on a GPU and
    `float32` on a CPU. The master weights are always float32.
    """
    logprob_chunk_size: Count | None = None
    """Logits are computed for this many tokens at a time, which bounds their memory. With null, the
    trainer chooses, and may use more memory to be faster.
    """
    max_grad_norm: Positive | None = 1.0
    """The gradient is clipped to this norm. With null, it is not clipped."""
    router_aux_loss_coef: NonNegative = 0.0
    """This weights a mixture of experts' auxiliary load-balancing loss. Only SFT allows it."""
    router_bias_update_rate: NonNegative | None = None
    """After each update, a router's bias moves this far toward the experts that got too few tokens.
    Only SFT without LoRA allows it. Null means 0.001 in SFT with `init=random`, and otherwise 0.
    """
    freeze_moe_router: bool = False
    """If true, the routers of a mixture of experts are not trained. `muon` does not allow it."""
    freeze_vision_tower: bool = True
    """If true, a multimodal model's vision tower and projector are not trained."""
    train_mtp_head: bool = False
    """If true, the model's [multi-token prediction head](../guides/speculation.md#train-the-head)
    learns beside it, and changes nothing that the model learns.
    """
    scheduler: list[SchedulerEntry] | None = None
    """This is the learning-rate schedule: one `{name, kwargs}`, or a list of them that ends with
    `{milestones}`. It advances once a step. With null, the rate is constant.
    """
    cuda_graph_scope: list[GraphScope] = []
    """These parts of each block run as CUDA graphs: any of `attn`, `moe_router` and
    `moe_preprocess`.
    """
    backend: BackendConfig = BackendConfig()
    fp8_cfg: FP8Config = FP8Config()
    router_replay: RouterReplayConfig = RouterReplayConfig()
    refuse_models_with: RefusedPartsConfig = RefusedPartsConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    tokenizer: TokenizerConfig = TokenizerConfig()
    dtensor_cfg: DTensorConfig = DTensorConfig()
    sequence_packing: SequencePackingConfig = SequencePackingConfig()
    dynamic_batching: TokenBudgetConfig = TokenBudgetConfig()
    generation: GenerationConfig = GenerationConfig()

    @property
    def layout(self) -> Layout:
        axes = self.dtensor_cfg.model_dump(exclude={"env_vars", "lora_cfg"})
        return Layout(
            **axes,
            precision=self.precision,
            max_length=self.max_total_sequence_length,
            dispatcher="fused" if self.backend.dispatcher == "fused" else "all_to_all",
            dispatcher_num_sms=self.backend.dispatcher_num_sms,
        )

    @property
    def max_row_tokens(self) -> int:
        """The smallest micro-batch must have room for this many tokens."""
        return self.samples_per_row * self.max_total_sequence_length

    @property
    def engine_length(self) -> int:
        """An engine accepts samples of up to this many tokens."""
        return self.generation.vllm_cfg.max_model_len or self.max_total_sequence_length

    @property
    def engine_precision(self) -> str:
        return self.generation.vllm_cfg.precision or self.precision

    @property
    def token_budgets(self) -> TokenBudgetConfig | None:
        """This is the section that sets the size of micro-batches, if one is enabled.

        If `dynamic_batching` and `sequence_packing` are both enabled, it is `dynamic_batching`.
        """
        sections = (self.dynamic_batching, self.sequence_packing)
        return next((section for section in sections if section.enabled), None)

    @property
    def transformer_engine_keys(self) -> list[str]:
        """These are the config's settings that need Transformer Engine, as `key=value`."""
        keys = [f"backend.{name}=te" for name, value in self.backend if value == "te"]
        if self.fp8_cfg.is_native:
            keys.append("fp8_cfg.enabled=true")
        return keys

    @field_validator("cuda_graph_scope", mode="before")
    @classmethod
    def _as_scopes(cls, value: Any) -> Any:
        if value is None:
            return []
        return [value] if isinstance(value, str) else value

    @field_validator("scheduler", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        if not value:
            return None
        return [value] if isinstance(value, dict) else value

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
        need_bfloat16 = self.transformer_engine_keys
        if "attn" in self.cuda_graph_scope:
            need_bfloat16.append("cuda_graph_scope=attn")
        if need_bfloat16 and self.precision == "float32":
            raise ValueError(f"{need_bfloat16[0]} needs precision=bfloat16")
        return self

    @model_validator(mode="after")
    def _async_tp_combines(self) -> Self:
        others = {
            "fp8_cfg.enabled=true": self.fp8_cfg.enabled,
            "backend.linear=te": self.backend.linear == "te",
            "cuda_graph_scope=attn": "attn" in self.cuda_graph_scope,
        }
        clashing = [key for key, is_set in others.items() if is_set]
        if self.layout.overlaps_tp and clashing:
            raise ValueError(
                "dtensor_cfg.async_tensor_parallel=true runs the linear layers as torch's fused "
                f"operations, so it cannot be combined with {' or '.join(clashing)}; turn one of "
                "them off"
            )
        return self

    @model_validator(mode="after")
    def _routers_can_be_frozen(self) -> Self:
        if self.freeze_moe_router and self.optimizer.name == MUON:
            raise ValueError("muon cannot leave the routers out; set freeze_moe_router=false")
        return self

    @model_validator(mode="after")
    def _lora_combines(self) -> Self:
        lora = self.dtensor_cfg.lora_cfg
        if not lora.enabled:
            return self
        if self.init == "random":
            raise ValueError(
                "LoRA would freeze the random weights of init=random; set init=pretrained, or "
                "dtensor_cfg.lora_cfg.enabled=false"
            )
        if self.train_mtp_head:
            raise ValueError("LoRA trains only its adapters; set train_mtp_head=false")
        if self.router_bias_update_rate:
            raise ValueError("LoRA trains only its adapters; set router_bias_update_rate=0")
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
        length, key = self.max_total_sequence_length, "generation.vllm_cfg.max_model_len"
        limits: dict[str, tuple[object, int]] = {key: (self.generation.vllm_cfg.max_model_len, 1)}
        if budgets := self.token_budgets:
            for key, budget in budgets.model_dump(exclude={"enabled"}).items():
                limits[key] = budget, self.samples_per_row
        for key, (limit, samples) in limits.items():
            if isinstance(limit, int) and limit < samples * length:
                held = "a sample" if samples == 1 else f"a row's {samples} samples"
                raise ValueError(
                    f"{key}={limit} cannot hold {held} of max_total_sequence_length={length} "
                    "tokens; raise the first or lower the second"
                )
        return self
