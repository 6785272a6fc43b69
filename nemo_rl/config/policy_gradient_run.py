"""This module defines what the configs of GRPO and PPO share: both learn from rewards."""

from typing import Literal, Self

from pydantic import model_validator

from nemo_rl.config.base_run import RolloutSizes
from nemo_rl.config.grpo_sections import LossConfig
from nemo_rl.config.policy_gradient import PolicyGradientConfig
from nemo_rl.config.rollout_run import RESOURCES, RolloutRun


class PolicyGradientRun(RolloutRun):
    """A subclass's own section must be a `PolicyGradientConfig`."""

    rankings = (
        "val:accuracy",
        "val:avg_length",
        "train:reward",
        "train:loss",
        "train:grad_norm",
        "train:kl_penalty",
        "train:approx_entropy",
        "train:token_mult_prob_error",
        "train:gen_kl_error",
        "train:truncation_rate",
        "train:mean_gen_tokens_per_sample",
    )

    loss_fn: LossConfig = LossConfig()

    @property
    def rollouts(self) -> PolicyGradientConfig:
        section: PolicyGradientConfig = getattr(self, self.algorithm)
        return section

    @property
    def compares_groups(self) -> bool:
        """It is true if a sample's advantage may depend on the rewards of other groups."""
        raise NotImplementedError

    @property
    def train_while_generating(self) -> bool | Literal["auto"]:
        """This says whether the config asks to train on groups as they finish."""
        return False

    @property
    def epochs_per_step(self) -> int:
        """A step passes over its samples this many times, each with `updates_per_step` updates."""
        return 1

    @property
    def draw_settings(self) -> str:
        if self.rows_per_step == self.rollouts.num_prompts_per_step:
            return super().draw_settings
        multiplier = f"{self.algorithm}.batch_multiplier={self.rollouts.batch_multiplier:g}"
        return f"{super().draw_settings} x {multiplier}"

    @property
    def frozen_models(self) -> tuple[str, ...]:
        return ("reference",) if self.loss_fn.uses_reference else ()

    @property
    def interleaves(self) -> bool:
        return self.rollouts.asynchrony.enabled or super().interleaves

    @property
    def syncs_in_flight(self) -> bool:
        return self.rollouts.asynchrony.in_flight_weight_updates

    @property
    def rollout_sizes(self) -> RolloutSizes:
        draws_ahead = self.rollouts.asynchrony.max_age if self.syncs_in_flight else 0
        return super().rollout_sizes._replace(draws_in_flight=1 + draws_ahead)

    @property
    def warnings(self) -> list[str]:
        warnings = super().warnings
        if self.loss_fn.weights_may_vanish:
            warnings.append(
                "GSPO's importance weight is a product over a sample's tokens, and leaves a long "
                "one almost no gradient. Bound it with tis and "
                "truncated_importance_sampling_ratio_min, and watch train/importance_weight."
            )
        return warnings

    def _other_idle_keys(self) -> dict[str, bool]:
        idle, loss = super()._other_idle_keys(), self.loss_fn
        changed = self.rollouts.model_dump(exclude_defaults=True)
        for name in ("dynamic_sampling_max_gen_batches", "batch_multiplier"):
            is_idle = name in changed and not self.rollouts.use_dynamic_sampling
            idle[f"{self.algorithm}.{name}"] = is_idle
        idle["loss_fn.use_kl_in_reward"] = loss.use_kl_in_reward and not loss.kl_in_reward
        changed = loss.model_dump(exclude_defaults=True)
        for name in ("ratio_clip_min", "ratio_clip_max"):
            idle[f"loss_fn.{name}"] = name in changed and loss.path is not None
        return idle

    @model_validator(mode="after")
    def _fp8_samples_are_corrected(self) -> Self:
        in_fp8 = self.policy.generation.vllm_cfg.precision == "fp8"
        if in_fp8 and not self.loss_fn.use_importance_sampling_correction:
            raise ValueError(
                "policy.generation.vllm_cfg.precision=fp8 samples from a rounded policy, which "
                "would bias the gradient; set loss_fn.use_importance_sampling_correction=true"
            )
        return self

    @model_validator(mode="after")
    def _async_is_usable(self) -> Self:
        asynchrony, key = self.rollouts.asynchrony, f"{self.algorithm}.async_{self.algorithm}"
        if asynchrony.enabled and self.policy.generation.colocated.enabled:
            raise ValueError(
                f"{key} needs devices that only generate; set "
                f"policy.generation.colocated.enabled=false and {RESOURCES}"
            )
        if asynchrony.max_age and not self.loss_fn.use_importance_sampling_correction:
            raise ValueError(
                f"{key} samples from earlier weights, which would bias the gradient; set "
                "loss_fn.use_importance_sampling_correction=true"
            )
        return self

    @model_validator(mode="after")
    def _short_responses_are_not_penalized(self) -> Self:
        shaping, section = self.rollouts.reward_shaping, f"{self.algorithm}.reward_shaping"
        by_length = shaping.enabled and shaping.stop_properly_penalty_coef is None
        length = self.policy.max_total_sequence_length
        reply = self.policy.generation.max_new_tokens
        if shaping.max_response_length:
            longest, key = shaping.max_response_length, f"{section}.max_response_length"
        elif reply and reply < length:
            longest, key = reply, "policy.generation.max_new_tokens"
        else:
            longest, key = length, "policy.max_total_sequence_length"
        if by_length and shaping.overlong_buffer_length > longest:
            raise ValueError(
                f"{section}.overlong_buffer_length={shaping.overlong_buffer_length} is "
                f"more than the {longest} tokens that {key} allows; lower it"
            )
        return self

    @model_validator(mode="after")
    def _ratio_is_on_policy(self) -> Self:
        if self.loss_fn.force_on_policy_ratio and self.epochs_per_step > 1:
            raise ValueError(
                "loss_fn.force_on_policy_ratio needs one update a step; set ppo.ppo_epochs=1"
            )
        if self.loss_fn.force_on_policy_ratio and self.updates_per_step > 1:
            raise ValueError(
                "loss_fn.force_on_policy_ratio needs one update a step; set "
                f"policy.train_global_batch_size={self.rollouts.samples_per_step}"
            )
        return self
