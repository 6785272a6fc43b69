"""This module defines the keys that the `grpo` and `ppo` sections have in common."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from nemo_rl.config.rollout_run import RolloutConfig
from nemo_rl.config.section import Count, Feature, Natural, NonNegative, Number, Positive


class RewardShapingConfig(Feature):
    """The `reward_shaping` section penalizes long responses, as DAPO does."""

    enabled: bool = False
    """If true, long responses lose reward, unless `stop_properly_penalty_coef` replaces that rule.
    """
    overlong_buffer_length: Count = 128
    """The penalty starts this many tokens before `max_response_length`, and grows linearly from 0.
    """
    overlong_buffer_penalty: NonNegative = 1.0
    """A response of `max_response_length` tokens loses this much reward, and a longer one more."""
    max_response_length: Count | None = None
    """A response gets the full penalty at this many sampled tokens, counted over all turns. With
    null, that is the length at which a limit would first cut the sample off.
    """
    stop_properly_penalty_coef: Annotated[NonNegative, Field(le=1)] | None = None
    """If this is set, a truncated sample loses `(1 - coef) * abs(reward)`, and there is no penalty
    by length. So a positive reward is multiplied by this number, and a negative one falls further.
    """


class RewardScalingConfig(Feature):
    """The `reward_scaling` section maps rewards from one range to another."""

    enabled: bool = False
    """If true, each reward is clipped to the source range, and then mapped linearly onto the target
    range.
    """
    source_min: Number = 0.0
    """A reward at or below this becomes `target_min`."""
    source_max: Number = 1.0
    """A reward at or above this becomes `target_max`."""
    target_min: Number = 0.0
    """This is the lowest reward after scaling."""
    target_max: Number = 1.0
    """This is the highest reward after scaling."""

    @model_validator(mode="after")
    def _ranges_rise(self) -> Self:
        for kind in ("source", "target"):
            low, high = getattr(self, f"{kind}_min"), getattr(self, f"{kind}_max")
            if low >= high:
                raise ValueError(f"{kind}_min={low} must be below {kind}_max={high}")
        return self


class AsyncConfig(Feature):
    """The section `async_grpo` or `async_ppo` lets generation run ahead of training."""

    enabled: bool = False
    """If true, the rollouts of later steps are generated while the policy trains."""
    max_trajectory_age_steps: Natural = 1
    """The policy takes at most this many steps between the start of a rollout and the step that
    trains on it.
    """
    in_flight_weight_updates: bool = False
    """If true, a weight sync does not wait for running rollouts, which go on under the new weights.
    """

    @property
    def max_age(self) -> int:
        """This is the age limit in force, which is 0 for a synchronous run."""
        return self.max_trajectory_age_steps if self.enabled else 0


class PolicyGradientConfig(RolloutConfig):
    """These keys say which samples a step learns from, and what their rewards are."""

    seq_logprob_error_threshold: Positive | None = None
    """A sample is left out of the loss if its own `token_mult_prob_error` is above this. With null,
    none is.
    """
    use_dynamic_sampling: bool = False
    """If true, a group whose rewards are all equal, before any penalty for length, is dropped, and
    more prompts are drawn until the step is full.
    """
    dynamic_sampling_max_gen_batches: Count = 10
    """With dynamic sampling, the run stops if this many draws of prompts do not fill a step."""
    batch_multiplier: Positive = 1.0
    """With dynamic sampling, each draw has this many times `num_prompts_per_step` prompts."""
    overlong_filtering: bool = False
    """If true, truncated samples are left out of the loss. In GRPO, they still count in their
    group's baseline.
    """
    reward_shaping: RewardShapingConfig = RewardShapingConfig()
    reward_scaling: RewardScalingConfig = RewardScalingConfig()

    @property
    def asynchrony(self) -> AsyncConfig:
        """This is the section that lets generation run ahead, under the algorithm's own name."""
        raise NotImplementedError

    @property
    def prompts_per_draw(self) -> int:
        """One draw has this many prompts."""
        multiplier = self.batch_multiplier if self.use_dynamic_sampling else 1
        return max(round(self.num_prompts_per_step * multiplier), 1)

    @model_validator(mode="after")
    def _groups_can_differ(self) -> Self:
        if self.use_dynamic_sampling and self.num_generations_per_prompt < 2:
            raise ValueError(
                "num_generations_per_prompt=1 leaves a sample nothing to be compared with, so "
                "use_dynamic_sampling would drop every group; use 2 or more"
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
