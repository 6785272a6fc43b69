"""This module defines the config of a GRPO run, and the rules that span its sections."""

from typing import Literal, Self

from pydantic import model_validator

from nemo_rl.config.base_run import SideModelConfig
from nemo_rl.config.data import NO_REWARD
from nemo_rl.config.grpo_sections import GRPOConfig
from nemo_rl.config.policy_gradient_run import PolicyGradientRun
from nemo_rl.config.teacher import TeacherConfig


class GRPORun(PolicyGradientRun):
    """This is the whole config of `nemo-rl grpo`."""

    algorithm = "grpo"

    grpo: GRPOConfig = GRPOConfig()
    teacher: TeacherConfig | None = None

    @property
    def rollouts(self) -> GRPOConfig:
        return self.grpo

    @property
    def side_models(self) -> dict[str, SideModelConfig]:
        return self.teacher.as_side_model(self.policy) if self.teacher else {}

    @property
    def compares_groups(self) -> bool:
        return self.grpo.adv_estimator.compares_groups

    @property
    def train_while_generating(self) -> bool | Literal["auto"]:
        return self.grpo.train_while_generating

    def _other_idle_keys(self) -> dict[str, bool]:
        idle = super()._other_idle_keys()
        return idle | self._idle_objective_keys() | (self.teacher.idle_keys if self.teacher else {})

    def _idle_objective_keys(self) -> dict[str, bool]:
        estimator = self.grpo.adv_estimator
        is_grpo = estimator.uses_group_advantages
        idle = {
            "grpo.adv_estimator.minus_baseline": (
                not estimator.minus_baseline and estimator.name != "reinforce_plus_plus"
            ),
            "grpo.adv_estimator.reward_weight": (
                estimator.reward_weight > 0 and estimator.name != "opd"
            ),
        }
        for name in ("normalize_rewards", "use_leave_one_out_baseline"):
            idle[f"grpo.{name}"] = not is_grpo and not getattr(self.grpo, name)
            idle[f"grpo.adv_estimator.{name}"] = (
                not is_grpo and getattr(estimator, name) is not None
            )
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
        needs_some = grpo.adv_estimator.reward_weight > 0
        if NO_REWARD in names and (
            grpo.adv_estimator.name != "opd" or (needs_some and len(names) == 1)
        ):
            raise ValueError(
                f"env_name={NO_REWARD} scores nothing, and this run needs rewards; name an "
                "environment, such as data.default.env_name=math"
            )
        trains_unrewarded = any(it.environment == NO_REWARD for it in self.data.train_sources)
        if trains_unrewarded and grpo.use_dynamic_sampling:
            raise ValueError(
                "grpo.use_dynamic_sampling would drop every group of a source that has "
                f"env_name={NO_REWARD}; set it to false, or give that source a reward"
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
