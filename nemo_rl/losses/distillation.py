"""This module has the loss of distillation over a teacher's top k, and its metrics."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_rl.batch.batch import Batch
from nemo_rl.config.distillation_run import DistillationLossConfig
from nemo_rl.losses.base import Loss
from nemo_rl.losses.mismatch import mismatch_sums
from nemo_rl.models.heads import Predictions

LOG_OF_ZERO = -100.0
"""This stands for the teacher's log-probability of a token that it rules out."""

# In float32, a smaller difference of a sum of probabilities from 1 is mostly rounding.
_LEAST_REST = 1e-5
_MEANS = ("forward_kl", "reverse_kl", "sampled_kl", "topk_mass", "teacher_topk_mass", "entropy")


@dataclass(frozen=True)
class DistillationLoss:
    """This loss function returns the sum of the targets' KL terms, with their number as its weight.

    It takes the student's `CandidateLogprobs`. The batch needs the columns `teacher_top_logprobs`
    [targets, k], and `teacher_logprobs` and `generation_logprobs` [targets].
    """

    config: DistillationLossConfig

    def __call__(self, student: Predictions, batch: Batch) -> Loss:
        log_q, log_p = batch["teacher_top_logprobs"], student.candidates
        teacher_mass, mass = log_q.exp().sum(1), log_p.exp().sum(1)
        match self.config.zero_outside_topk:
            case None:
                log_q, log_p = _with_rest(log_q, teacher_mass), _with_rest(log_p, mass)
            case False:
                log_q, log_p = log_q.log_softmax(1), log_p.log_softmax(1)
            case True:
                log_q = log_q.log_softmax(1)
        reverse = (log_p.exp() * (log_p - log_q)).sum(1)
        if self.config.zero_outside_topk:
            # This adds p (log p - LOG_OF_ZERO) for every token outside the k.
            outside = -student.entropy - (log_p.exp() * log_p).sum(1)
            reverse = reverse + outside - LOG_OF_ZERO * (1 - mass)
        forward = (log_q.exp() * (log_q - log_p)).sum(1)
        share = self.config.forward_share
        total = share * forward.sum() + (1 - share) * reverse.sum()

        targets = batch.target_counts.sum()
        sampled_kl = student.unfiltered - batch["teacher_logprobs"]
        by_target = forward, reverse, sampled_kl, mass, teacher_mass, student.entropy
        sums = {name: values.sum() for name, values in zip(_MEANS, by_target, strict=True)}
        sums |= {"global_valid_toks": targets, "num_valid_samples": (batch.target_counts > 0).sum()}
        sums |= mismatch_sums(student.sampled, batch["generation_logprobs"])
        return Loss(total, targets, sums, per_target=student.sampled)


def distillation_metrics(sums: Mapping[str, float], prefix: str) -> dict[str, float]:
    """Turn the added `Loss.sums` of `DistillationLoss` into means over the targets."""
    return {f"{prefix}/{name}": sums[name] / sums["global_valid_toks"] for name in _MEANS}


def _with_rest(logprobs: Tensor, mass: Tensor) -> Tensor:
    """Append to `logprobs` [targets, k] that of all other tokens, given the k tokens' `mass`."""
    return torch.cat([logprobs, (1 - mass).clamp(min=_LEAST_REST).log()[:, None]], 1)
