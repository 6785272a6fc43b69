"""The `policy.generation` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from nemo_rl.config.section import (
    Count,
    Name,
    Natural,
    NonNegative,
    Positive,
    Section,
    Variables,
    unsupported_unless,
)

Fraction = Annotated[Positive, Field(le=1)]
TopK = Annotated[int, Field(ge=-1)]
Precision = Literal["bfloat16", "float32"]


class VllmConfig(Section):
    tensor_parallel_size: Count = 1
    """Devices for each vLLM replica, all on one node."""
    gpu_memory_utilization: Fraction = 0.6
    """Largest share of each GPU that vLLM holds while it is awake."""
    engines_per_gpu: Count | Literal["auto"] = "auto"
    """Engines that share each GPU. For a small model, auto starts several if cores allow."""
    max_model_len: Count | None = None
    """vLLM's limit on prompt plus response; null takes max_total_sequence_length."""
    enforce_eager: bool = False
    """Skip compilation and CUDA graphs: a faster start and slower rollouts."""
    precision: Literal[Precision, "fp8"] | None = None
    """What vLLM computes in; null takes the policy's. fp8 is quantised again at each sync."""
    kv_cache_dtype: Name = "auto"
    """Passed to vLLM."""
    env_vars: Variables = {}
    """Environment variables for the generation actors."""
    async_engine: bool = False
    """Either value gives the same engine, which returns groups as they finish."""
    pipeline_parallel_size: Annotated[Count, unsupported_unless(1, "pipeline parallelism")] = 1
    expert_parallel_size: Annotated[Count, unsupported_unless(1, "expert parallelism")] = 1

    @field_validator("precision", mode="before")
    @classmethod
    def _auto_is_the_policys(cls, value: Any) -> Any:
        """Recipes write ${policy.precision} here, and that may be `auto`."""
        return None if value == "auto" else value

    @model_validator(mode="after")
    def _cache_scales_are_known(self) -> Self:
        # vLLM 0.26 would take them from the dummy weights that it starts on.
        if self.precision == "fp8" and self.kv_cache_dtype.startswith("fp8"):
            raise ValueError("precision=fp8 cannot have a cache in FP8; set kv_cache_dtype=auto")
        return self


class GenerationResources(Section):
    gpus_per_node: Count | None = None
    """When not colocated: devices on each node that generate."""
    num_nodes: Count | None = None
    """When not colocated: nodes that generate. May stay null on one node."""


class ColocationConfig(Section):
    enabled: bool = True
    """Generation and training take turns on the same devices."""
    always_sleep: bool = False
    """Free the engines' memory during training, even if it seems that both would fit."""
    resources: GenerationResources = GenerationResources()


class GenerationConfig(Section):
    backend: Literal["auto", "vllm", "transformers"] = "auto"
    """vllm, transformers, or auto: vLLM on a GPU and transformers on a CPU."""
    max_new_tokens: Count | None = None
    """Longest response. It also ends at max_total_sequence_length."""
    temperature: Annotated[Positive, Field(ge=0.01)] = 1.0
    """Divides the logits, in the generator and the trainer alike."""
    top_p: Fraction = 1.0
    """Sample from the likeliest tokens that hold this much probability."""
    top_k: TopK | None = None
    """Sample from this many tokens at most; null, 0 and -1 mean all."""
    val_temperature: NonNegative | None = None
    """For validation; 0 is greedy, and null takes temperature."""
    val_top_p: Fraction | None = None
    """For validation; null takes top_p."""
    val_top_k: TopK | None = None
    """For validation; null takes top_k."""
    stop_token_ids: list[Natural] | None = None
    """Tokens that end a response; null takes all of the model's end tokens."""
    stop_strings: list[Name] | None = None
    """Texts that end a response, and stay in it."""
    vllm_kwargs: dict[str, Any] = {}
    """Further engine arguments for vLLM."""
    vllm_cfg: VllmConfig = VllmConfig()
    colocated: ColocationConfig = ColocationConfig()
