"""These are a loss and an advantage estimator of your own. docs/guides/own-loss.md explains them.

nemo-rl grpo loss_fn.path=examples/own_loss.py:soft_clip \
    grpo.adv_estimator.path=examples/own_loss.py:scaled_by_step
"""

import torch
from torch import Tensor


def soft_clip(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    entropy: Tensor,
    sharpness: float = 1.0,
    bonus: float = 0.001,
) -> dict[str, Tensor]:
    """Fade a token's gradient out as its ratio leaves 1, and reward entropy in the bad replies.

    Every tensor is [tokens], for one sample.
    """
    ratio = (logprobs - old_logprobs).exp()
    gate = torch.sigmoid(sharpness * (ratio - 1))
    loss = -advantages * gate * 4 / sharpness - bonus * entropy * (advantages < 0)
    return {"loss": loss, "gradient_kept": 4 * gate * (1 - gate)}


def scaled_by_step(rewards: Tensor) -> Tensor:
    """Subtract each group's mean reward, and divide by the spread within all the step's groups.

    `rewards` is [groups, samples], with NaN for an unscored sample.
    """
    centered = rewards - rewards.nanmean(1, keepdim=True)
    return centered / (centered.square().nanmean().sqrt() + 1e-6)
