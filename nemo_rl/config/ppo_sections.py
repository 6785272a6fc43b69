"""This module defines the `ppo` and `value_loss_fn` sections."""

from typing import Annotated, Literal

from pydantic import Field

from nemo_rl.config.policy_gradient import AsyncConfig, PolicyGradientConfig
from nemo_rl.config.section import Count, Natural, NonNegative, Positive, Section

_Fraction = Annotated[NonNegative, Field(le=1)]


class GAEConfig(Section):
    """The `ppo.adv_estimator` section says how rewards and values become advantages."""

    name: Literal["gae"] = "gae"
    """PPO has one estimator, which is generalized advantage estimation."""
    gae_gamma: _Fraction = 1.0
    """A reward is discounted by this for each sampled token that comes before it."""
    gae_lambda: _Fraction = 0.95
    """At 1, an advantage is the reward less the critic's value. Lower values rely more on the
    critic's later values, which gives less noise and more bias.
    """
    gae_lambda_value: _Fraction | None = None
    """If this is set, it replaces `gae_lambda` in the returns that the critic learns."""
    gae_lambda_policy: _Fraction | None = None
    """If this is set, it replaces `gae_lambda` in the advantages that the policy learns from."""
    length_adaptive_alpha: NonNegative = 0.0
    """Above 0, the policy's lambda for an episode of `n` sampled tokens is
    `1 - 1 / max(1, alpha * n)`, whatever the other keys say.
    """
    normalize_advantages: bool = True
    """If true, a step's advantages are shifted and scaled to mean 0 and variance 1."""

    @property
    def value_lambda(self) -> float:
        return self.gae_lambda if self.gae_lambda_value is None else self.gae_lambda_value

    @property
    def policy_lambda(self) -> float:
        return self.gae_lambda if self.gae_lambda_policy is None else self.gae_lambda_policy


class PPOConfig(PolicyGradientConfig):
    """The `ppo` section says what a step samples, and how the two models learn from it."""

    num_generations_per_prompt: Count = 16
    """Each prompt gets this many responses. One is enough, since the critic is the baseline."""
    ppo_epochs: Count = 4
    """The policy and the critic each pass this many times over a step's samples."""
    policy_training_start_step: Natural = 0
    """For this many steps only the critic is trained. The policy's learning-rate schedule begins
    after them.
    """
    adv_estimator: GAEConfig = GAEConfig()
    async_ppo: AsyncConfig = AsyncConfig()

    @property
    def asynchrony(self) -> AsyncConfig:
        return self.async_ppo


class ValueLossConfig(Section):
    """The `value_loss_fn` section sets the critic's loss."""

    scale: Positive = 0.4
    """The critic's loss is half its squared error, times this."""
    cliprange: Positive | None = 0.2
    """Within a step, a value gains nothing by moving further than this. With null, there is no
    such limit.
    """
