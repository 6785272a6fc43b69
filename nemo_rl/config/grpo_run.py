"""This module defines the config of a GRPO run, and the rules that span its sections."""

from typing import Self

from pydantic import model_validator

from nemo_rl.config.base_run import RolloutSizes, SideModelConfig
from nemo_rl.config.data import NO_REWARD
from nemo_rl.config.grpo_sections import GRPOConfig, LossConfig
from nemo_rl.config.rollout_run import RESOURCES, RolloutRun
from nemo_rl.config.teacher import TeacherConfig


class GRPORun(RolloutRun):
    """This is the whole config of `nemo-rl grpo`."""

    algorithm = "grpo"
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

    grpo: GRPOConfig = GRPOConfig()
    loss_fn: LossConfig = LossConfig()
    teacher: TeacherConfig | None = None

    @property
    def rollouts(self) -> GRPOConfig:
        return self.grpo

    @property
    def draw_settings(self) -> str:
        if self.rows_per_step == self.grpo.num_prompts_per_step:
            return super().draw_settings
        return f"{super().draw_settings} x grpo.batch_multiplier={self.grpo.batch_multiplier:g}"

    @property
    def frozen_models(self) -> tuple[str, ...]:
        return ("reference",) if self.loss_fn.uses_reference else ()

    @property
    def side_models(self) -> dict[str, SideModelConfig]:
        return self.teacher.as_side_model(self.policy) if self.teacher else {}

    @property
    def interleaves(self) -> bool:
        return self.grpo.async_grpo.enabled or super().interleaves

    @property
    def syncs_in_flight(self) -> bool:
        return self.grpo.async_grpo.in_flight_weight_updates

    @property
    def rollout_sizes(self) -> RolloutSizes:
        draws_ahead = self.grpo.async_grpo.max_age if self.syncs_in_flight else 0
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
        idle = super()._other_idle_keys()
        changed = self.grpo.model_dump(exclude_defaults=True)
        for name in ("dynamic_sampling_max_gen_batches", "batch_multiplier"):
            idle[f"grpo.{name}"] = name in changed and not self.grpo.use_dynamic_sampling
        return idle | self._idle_objective_keys() | (self.teacher.idle_keys if self.teacher else {})

    def _idle_objective_keys(self) -> dict[str, bool]:
        estimator, loss = self.grpo.adv_estimator, self.loss_fn
        is_grpo = estimator.uses_group_advantages
        changed = loss.model_dump(exclude_defaults=True)
        idle = {
            "grpo.adv_estimator.minus_baseline": (
                not estimator.minus_baseline and estimator.name != "reinforce_plus_plus"
            ),
            "grpo.adv_estimator.reward_weight": (
                estimator.reward_weight > 0 and estimator.name != "opd"
            ),
            "loss_fn.use_kl_in_reward": loss.use_kl_in_reward and not loss.kl_in_reward,
        }
        for name in ("normalize_rewards", "use_leave_one_out_baseline"):
            idle[f"grpo.{name}"] = not is_grpo and not getattr(self.grpo, name)
            idle[f"grpo.adv_estimator.{name}"] = (
                not is_grpo and getattr(estimator, name) is not None
            )
        for name in ("ratio_clip_min", "ratio_clip_max"):
            idle[f"loss_fn.{name}"] = name in changed and loss.path is not None
        return idle

    @model_validator(mode="after")
    def _kl_reaches_the_reward(self) -> Self:
        if self.loss_fn.use_kl_in_reward and self.grpo.adv_estimator.name != "reinforce_plus_plus":
            raise ValueError(
                "loss_fn.use_kl_in_reward needs a reward for each token; set it to false, or set "
                "grpo.adv_estimator.name=reinforce_plus_plus"
            )
        return self

    @model_validator(mode="after")
    def _has_rewards(self) -> Self:
        grpo, names = self.grpo, self.data.env_names
        needs_some = grpo.adv_estimator.reward_weight or grpo.use_dynamic_sampling
        if NO_REWARD in names and (
            grpo.adv_estimator.name != "opd" or (needs_some and len(names) == 1)
        ):
            raise ValueError(
                f"env_name={NO_REWARD} scores nothing, and this run needs rewards; name an "
                "environment, such as data.default.env_name=math"
            )
        return self

    @model_validator(mode="after")
    def _teacher_is_used(self) -> Self:
        is_opd = self.grpo.adv_estimator.name == "opd"
        if is_opd and not self.teacher:
            raise ValueError("grpo.adv_estimator.name=opd needs a teacher; set teacher.model_name")
        if self.teacher and not is_opd:
            raise ValueError(
                "nothing would learn from the teacher; set grpo.adv_estimator.name=opd, or "
                "teacher=null"
            )
        return self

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
        async_grpo = self.grpo.async_grpo
        if async_grpo.enabled and self.policy.generation.colocated.enabled:
            raise ValueError(
                "grpo.async_grpo needs devices that only generate; set "
                f"policy.generation.colocated.enabled=false and {RESOURCES}"
            )
        if async_grpo.max_age and not self.loss_fn.use_importance_sampling_correction:
            raise ValueError(
                "grpo.async_grpo samples from earlier weights, which would bias the gradient; set "
                "loss_fn.use_importance_sampling_correction=true"
            )
        return self

    @model_validator(mode="after")
    def _short_responses_are_not_penalized(self) -> Self:
        shaping = self.grpo.reward_shaping
        by_length = shaping.enabled and shaping.stop_properly_penalty_coef is None
        length = self.policy.max_total_sequence_length
        reply = self.policy.generation.max_new_tokens
        if shaping.max_response_length:
            longest, key = shaping.max_response_length, "grpo.reward_shaping.max_response_length"
        elif reply and reply < length:
            longest, key = reply, "policy.generation.max_new_tokens"
        else:
            longest, key = length, "policy.max_total_sequence_length"
        if by_length and shaping.overlong_buffer_length > longest:
            raise ValueError(
                f"grpo.reward_shaping.overlong_buffer_length={shaping.overlong_buffer_length} is "
                f"more than the {longest} tokens that {key} allows; lower it"
            )
        return self

    @model_validator(mode="after")
    def _ratio_is_on_policy(self) -> Self:
        if self.loss_fn.force_on_policy_ratio and self.updates_per_step > 1:
            raise ValueError(
                "loss_fn.force_on_policy_ratio needs one update a step; set "
                f"policy.train_global_batch_size={self.grpo.samples_per_step}"
            )
        return self
