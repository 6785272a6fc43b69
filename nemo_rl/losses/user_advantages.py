"""This module runs a user's advantage estimator, which sees all the groups of a step at once."""

from collections.abc import Callable, Collection, Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from nemo_rl.config.grpo_sections import GRPOConfig
from nemo_rl.losses.advantages import Advantages, Outcomes, clipped
from nemo_rl.losses.user_function import UserFunction, as_a_trial, described


@dataclass(frozen=True)
class UserEstimator:
    """This calls a user's function on any fields of `Outcomes`, and checks its result."""

    function: UserFunction
    config: GRPOConfig

    @classmethod
    def of(
        cls,
        label: str,
        function: Callable[..., Any],
        kwargs: Mapping[str, Any],
        config: GRPOConfig,
        term_names: Collection[str],
    ) -> Self:
        """Try `function` on made-up groups, and refuse it if it fails."""
        estimator = cls(UserFunction.of(label, function, kwargs, Outcomes._fields), config)
        shape = config.num_prompts_per_step, config.num_generations_per_prompt
        random = torch.Generator().manual_seed(0)
        rewards = torch.rand(shape, generator=random, dtype=torch.float64)
        lengths = torch.randint(2, 12, shape, generator=random)
        with as_a_trial():
            estimator(Outcomes(rewards, lengths, lengths > 10, dict.fromkeys(term_names, rewards)))
        return estimator

    def __call__(self, outcomes: Outcomes) -> Advantages:
        """Return the function's advantages, clipped, with 0 for the unscored rollouts."""
        values = self.function(deepcopy(outcomes._asdict()))  # It may change its inputs in place.
        lengths, is_scored = outcomes.lengths, ~outcomes.rewards.isnan()
        shapes = [*lengths.shape], [*lengths.shape, int(lengths.max())]
        if not (isinstance(values, Tensor) and list(values.shape) in shapes):
            raise self.function.fault(
                f"returned {described(values)}; return a tensor of shape {shapes[0]}, like "
                f"rewards, or of shape {shapes[1]} for an advantage at each token"
            )
        values = values.detach().to("cpu", torch.float32)
        if values.ndim == 2:
            return Advantages.of_rollouts(self._finished(values, is_scored), outcomes)
        per_target = values[torch.arange(values.shape[2]) < lengths[..., None]]
        per_target = self._finished(per_target, outcomes.for_each_target(is_scored))
        return Advantages.of_targets(per_target, outcomes)

    def _finished(self, values: Tensor, is_scored: Tensor) -> Tensor:
        if len(wrong := values[is_scored & ~values.isfinite()]):
            hint = "the rewards of a group may all be equal, so add an epsilon to their std"
            if not is_scored.all():
                hint = f"an unscored sample has a reward of NaN, so use nanmean. Also, {hint}"
            raise self.function.fault(f"returned {wrong[0].item()} for a scored sample; {hint}")
        return torch.where(is_scored, clipped(values, self.config), 0)
