"""This is the GRPO loss, with its variants. docs/algorithms/grpo.md gives the formulas."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_rl.batch.batch import Batch
from nemo_rl.config.grpo_sections import LossConfig
from nemo_rl.kernels.logprobs_chunked import Logprobs
from nemo_rl.losses.base import Loss
from nemo_rl.losses.mismatch import mismatch_sums
from nemo_rl.losses.user_loss import METRIC_PREFIX, UserLoss
from nemo_rl.sampling import Sampling, SamplingWithEntropy

# e^20 is far past any clip, and float32 still holds the square of a product of two such ratios.
_MAX_LOG_RATIO = 20.0
# This stands for a log-probability of -inf, so that a difference of two is never NaN.
_MIN_LOGPROB = -1e6
_MEANS_OVER_VALID_TOKENS = (
    "kl_penalty",
    "approx_entropy",
    "probs_ratio",
    "probs_ratio_clamped",
    "probs_ratio_clamped_rate",
    "sampling_importance_ratio",
    "importance_weight",
    "importance_truncation_rate",
)
_TEACHER_SUMS = ("teacher_gap", "advantage", "squared_advantage")
TEACHER_GAP_METRIC = "on_policy_distillation/teacher_student_logprob_gap_mean"


@dataclass(frozen=True)
class GRPOLoss:
    """The loss is PPO's clipped surrogate on each sampled token, plus an optional KL penalty.

    `config` can replace the surrogate with CISPO's, multiply it by importance weights, and add an
    entropy bonus. The loss reads these columns of the batch. Only `advantages` and
    `generation_logprobs` are required. The nucleus is the set of tokens that top-k and top-p allow
    at a position.

    - `advantages` [targets]
    - `generation_logprobs` [targets]: what the generator gave each token as it sampled it.
    - `old_logprobs` [targets]: what the trainer gave each token before this step's first update.
    - `in_old_nucleus` [targets]: whether the token was in the nucleus then. That first update has
      neither of these two columns, since its own forward pass gives the same values.
    - `reference_logprobs` [targets]: what the starting model gives each token, for the KL penalty.
    - `teacher_gaps` [targets]: a teacher's log-probabilities less the policy's, only for metrics.
    - `excluded` [samples]: true for samples that the loss leaves out.
    - `episode_share` [samples]: each sample's share of its episode, if an episode has several.

    A target is left out if its sample is `excluded` or is past `max_sample_prob_error`, or if the
    target is outside the nucleus now or under the old weights. The other targets are valid. With
    `token_level_loss`, the loss is the mean over all valid targets. Without it, each sample is
    first averaged over its valid targets, and the loss is the mean over the samples that have any.
    That mean is weighted by `episode_share`, so an episode gains no weight by branching.

    The result's `per_target` is the old log-probabilities, so logging them takes no further pass.
    """

    config: LossConfig
    max_sample_prob_error: float | None = None
    """A sample is left out if its multiplicative probability error is above this limit.

    That error is the mean, over the sample's targets, of exp(|old_logprobs - generation_logprobs|).
    """
    user_loss: UserLoss | None = None
    """This takes the surrogate's place. All else applies to it as it does to the surrogate."""

    def __post_init__(self) -> None:
        if self.config.path and not self.user_loss:
            raise ValueError(f"loss_fn.path={self.config.path} must be given as `user_loss`")

    @property
    def needs_entropy(self) -> bool:
        return self.config.entropy_coef > 0 or bool(self.user_loss and self.user_loss.needs_entropy)

    def sampling_for(self, sampling: Sampling) -> Sampling:
        """Return `sampling` as the trainer must be given it, with the entropy if that is needed."""
        return SamplingWithEntropy(**vars(sampling)) if self.needs_entropy else sampling

    def __call__(self, logprobs: Logprobs, batch: Batch) -> Loss:
        if self.needs_entropy and logprobs.entropy.shape != logprobs.sampled.shape:
            raise ValueError("this loss needs the entropy; train with what `sampling_for` returns")
        old = batch["old_logprobs"] if "old_logprobs" in batch else logprobs.sampled.detach()
        gap = _floored(old) - _floored(batch["generation_logprobs"])
        in_nucleus = logprobs.in_nucleus
        if "in_old_nucleus" in batch:
            in_nucleus = in_nucleus & batch["in_old_nucleus"]
        valid = in_nucleus & self._trusted(gap, batch)
        if "excluded" in batch:
            valid = valid & ~batch.for_each_target(batch["excluded"])
        counts = batch.sum_each_sample(valid.float())

        def masked(values: Tensor) -> Tensor:
            """Zero `values` at the targets that the loss leaves out.

            The inputs of the loss are masked too, since NaN times a zero gradient is NaN.
            """
            return torch.where(valid, values, 0)

        def sample_mean(values: Tensor) -> Tensor:
            return batch.for_each_target(batch.sum_each_sample(values) / counts.clamp(min=1))

        config = self.config
        current = masked(_floored(logprobs.sampled))
        generation = masked(_floored(batch["generation_logprobs"]))
        log_ratio = current - masked(_floored(old))
        log_weight = masked(gap)
        if config.sequence_level_importance_ratios:
            log_ratio = sample_mean(log_ratio)
            log_weight = batch.for_each_target(batch.sum_each_sample(log_weight))
        ratio = _ratio(log_ratio)
        clipped = ratio.clamp(1 - config.ratio_clip_min, 1 + config.ratio_clip_max)
        optional_metrics: dict[str, Tensor] = {}
        if self.user_loss:
            computed = _user_inputs(logprobs, old, batch)
            losses, optional_metrics = self.user_loss(computed, batch, valid)
        else:
            losses = self._surrogate(masked(batch["advantages"]), ratio, clipped, current)
        weight, truncated = torch.ones_like(losses), torch.zeros_like(valid)
        if config.use_importance_sampling_correction:
            weight, truncated = self._truncate(_ratio(log_weight), _ratio(sample_mean(masked(gap))))
            losses = weight * losses
        kl = torch.zeros_like(losses)
        if "reference_logprobs" in batch:
            reference = masked(_floored(batch["reference_logprobs"]))
            kl = self._kl(masked(_floored(logprobs.unfiltered)), reference, generation)
        if self.needs_entropy:
            optional_metrics["entropy"] = logprobs.entropy
            losses = losses - config.entropy_coef * masked(logprobs.entropy)
        if "teacher_gaps" in batch:
            advantages = batch["advantages"].double()
            by_target = batch["teacher_gaps"], advantages, advantages.square()
            optional_metrics |= dict(zip(_TEACHER_SUMS, by_target, strict=True))
        losses = masked(losses + config.kl_in_loss * kl)

        per_valid_token = optional_metrics | {
            "kl_penalty": kl,
            "approx_entropy": -_ratio(current - generation) * current,
            "probs_ratio": ratio,
            "probs_ratio_clamped": clipped,
            "probs_ratio_clamped_rate": clipped != ratio,
            "sampling_importance_ratio": _ratio(masked(gap)),
            "importance_weight": weight,
            "importance_truncation_rate": truncated,
        }
        shares = counts > 0
        if "episode_share" in batch:
            shares = shares * batch["episode_share"]
        sums = {name: masked(values).sum() for name, values in per_valid_token.items()}
        sums |= mismatch_sums(old, batch["generation_logprobs"]) | {
            "global_valid_toks": valid.sum(),
            "num_valid_samples": shares.sum(),
            "tokens_outside_nucleus": (~in_nucleus).sum(),
        }
        if config.token_level_loss:
            return Loss(losses.sum(), sums["global_valid_toks"], sums, old)
        sample_means = batch.sum_each_sample(losses) / counts.clamp(min=1)
        return Loss((shares * sample_means).sum(), sums["num_valid_samples"], sums, old)

    def zero_gradient(self, batch: Batch) -> Tensor | None:
        """Return a mask [samples] of the samples that are known to get no gradient.

        The `excluded` samples are marked. So are those whose advantages are all 0, unless a KL
        term, an entropy bonus or a user's loss may give them a gradient. In that case, if the batch
        has no `excluded` column, the result is None.
        """
        excluded = batch.get("excluded")
        has_kl_term = "reference_logprobs" in batch and self.config.kl_in_loss
        if has_kl_term or self.config.entropy_coef or self.user_loss:
            return excluded
        no_advantage = batch.sum_each_sample((batch["advantages"] != 0).long()) == 0
        return no_advantage if excluded is None else no_advantage | excluded

    def _surrogate(
        self, advantages: Tensor, ratio: Tensor, clipped: Tensor, current: Tensor
    ) -> Tensor:
        """Return each target's policy loss: CISPO's, or else PPO's with any dual clip."""
        if self.config.use_cispo:
            return -advantages * clipped.detach() * current
        if self.config.ratio_clip_c is not None:
            ratio = torch.where(advantages < 0, ratio.clamp(max=self.config.ratio_clip_c), ratio)
            clipped = torch.where(
                advantages < 0, clipped.clamp(max=self.config.ratio_clip_c), clipped
            )
        return torch.maximum(-advantages * ratio, -advantages * clipped)

    def _truncate(self, weight: Tensor, geometric_mean: Tensor) -> tuple[Tensor, Tensor]:
        """Return the truncated importance weights [targets], and which were out of bounds.

        With `truncated_importance_sampling_type` "tis", the default, a weight is clamped to the
        bounds. With the other types, a weight that is out of bounds becomes 0. "seq-mask-tis"
        compares the bounds not with the weight itself but with `geometric_mean` [targets], the
        geometric mean of the per-token weights of the target's sample.
        """
        kind = self.config.truncated_importance_sampling_type or "tis"
        low = self.config.truncated_importance_sampling_ratio_min or 0
        high = self.config.truncated_importance_sampling_ratio or torch.inf
        judged = geometric_mean if kind == "seq-mask-tis" else weight
        outside = (judged < low) | (judged > high)
        return weight.clamp(low, high) if kind == "tis" else weight.masked_fill(outside, 0), outside

    def _trusted(self, gap: Tensor, batch: Batch) -> Tensor:
        """Return a mask [targets], false in samples whose error is over `max_sample_prob_error`.

        `gap` [targets] is the old log-probabilities minus the generator's. A sample's error is its
        mean of exp(|gap|).
        """
        if self.max_sample_prob_error is None:
            return torch.ones_like(gap, dtype=torch.bool)
        errors = batch.sum_each_sample(gap.abs().exp()) / batch.target_counts
        return batch.for_each_target(~(errors > self.max_sample_prob_error))

    def _kl(self, current: Tensor, reference: Tensor, generation: Tensor) -> Tensor:
        """Return each target's estimate of the KL divergence of the policy from the reference."""
        estimate = _unbounded_kl(current, reference, self.config)
        # The estimate is multiplied by an importance weight, whose gradient is the score-function
        # term of the KL's gradient. Without `use_on_policy_kl_approximation` the weight's value is
        # 1, but it still has that gradient.
        sampler = generation if self.config.use_on_policy_kl_approximation else current.detach()
        return _bounded(_ratio(current - sampler) * estimate, self.config.kl_output_clamp_value)


def kl_estimate(policy: Tensor, reference: Tensor, config: LossConfig) -> Tensor:
    """Return each target's KL penalty for a reward, from two sets of log-probabilities."""
    estimate = _unbounded_kl(_floored(policy), _floored(reference), config)
    return _bounded(estimate, config.kl_output_clamp_value)


def _unbounded_kl(policy: Tensor, reference: Tensor, config: LossConfig) -> Tensor:
    log_ratio = _bounded(reference - policy, config.kl_input_clamp_value)
    match config.reference_policy_kl_type:
        case "k1":
            return -log_ratio
        case "k2":
            return log_ratio.square() / 2
        case "k3":
            log_ratio = _capped(log_ratio)
            return log_ratio.expm1() - log_ratio


def _user_inputs(logprobs: Logprobs, old: Tensor, batch: Batch) -> dict[str, Tensor]:
    """Return the inputs [targets] of a user's loss that are not simply columns of the batch."""
    all_logprobs = {"logprobs": logprobs.sampled, "unfiltered_logprobs": logprobs.unfiltered}
    all_logprobs["old_logprobs"] = old
    for name in ("generation_logprobs", "reference_logprobs"):
        if name in batch:
            all_logprobs[name] = batch[name]
    floored = {name: _floored(values) for name, values in all_logprobs.items()}
    return floored | {"entropy": logprobs.entropy}


def grpo_loss_metrics(sums: Mapping[str, float]) -> dict[str, float]:
    """Turn the sums that `GRPOLoss` returned over a step into its metrics.

    All but `tokens_outside_nucleus` are means over the targets that the loss did not leave out, and
    are NaN if there were none.
    """
    valid = sums["global_valid_toks"] or math.nan
    optional = [name for name in sums if name == "entropy" or name.startswith(METRIC_PREFIX)]
    means = {f"train/{name}": sums[name] / valid for name in (*_MEANS_OVER_VALID_TOKENS, *optional)}
    if "teacher_gap" in sums:
        gap, mean, mean_square = (sums[name] / valid for name in _TEACHER_SUMS)
        means[f"train/{TEACHER_GAP_METRIC}"] = gap
        means["train/on_policy_distillation/adv_mean"] = mean
        means["train/on_policy_distillation/adv_std"] = math.sqrt(abs(mean_square - mean**2))
    return {"train/tokens_outside_nucleus": round(sums["tokens_outside_nucleus"])} | means


def _floored(logprobs: Tensor) -> Tensor:
    """Replace -inf with a finite value. A NaN stays, so that the update is skipped for it."""
    return logprobs.masked_fill(logprobs < _MIN_LOGPROB, _MIN_LOGPROB)


def _capped(log_ratio: Tensor) -> Tensor:
    """Cap a log-ratio at `_MAX_LOG_RATIO`, but pass its gradient through as if it were uncapped.

    A plain clamp has no gradient above its limit. That would matter where PPO does not clip a large
    ratio, as with a negative advantage: the tokens on which the policy has moved furthest in the
    wrong direction would get no gradient.
    """
    constant = log_ratio.detach()
    return constant.clamp(max=_MAX_LOG_RATIO) + (log_ratio - constant)


def _ratio(log_ratio: Tensor) -> Tensor:
    """Return exp(`log_ratio`), capped so that it cannot overflow.

    The backward pass multiplies by the ratio. With an infinite one, a clipped token's gradient
    would be 0 times infinity, which is NaN.
    """
    return _capped(log_ratio).exp()


def _bounded(values: Tensor, bound: float | None) -> Tensor:
    return values if bound is None else values.clamp(-bound, bound)
