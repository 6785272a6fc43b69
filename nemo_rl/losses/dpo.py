"""This module has the loss of direct preference optimization (DPO)."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from nemo_rl.batch.batch import Batch
from nemo_rl.config.dpo_run import DPOConfig
from nemo_rl.kernels.logprobs_chunked import Logprobs
from nemo_rl.losses.base import Loss
from nemo_rl.losses.pairs import summed_over_pairs


@dataclass(frozen=True)
class DPOLoss:
    """This loss function returns the sum of the pairs' losses, with their number as its weight.

    The samples must alternate between a chosen reply and its rejected one, and have the column
    `reference_logprobs` [targets].
    """

    config: DPOConfig

    def __call__(self, logprobs: Logprobs, batch: Batch) -> Loss:
        config = self.config
        log_ratios = logprobs.unfiltered - batch["reference_logprobs"]
        rewards = _of_each_reply(log_ratios, batch, config.preference_average_log_probs)
        chosen, rejected = rewards[::2], rewards[1::2]
        preference = -F.logsigmoid(config.reference_policy_kl_penalty * (chosen - rejected))
        sft = -_of_each_reply(logprobs.unfiltered, batch, config.averages_sft_loss)[::2]
        losses = config.preference_loss_weight * preference + config.sft_loss_weight * sft
        return summed_over_pairs(
            losses, chosen, rejected, batch, preference_loss=preference, sft_loss=sft
        )


def _of_each_reply(per_target: Tensor, batch: Batch, is_mean: bool) -> Tensor:
    sums = batch.sum_each_sample(per_target)
    return sums / batch.target_counts if is_mean else sums
