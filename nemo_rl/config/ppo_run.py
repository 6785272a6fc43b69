"""This module defines the config of a PPO run, and the rules that span its sections."""

from pathlib import Path
from typing import Self

from pydantic import model_validator

from nemo_rl.config.base_run import SideModelConfig
from nemo_rl.config.common_sections import CheckpointingConfig
from nemo_rl.config.data import NO_REWARD
from nemo_rl.config.policy_gradient_run import PolicyGradientRun
from nemo_rl.config.ppo_sections import PPOConfig, ValueLossConfig
from nemo_rl.config.section import Folder
from nemo_rl.config.value import CriticConfig, ValueConfig


class PPOCheckpointingConfig(CheckpointingConfig):
    """This is the `checkpointing` section with the defaults for PPO."""

    checkpoint_dir: Folder = Path("results/ppo")
    """Checkpoints go into this folder, with one subfolder for each saved step."""


class PPORun(PolicyGradientRun):
    """This is the whole config of `nemo-rl ppo`."""

    algorithm = "ppo"

    ppo: PPOConfig = PPOConfig()
    value: ValueConfig = ValueConfig()
    value_loss_fn: ValueLossConfig = ValueLossConfig()
    checkpointing: PPOCheckpointingConfig = PPOCheckpointingConfig()

    @property
    def critic(self) -> CriticConfig:
        return self.value.beside(self.policy)

    @property
    def side_models(self) -> dict[str, SideModelConfig]:
        return {"value": SideModelConfig(self.critic, is_trained=True)}

    @property
    def compares_groups(self) -> bool:
        return True

    @property
    def epochs_per_step(self) -> int:
        return self.ppo.ppo_epochs

    def policy_steps_by(self, step: int) -> int:
        return max(step - self.ppo.policy_training_start_step, 0)

    def _other_idle_keys(self) -> dict[str, bool]:
        estimator, axes = self.ppo.adv_estimator, self.value.dtensor_cfg
        return super()._other_idle_keys() | {
            "ppo.adv_estimator.gae_lambda_policy": (
                estimator.gae_lambda_policy is not None and estimator.length_adaptive_alpha > 0
            ),
            "value.dtensor_cfg.env_vars": bool(axes and axes.env_vars),
        }

    @model_validator(mode="after")
    def _has_rewards(self) -> Self:
        if NO_REWARD in self.data.env_names:
            raise ValueError(
                f"env_name={NO_REWARD} scores nothing, and PPO needs rewards; name an environment, "
                "such as data.default.env_name=math"
            )
        return self

    @model_validator(mode="after")
    def _critic_can_train(self) -> Self:
        critic, samples = self.critic, self.ppo.samples_per_step
        if samples % critic.train_global_batch_size:
            raise ValueError(
                f"value.train_global_batch_size={critic.train_global_batch_size} does not divide "
                f"the {samples} samples of a step; use {samples} or a divisor"
            )
        lora = critic.dtensor_cfg.lora_cfg
        if lora.enabled and lora.dropout:
            raise ValueError(
                f"value.dtensor_cfg.lora_cfg.dropout={lora.dropout} would move values past "
                "value_loss_fn.cliprange by chance; set it to 0"
            )
        return self
