"""The `grpo` and `loss_fn` sections."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from nemo_rl.config.run import ScheduleConfig
from nemo_rl.config.section import Count, Feature, Natural, NonNegative, Number, Positive, Section


class RewardShapingConfig(Feature):
    enabled: bool = False
    """Lower the reward of long responses."""
    overlong_buffer_length: Count = 128
    """The penalty grows over this many tokens before max_response_length."""
    overlong_buffer_penalty: NonNegative = 1.0
    """The penalty at max_response_length."""
    max_response_length: Count | None = None
    """In sampled tokens, over all turns; null is where a limit would first cut each sample off."""
    stop_properly_penalty_coef: Annotated[NonNegative, Field(le=1)] | None = None
    """If set, there is no penalty by length, and a truncated sample's reward is times this."""


class RewardScalingConfig(Feature):
    enabled: bool = False
    """Clip each reward to the source range, and map that linearly to the target range."""
    source_min: Number = 0.0
    """The low end of the source range."""
    source_max: Number = 1.0
    """Its high end."""
    target_min: Number = 0.0
    """The low end of the target range."""
    target_max: Number = 1.0
    """Its high end."""

    @model_validator(mode="after")
    def _ranges_rise(self) -> Self:
        for kind in ("source", "target"):
            low, high = getattr(self, f"{kind}_min"), getattr(self, f"{kind}_max")
            if low >= high:
                raise ValueError(f"{kind}_min={low} must be below {kind}_max={high}")
        return self


class AsyncConfig(Feature):
    enabled: bool = False
    """Generate later steps' rollouts while the policy trains."""
    max_trajectory_age_steps: Natural = 1
    """The most steps that the policy may take between a sample's start and its use."""
    in_flight_weight_updates: bool = False
    """Sync in the middle of rollouts, which go on under the new weights."""

    @property
    def max_age(self) -> int:
        return self.max_trajectory_age_steps if self.enabled else 0


class GRPOConfig(ScheduleConfig):
    num_prompts_per_step: Count = 32
    """Prompts drawn for each step."""
    num_generations_per_prompt: Count = 16
    """Samples in each prompt's group; at least 2."""
    normalize_rewards: bool = True
    """Divide advantages by the group's standard deviation."""
    use_leave_one_out_baseline: bool = True
    """Leave each sample out of its own baseline."""
    advantage_clip_low: Number | None = None
    """Lower bound on advantages; null is -2 sqrt(group size) with normalize_rewards, else none."""
    advantage_clip_high: Number | None = None
    """Upper bound on advantages; null is 2 sqrt(group size) with normalize_rewards, else none."""
    max_val_samples: Count | None = 256
    """Validate on this many prompts at most; null uses all."""
    val_batch_size: Count = 256
    """Validation prompts generated at once."""
    seq_logprob_error_threshold: Positive | None = None
    """Leave a sample out of the loss when its own token_mult_prob_error is above this."""
    max_gen_kl_error: Positive | None = 0.1
    """Stop the run when train/gen_kl_error is above this; null never stops."""
    max_rollout_turns: Count = 1
    """The most replies in a conversation with an environment."""
    use_dynamic_sampling: bool = False
    """Drop each group whose rewards are all equal, and draw more until the step is full."""
    dynamic_sampling_max_gen_batches: Count = 10
    """The run stops if this many draws do not fill a step."""
    batch_multiplier: Positive = 1.0
    """With dynamic sampling, a draw has this many times num_prompts_per_step."""
    overlong_filtering: bool = False
    """Leave truncated samples out of the loss. They still count in their group's baseline."""
    reward_shaping: RewardShapingConfig = RewardShapingConfig()
    reward_scaling: RewardScalingConfig = RewardScalingConfig()
    async_grpo: AsyncConfig = AsyncConfig()

    @property
    def samples_per_step(self) -> int:
        return self.num_prompts_per_step * self.num_generations_per_prompt

    @property
    def prompts_per_draw(self) -> int:
        multiplier = self.batch_multiplier if self.use_dynamic_sampling else 1
        return max(round(self.num_prompts_per_step * multiplier), 1)

    @property
    def validates(self) -> bool:
        return self.val_period > 0 or self.val_at_start or self.val_at_end

    @model_validator(mode="after")
    def _can_learn(self) -> Self:
        if self.num_generations_per_prompt < 2:
            raise ValueError(
                "num_generations_per_prompt=1 leaves a sample nothing to be compared with; "
                "use 2 or more"
            )
        low, high = self.advantage_clip_low, self.advantage_clip_high
        if low is not None and high is not None and low >= high:
            raise ValueError(f"advantage_clip_low={low} must be below advantage_clip_high={high}")
        if low is not None and low > 0:
            raise ValueError(
                f"advantage_clip_low={low} would reinforce every sample, even the worst of its "
                f"group; use 0 or less, such as {-low}"
            )
        if high is not None and high < 0:
            raise ValueError(
                f"advantage_clip_high={high} would penalize every sample, even the best of its "
                f"group; use 0 or more, such as {-high}"
            )
        return self

    @model_validator(mode="after")
    def _draws_can_fill_a_step(self) -> Self:
        draws = self.dynamic_sampling_max_gen_batches
        if draws * self.prompts_per_draw < self.num_prompts_per_step:
            raise ValueError(
                f"dynamic_sampling_max_gen_batches={draws} draws of {self.prompts_per_draw} cannot "
                f"fill num_prompts_per_step={self.num_prompts_per_step}; raise batch_multiplier"
            )
        return self


class LossConfig(Section):
    reference_policy_kl_penalty: NonNegative = 0.01
    """Weight of the KL term. At 0 no reference model is loaded."""
    reference_policy_kl_type: Literal["k1", "k2", "k3"] = "k3"
    """The KL estimator: k1, k2 or k3."""
    kl_input_clamp_value: Positive | None = 20.0
    """Bound on the log-ratio that enters the KL estimator."""
    kl_output_clamp_value: Positive | None = 10.0
    """Bound on each token's KL."""
    use_on_policy_kl_approximation: bool = False
    """Weight each token's KL by its probability ratio to the generator."""
    ratio_clip_min: NonNegative = 0.2
    """The ratio is clipped below at 1 minus this."""
    ratio_clip_max: NonNegative = 0.2
    """The ratio is clipped above at 1 plus this."""
    token_level_loss: bool = True
    """Average over all tokens; false averages within each sample, then over samples."""
    force_on_policy_ratio: bool = False
    """Insist on a ratio of exactly 1, by refusing more than one update a step."""
    use_importance_sampling_correction: bool = False
    """Weight each token by the ratio of the trainer's probability to the generator's."""
    ratio_clip_c: Annotated[Number, Field(gt=1)] | None = None
    """Dual clipping: where the advantage is negative, the ratio counts up to this."""
    sequence_level_importance_ratios: bool = False
    """GSPO: one ratio for each sample. It needs token_level_loss=false."""
    use_cispo: bool = False
    """CISPO: the clipped ratio is a weight with no gradient, so that no token loses its own."""
    truncated_importance_sampling_type: Literal["tis", "icepop", "seq-mask-tis"] | None = None
    """What becomes of an importance weight that is out of bounds; null is tis, which clips it."""
    truncated_importance_sampling_ratio: Positive | None = None
    """The upper bound; null truncates nothing."""
    truncated_importance_sampling_ratio_min: NonNegative | None = None
    """The lower bound; null is 0."""

    @property
    def uses_reference(self) -> bool:
        return self.reference_policy_kl_penalty > 0

    @property
    def weights_may_vanish(self) -> bool:
        """A product over a long sample's tokens is near 0, unless it is clipped from below."""
        is_clipped = self.truncated_importance_sampling_type in (None, "tis")
        has_floor = is_clipped and self.truncated_importance_sampling_ratio_min
        by_sample = self.sequence_level_importance_ratios
        return by_sample and self.use_importance_sampling_correction and not has_floor

    @model_validator(mode="after")
    def _objective_is_one_thing(self) -> Self:
        if self.sequence_level_importance_ratios and self.token_level_loss:
            raise ValueError("sequence_level_importance_ratios needs token_level_loss=false")
        if self.use_cispo and self.ratio_clip_c is not None:
            raise ValueError("use_cispo bounds the ratio by itself; set ratio_clip_c=null")
        return self

    @model_validator(mode="after")
    def _truncation_is_complete(self) -> Self:
        key, high = "truncated_importance_sampling", self.truncated_importance_sampling_ratio
        low = self.truncated_importance_sampling_ratio_min
        if high is None:
            if self.truncated_importance_sampling_type or low is not None:
                raise ValueError(f"truncated importance sampling needs {key}_ratio")
        elif not self.use_importance_sampling_correction:
            raise ValueError(f"{key}_ratio needs use_importance_sampling_correction=true")
        elif not (low or 0) <= 1 <= high:
            raise ValueError(
                f"{key}_ratio_min={low} and {key}_ratio={high} must have 1 between them, or they "
                "would truncate tokens on which trainer and generator agree"
            )
        return self
