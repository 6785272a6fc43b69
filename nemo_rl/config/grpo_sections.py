"""This module defines the `grpo` and `loss_fn` sections."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from nemo_rl.config.policy_gradient import AsyncConfig, PolicyGradientConfig
from nemo_rl.config.section import (
    Count,
    Name,
    NonNegative,
    Number,
    Positive,
    Section,
)


class AdvantageEstimatorConfig(Section):
    """The `grpo.adv_estimator` section chooses how rewards become advantages."""

    name: Literal["grpo", "reinforce_plus_plus", "opd"] = "grpo"
    """`grpo` compares each reward with its group's. `reinforce_plus_plus` is
    [REINFORCE++](../algorithms/objectives.md#reinforce), which normalizes over the whole step.
    `opd` [distills the `teacher`](../algorithms/distillation.md#on-the-sampled-token).
    """
    reward_weight: NonNegative = 0.0
    """With `opd`, this many times GRPO's advantage is added to the teacher's."""
    minus_baseline: bool = True
    """If true, REINFORCE++ first subtracts the mean reward of each sample's group."""
    normalize_rewards: bool | None = None
    """If this is set, it overrides `grpo.normalize_rewards`."""
    use_leave_one_out_baseline: bool | None = None
    """If this is set, it overrides `grpo.use_leave_one_out_baseline`."""
    path: Name | None = None
    """[Your own function](../guides/own-loss.md#your-own-advantages) gives the advantages, if this
    names it as `path/to/file.py:function` or `module:function`.
    """
    kwargs: dict[str, Any] = {}
    """The function at `path` also gets these keyword arguments."""

    @property
    def compares_groups(self) -> bool:
        """It is true if an advantage may depend on the step's other groups."""
        return self.path is not None or self.name == "reinforce_plus_plus"

    @property
    def needs_peers(self) -> bool:
        """It is true if a sample that is alone in its group is known to get no advantage."""
        is_centered = self.name == "reinforce_plus_plus" and self.minus_baseline
        return self.uses_group_advantages or is_centered

    @property
    def uses_group_advantages(self) -> bool:
        """It is true if GRPO's own advantage is all or a part of the result."""
        return (
            self.reward_weight > 0 if self.name == "opd" else self.name == "grpo" and not self.path
        )

    @property
    def ignores_rewards(self) -> bool:
        return self.name == "opd" and not self.reward_weight

    @model_validator(mode="after")
    def _names_one_estimator(self) -> Self:
        if self.path and self.name != "grpo":
            raise ValueError(f"path and name={self.name} each choose an estimator; remove one")
        if self.kwargs and not self.path:
            raise ValueError("kwargs are for a function of your own; set path=file.py:function")
        return self


class GRPOConfig(PolicyGradientConfig):
    """The `grpo` section says what a step samples, and how rewards become advantages."""

    num_generations_per_prompt: Count = 16
    """Each prompt gets this many responses, which form its group. A group needs at least 2, unless
    `adv_estimator` is your own, REINFORCE++ without its baseline, or `opd` alone.
    """
    normalize_rewards: bool = True
    """If true, advantages are divided by the standard deviation of the group's rewards, unless
    those are all equal. With `use_leave_one_out_baseline`, the sample's own reward is not among
    them.
    """
    use_leave_one_out_baseline: bool = True
    """If true, a sample is compared with the rest of its group, without its own reward."""
    advantage_clip_low: Number | None = None
    """Advantages are clipped from below at this value. With null, the
    [bound](../algorithms/grpo.md) is `-2 sqrt(n)` for a group of `n` samples if `normalize_rewards`
    is true and the estimator is GRPO's, and otherwise there is none.
    """
    advantage_clip_high: Number | None = None
    """Advantages are clipped from above at this value. With null, the bound is `2 sqrt(n)` for a
    group of `n` samples if `normalize_rewards` is true and the estimator is GRPO's, and otherwise
    there is none.
    """
    adv_estimator: AdvantageEstimatorConfig = AdvantageEstimatorConfig()
    train_while_generating: bool | Literal["auto"] = "auto"
    """If true, a step trains on its finished groups while the others generate,
    [wherever that gives the same update](../guides/generation.md#train-while-generating). `auto`
    does so only if generation has devices of its own.
    """
    async_grpo: AsyncConfig = AsyncConfig()

    @property
    def asynchrony(self) -> AsyncConfig:
        return self.async_grpo

    @model_validator(mode="after")
    def _can_learn(self) -> Self:
        if self.num_generations_per_prompt < 2 and self.adv_estimator.needs_peers:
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


class LossConfig(Section):
    """The `loss_fn` section chooses the terms of the policy's loss, in GRPO and in PPO.

    docs/algorithms/grpo.md gives the formulas.
    """

    path: Name | None = None
    """[Your own function](../guides/own-loss.md) takes the place of the clipped loss, if this names
    it as `path/to/file.py:function` or `module:function`.
    """
    kwargs: dict[str, Any] = {}
    """The function at `path` also gets these keyword arguments."""
    entropy_coef: NonNegative = 0.0
    """This many times the policy's [entropy](../algorithms/objectives.md#entropy-bonus) is
    subtracted from each token's loss.
    """
    reference_policy_kl_penalty: NonNegative = 0.01
    """This weights the KL penalty towards the starting model. At 0, no reference model is loaded,
    unless `load_reference` asks for it.
    """
    load_reference: bool = False
    """If true, the reference model is loaded even with no KL penalty, for a loss of your own or for
    the metric `train/kl_penalty`.
    """
    use_kl_in_reward: bool = False
    """If true, the KL penalty is subtracted from the reward at each token, and is no term of the
    loss. In GRPO, this needs `grpo.adv_estimator.name=reinforce_plus_plus`.
    """
    reference_policy_kl_type: Literal["k1", "k2", "k3"] = "k3"
    """The KL penalty uses this estimator: `k1`, `k2` or `k3`."""
    kl_input_clamp_value: Positive | None = 20.0
    """The log-ratio that enters the KL estimator is clamped to plus or minus this. With null, it is
    not clamped.
    """
    kl_output_clamp_value: Positive | None = 10.0
    """Each token's KL term is clamped to plus or minus this. With null, it is not clamped."""
    use_on_policy_kl_approximation: bool = False
    """If true, each token's KL term is weighted by the ratio of its current probability to the
    generator's.
    """
    ratio_clip_min: NonNegative = 0.2
    """The ratio of a token's current probability to its old one is clipped from below at 1 minus
    this.
    """
    ratio_clip_max: NonNegative = 0.2
    """The ratio of a token's current probability to its old one is clipped from above at 1 plus
    this.
    """
    token_level_loss: bool = True
    """If true, the loss is the mean over all valid tokens of an update. If false, it is averaged
    within each sample, and then over the samples.
    """
    force_on_policy_ratio: bool = False
    """If true, a config with more than one update a step is refused, so the probability ratio is
    always exactly 1.
    """
    use_importance_sampling_correction: bool = False
    """If true, each token's policy loss gets an importance weight: the ratio of the trainer's old
    probability to the generator's. With `sequence_level_importance_ratios`, the weight is the
    product of those ratios over the sample.
    """
    ratio_clip_c: Annotated[Number, Field(gt=1)] | None = None
    """Where the advantage is negative, the probability ratio is capped at this value (dual
    clipping). With null, there is no cap.
    """
    sequence_level_importance_ratios: bool = False
    """If true, all tokens of a sample use one probability ratio, as in GSPO. This needs
    `token_level_loss=false`.
    """
    use_cispo: bool = False
    """If true, the clipped ratio is a constant weight on each token's log-probability, as in CISPO,
    so a clipped token keeps its gradient.
    """
    truncated_importance_sampling_type: Literal["tis", "icepop", "seq-mask-tis"] | None = None
    """This says what happens to an importance weight that is out of bounds. `tis` and null clip it,
    and `icepop` sets it to 0. `seq-mask-tis` sets a whole sample's weights to 0 if their geometric
    mean is out of bounds.
    """
    truncated_importance_sampling_ratio: Positive | None = None
    """This is the upper bound on importance weights. With null, no weight is truncated."""
    truncated_importance_sampling_ratio_min: NonNegative | None = None
    """This is the lower bound on importance weights. With null, it is 0."""

    @property
    def uses_reference(self) -> bool:
        """It is true if the run needs the starting model's log-probabilities."""
        return self.reference_policy_kl_penalty > 0 or self.load_reference

    @property
    def kl_in_loss(self) -> float:
        """This is the weight of the loss's KL term."""
        return 0.0 if self.use_kl_in_reward else self.reference_policy_kl_penalty

    @property
    def kl_in_reward(self) -> float:
        """This is the weight of the KL penalty in each token's reward."""
        return self.reference_policy_kl_penalty if self.use_kl_in_reward else 0.0

    @property
    def weights_may_vanish(self) -> bool:
        """It is true if each sample has one importance weight, and nothing clips it from below.

        That weight is a product over the sample's tokens, so it can be near 0 for a long sample.
        """
        is_clipped = self.truncated_importance_sampling_type in (None, "tis")
        has_floor = is_clipped and self.truncated_importance_sampling_ratio_min
        by_sample = self.sequence_level_importance_ratios
        return by_sample and self.use_importance_sampling_correction and not has_floor

    @model_validator(mode="after")
    def _variants_combine(self) -> Self:
        if self.sequence_level_importance_ratios and self.token_level_loss:
            raise ValueError("sequence_level_importance_ratios needs token_level_loss=false")
        if self.use_cispo and self.ratio_clip_c is not None:
            raise ValueError("use_cispo bounds the ratio by itself; set ratio_clip_c=null")
        if self.path and (self.use_cispo or self.ratio_clip_c is not None):
            raise ValueError(
                "use_cispo and ratio_clip_c change the clipped loss, which path replaces; set "
                "use_cispo=false and ratio_clip_c=null"
            )
        if self.kwargs and not self.path:
            raise ValueError("kwargs are for a function of your own; set path=file.py:function")
        return self

    @model_validator(mode="after")
    def _truncation_is_complete(self) -> Self:
        key = "truncated_importance_sampling"
        high = self.truncated_importance_sampling_ratio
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
