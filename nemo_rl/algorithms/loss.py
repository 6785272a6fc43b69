"""The GRPO loss. docs/grpo.md gives the formulas."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_rl.config.grpo import LossConfig
from nemo_rl.data.batch import Batch
from nemo_rl.kernels.logprobs import Logprobs
from nemo_rl.policy.objective import Loss


@dataclass(frozen=True)
class GRPOLoss:
    config: LossConfig
    max_sample_prob_error: float | None = None

    def __call__(self, logprobs: Logprobs, batch: Batch) -> Loss:
        assert batch.generation_logprobs is not None and batch.advantages is not None
        old = logprobs.sampled.detach() if batch.old_logprobs is None else batch.old_logprobs
        gap = old - batch.generation_logprobs
        in_nucleus = logprobs.in_nucleus
        if batch.in_old_nucleus is not None:
            in_nucleus = in_nucleus & batch.in_old_nucleus
        valid = in_nucleus & self._trusted(gap, batch)

        def masked(values: Tensor) -> Tensor:
            """Inputs are masked as well as outputs: a NaN times a zero gradient is still NaN."""
            return torch.where(valid, values, 0)

        current, generation = masked(logprobs.sampled), masked(batch.generation_logprobs)
        advantages = masked(batch.for_each_target(batch.advantages))
        ratio = (current - masked(old)).exp()
        clipped = ratio.clamp(1 - self.config.ratio_clip_min, 1 + self.config.ratio_clip_max)
        losses = torch.maximum(-advantages * ratio, -advantages * clipped)
        importance = masked(gap).exp()
        if self.config.use_importance_sampling_correction:
            losses = importance * losses
        kl = torch.zeros_like(losses)
        if batch.reference_logprobs is not None:
            kl = self._kl(masked(logprobs.unfiltered), masked(batch.reference_logprobs), generation)
        losses = masked(losses + self.config.reference_policy_kl_penalty * kl)

        counts = batch.sum_each_sample(valid.float())
        per_valid_token = {
            "kl_penalty": kl,
            "approx_entropy": -(current - generation).exp() * current,
            "probs_ratio": ratio,
            "probs_ratio_clamped": clipped,
            "sampling_importance_ratio": importance,
        }
        sums = {name: masked(values).sum() for name, values in per_valid_token.items()}
        sums |= _mismatch_sums(gap, old.isfinite()) | {
            "global_valid_toks": valid.sum(),
            "num_valid_samples": (counts > 0).sum(),
            "tokens_outside_nucleus": (~in_nucleus).sum(),
        }
        if self.config.token_level_loss:
            return Loss(losses.sum(), sums["global_valid_toks"], sums)
        sample_means = batch.sum_each_sample(losses) / counts.clamp(min=1)
        return Loss(sample_means.sum(), sums["num_valid_samples"], sums)

    def inert(self, batch: Batch) -> Tensor | None:
        """[samples] Those with no gradient. They still count in the loss's weight and metrics."""
        assert batch.advantages is not None
        return batch.advantages == 0 if batch.reference_logprobs is None else None

    def _trusted(self, gap: Tensor, batch: Batch) -> Tensor:
        """[targets] False for samples on which trainer and generator disagree too much."""
        if self.max_sample_prob_error is None:
            return torch.ones_like(gap, dtype=torch.bool)
        errors = batch.sum_each_sample(gap.abs().exp()) / batch.target_counts
        return batch.for_each_target(~(errors > self.max_sample_prob_error))

    def _kl(self, current: Tensor, reference: Tensor, generation: Tensor) -> Tensor:
        log_ratio = _bounded(reference - current, self.config.kl_input_clamp_value)
        match self.config.reference_policy_kl_type:
            case "k1":
                estimate = -log_ratio
            case "k2":
                estimate = log_ratio.square() / 2
            case "k3":
                estimate = log_ratio.expm1() - log_ratio
        # This weight carries the gradient of the sampling itself, even where its value is 1.
        sampler = generation if self.config.use_on_policy_kl_approximation else current.detach()
        return _bounded((current - sampler).exp() * estimate, self.config.kl_output_clamp_value)


def _bounded(values: Tensor, bound: float | None) -> Tensor:
    return values if bound is None else values.clamp(-bound, bound)


def _mismatch_sums(gap: Tensor, compared: Tensor) -> dict[str, Tensor]:
    """Over masked tokens too, or wrong weights could hide by getting every token masked.

    Tokens at which the trainer itself is not finite are left to the check of the gradient.
    """
    gap = gap.double()
    per_token = {
        "token_mult_prob_error": gap.abs().exp(),
        "gen_kl_error": gap.expm1() - gap,
        "policy_kl_error": (-gap).expm1() + gap,
    }
    sums = {name: torch.where(compared, values, 0).sum() for name, values in per_token.items()}
    return sums | {"compared_tokens": compared.sum()}
