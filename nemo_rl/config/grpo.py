"""The `grpo` and `loss_fn` sections."""

from typing import Annotated, Literal, Self

from pydantic import model_validator

from nemo_rl.config.run import ScheduleConfig
from nemo_rl.config.section import Count, Natural, NonNegative, Number, Positive, Section, only


class RewardShapingConfig(Section):
    enabled: Annotated[bool, only(False, "reward shaping")] = False
    overlong_buffer_length: Count = 128
    overlong_buffer_penalty: NonNegative = 1.0
    max_response_length: Count | None = None
    stop_properly_penalty_coef: NonNegative | None = None


class RewardScalingConfig(Section):
    enabled: Annotated[bool, only(False, "reward scaling")] = False
    source_min: Number = 0.0
    source_max: Number = 1.0
    target_min: Number = 0.0
    target_max: Number = 1.0


class AsyncConfig(Section):
    enabled: Annotated[bool, only(False, "asynchronous GRPO")] = False
    max_trajectory_age_steps: Natural = 1
    in_flight_weight_updates: bool = False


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
    """Lower bound on advantages."""
    advantage_clip_high: Number | None = None
    """Upper bound on advantages."""
    max_val_samples: Count | None = 256
    """Validate on this many prompts at most; null uses all."""
    val_batch_size: Count = 256
    """Validation prompts generated at once."""
    seq_logprob_error_threshold: Positive | None = None
    """Leave a sample out of the loss when its own token_mult_prob_error is above this."""
    max_gen_kl_error: Positive | None = 0.1
    """Stop the run when train/gen_kl_error is above this; null never stops."""
    max_rollout_turns: Annotated[Count, only(1, "a rollout of several turns")] = 1
    use_dynamic_sampling: Annotated[bool, only(False, "dynamic sampling")] = False
    dynamic_sampling_max_gen_batches: Count = 10
    batch_multiplier: Annotated[Positive, only(1, "dynamic sampling")] = 1.0
    overlong_filtering: Annotated[bool, only(False, "overlong filtering")] = False
    reward_shaping: RewardShapingConfig = RewardShapingConfig()
    reward_scaling: RewardScalingConfig = RewardScalingConfig()
    async_grpo: AsyncConfig = AsyncConfig()

    @property
    def samples_per_step(self) -> int:
        return self.num_prompts_per_step * self.num_generations_per_prompt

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
        return self


_Truncated = only(None, "truncated importance sampling")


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
    ratio_clip_c: Annotated[Positive | None, only(None, "dual clipping")] = None
    sequence_level_importance_ratios: Annotated[bool, only(False, "GSPO")] = False
    use_cispo: Annotated[bool, only(False, "CISPO")] = False
    truncated_importance_sampling_type: Annotated[str | None, _Truncated] = None
    truncated_importance_sampling_ratio: Annotated[Positive | None, _Truncated] = None
    truncated_importance_sampling_ratio_min: Annotated[NonNegative | None, _Truncated] = None
