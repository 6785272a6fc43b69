"""This module runs a user's loss, which gives a loss for each valid token of one sample.

The function never sees a micro-batch, a mask or a count. So whatever it computes, even a mean over
its inputs, the gradient cannot depend on how samples fall into micro-batches and ranks.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from nemo_rl.batch.batch import Batch
from nemo_rl.errors import UserError
from nemo_rl.losses.user_function import UserFunction, as_a_trial, described

METRIC_PREFIX = "loss_fn/"
_DIFFERENTIABLE = ("logprobs", "unfiltered_logprobs", "entropy")
_ALWAYS_OFFERED = (*_DIFFERENTIABLE, "old_logprobs", "generation_logprobs", "tokens")
_TRIAL_LENGTHS = (5, 3)


@dataclass(frozen=True)
class UserLoss:
    """This calls a user's function on each sample that has valid targets, and checks its result."""

    function: UserFunction
    metrics: tuple[str, ...] = ()
    """The function reports these too. A rank must know them even if it has no sample."""

    @classmethod
    def of(
        cls,
        label: str,
        function: Callable[..., Any],
        kwargs: Mapping[str, Any],
        columns: Collection[str],
    ) -> Self:
        """Try `function` on made-up samples, and refuse it if it fails or gives no gradient.

        It may ask for the batch's `columns`, each of which has a number for every target or sample.
        """
        loss = cls(UserFunction.of(label, function, kwargs, {*_ALWAYS_OFFERED, *columns}))
        batch, computed = _made_up(columns)
        valid = torch.ones(batch.num_targets, dtype=torch.bool)
        with as_a_trial(), torch.enable_grad():
            inputs = loss._inputs(computed, batch, valid)
            results = loss._results(inputs, _TRIAL_LENGTHS)
            if not any(result["loss"].requires_grad for result in results):
                raise UserError(
                    f"{label} returns a loss that has no gradient; compute it with torch from "
                    "logprobs or entropy, and do not detach it"
                )
            loss = replace(loss, metrics=tuple(name for name in results[0] if name != "loss"))
            with loss.function.blamed():
                loss(computed, batch, valid)[0].sum().backward()
        return loss

    @property
    def needs_entropy(self) -> bool:
        return "entropy" in self.function.inputs

    def __call__(
        self, computed: Mapping[str, Tensor], batch: Batch, valid: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the losses and the metrics, each [targets], with 0 where `valid` is false.

        `computed` has the inputs [targets] that come before the batch's columns of the same name.
        """
        inputs = self._inputs(computed, batch, valid)
        # A NaN from the model is not the function's fault, and only has the update skipped.
        is_at_fault = all(values.isfinite().all() for values in inputs.values())
        for values in inputs.values():
            if is_at_fault and values.requires_grad:
                values.register_hook(self._check_gradient)
        results = self._results(inputs, batch.sum_each_sample(valid.long()).tolist())
        for result in results:
            if result.keys() != {"loss", *self.metrics}:
                raise self.function.fault(
                    f"returned the keys {sorted(result)}, and before that "
                    f"{sorted(['loss', *self.metrics])}; return the same keys every time"
                )

        def for_all_targets(name: str) -> Tensor:
            # These zeros have a gradient, since a rank with no sample runs a backward pass too.
            zeros = torch.where(valid, 0 * computed["logprobs"], 0)
            if not results:
                return zeros
            return zeros.masked_scatter(valid, torch.cat([it[name].to(zeros) for it in results]))

        losses = for_all_targets("loss")
        if is_at_fault and not losses.isfinite().all():
            raise self.function.fault(
                f"returned {losses[~losses.isfinite()][0].item()}, although all its inputs were "
                "finite; look for a division by zero, an overflow, or the std of one token"
            )
        return losses, {METRIC_PREFIX + name: for_all_targets(name) for name in self.metrics}

    def _inputs(
        self, computed: Mapping[str, Tensor], batch: Batch, valid: Tensor
    ) -> dict[str, Tensor]:
        """Return a copy [valid targets] of each input that the function asks for."""

        def per_target(name: str) -> Tensor:
            if name in computed:
                return computed[name]
            if name == "tokens":
                return batch.tokens[batch.loss_mask].long()
            values = batch[name]
            return batch.for_each_target(values) if batch.columns[name].per == "sample" else values

        return {name: per_target(name)[valid] for name in self.function.inputs}

    def _results(
        self, inputs: Mapping[str, Tensor], counts: Collection[int]
    ) -> list[Mapping[str, Tensor]]:
        """Call the function on each sample. `counts` has the samples' numbers of valid targets."""
        sizes = [count for count in counts if count]
        by_sample = {name: values.split(sizes) for name, values in inputs.items()}
        return [
            self._checked(self.function({name: it[index] for name, it in by_sample.items()}), size)
            for index, size in enumerate(sizes)
        ]

    def _checked(self, returned: Any, size: int) -> Mapping[str, Tensor]:
        result = returned if isinstance(returned, Mapping) else {"loss": returned}
        if "loss" not in result or not all(isinstance(name, str) for name in result):
            raise self.function.fault(
                f"returned the keys {list(result)}; they must be strings, and one must be 'loss'"
            )
        for name, values in result.items():
            if not (isinstance(values, Tensor) and values.shape == (size,)):
                raise self.function.fault(
                    f"returned {described(values)} as {name!r}, for a sample of {size} tokens; "
                    f"return a tensor of shape [{size}], with a value for each token. The run "
                    "takes the mean, as loss_fn.token_level_loss says"
                )
        return result

    def _check_gradient(self, gradient: Tensor | None) -> None:
        if gradient is not None and not gradient.isfinite().all():
            raise self.function.fault(
                "has a gradient that is not finite, although its inputs and its result are; look "
                "for a root of 0, or a branch of torch.where that is not finite where it is unused"
            )


def _made_up(columns: Collection[str]) -> tuple[Batch, dict[str, Tensor]]:
    """Return a batch of one good and one bad sample, and plausible inputs for its targets."""
    replies = [torch.arange(length) for length in _TRIAL_LENGTHS]
    batch = Batch.of([torch.zeros(1)] * len(replies), replies)
    random = torch.Generator().manual_seed(0)
    computed = {}
    for name in sorted({*_ALWAYS_OFFERED, *columns} - {"tokens"}):
        values = 1 + torch.rand(batch.num_targets, generator=random) / 4
        if name == "advantages":
            values = batch.for_each_target(torch.tensor([1.0, -1.0]))
        elif name == "rewards":
            values = batch.for_each_target(torch.tensor([1.0, 0.5]))
        elif name.endswith("logprobs"):
            values = -values
        computed[name] = values.requires_grad_(name in _DIFFERENTIABLE)
    return batch, computed
