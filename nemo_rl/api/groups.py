"""`Groups` shows a script its samples as plain lists and tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nemo_rl.errors import UserError
from nemo_rl.losses.advantages import Advantages, Outcomes
from nemo_rl.losses.user_function import described
from nemo_rl.rollouts.buffer import StepRollouts
from nemo_rl.rollouts.types import Rollout


class Groups:
    """`Run.sample` returns this: a group of scored samples for each of a step's prompts.

    Its tensors are copies, so arithmetic in place changes nothing that the run trains on or logs.
    """

    def __init__(self, groups: StepRollouts, outcomes: Outcomes) -> None:
        self._groups = groups
        self._outcomes = outcomes

    @property
    def prompts(self) -> list[str]:
        """[groups] This is the text of each prompt."""
        return [group[0] for group in self._by_group(lambda rollout: rollout.prompt.text)]

    @property
    def responses(self) -> list[list[str]]:
        """[groups][samples] This is the text of each reply, or of all that followed the prompt."""
        return self._by_group(lambda rollout: rollout.text)

    @property
    def rewards(self) -> Tensor:
        """[groups, samples] These are the rewards after scaling and shaping, or NaN if unscored."""
        return self._outcomes.rewards.clone()

    @property
    def reward_terms(self) -> dict[str, Tensor]:
        """This maps the name of each entry of `env.NAME.rewards` to [groups, samples] values."""
        return {name: values.clone() for name, values in self._outcomes.reward_terms.items()}

    @property
    def lengths(self) -> Tensor:
        """[groups, samples] The policy sampled this many tokens."""
        return self._outcomes.lengths.clone()

    @property
    def truncated(self) -> Tensor:
        """[groups, samples] This is true where a limit on length cut the sample off."""
        return self._outcomes.truncated.clone()

    def _by_group(self, value_of: Callable[[Rollout], Any]) -> list[list[Any]]:
        values, size = [*map(value_of, self._groups.rollouts)], self.rewards.shape[1]
        return [values[start : start + size] for start in range(0, len(values), size)]


def padded(per_target: Tensor, lengths: Tensor) -> Tensor:
    """Turn values [targets] into [groups, samples, longest], with 0 past each sample's length."""
    is_target = _is_target(lengths)
    return per_target.new_zeros(is_target.shape).masked_scatter(is_target, per_target)


def as_column(name: str, values: Any, outcomes: Outcomes) -> Advantages:
    """Check a script's value for each sample or token, and return it in both forms.

    An unscored sample may have a value that is not finite, which becomes 0.
    """
    is_target = _is_target(outcomes.lengths)
    shapes = [*outcomes.lengths.shape], [*is_target.shape]
    if not (isinstance(values, Tensor) and [*values.shape] in shapes):
        raise UserError(
            f"{name} is {described(values)}; give a tensor of shape {shapes[0]}, like rewards, or "
            f"of shape {shapes[1]} for a value at each token. To give the loss a constant, use "
            "functools.partial"
        )
    values, is_scored = values.detach().to("cpu", torch.float32), ~outcomes.rewards.isnan()
    is_per_token = values.ndim == 3
    if is_per_token:
        values, is_scored = values[is_target], outcomes.for_each_target(is_scored)
    if len(wrong := values[is_scored & ~values.isfinite()]):
        raise UserError(
            f"{name} has {wrong[0].item()} for a scored sample. An unscored sample has a reward of "
            "NaN, so use nanmean, and add an epsilon to a std that you divide by"
        )
    values = values.nan_to_num(0, 0, 0)
    return (Advantages.of_targets if is_per_token else Advantages.of_rollouts)(values, outcomes)


def _is_target(lengths: Tensor) -> Tensor:
    return torch.arange(int(lengths.max())) < lengths[..., None]
