"""A `Trainer` holds one rank's models by name. It uses no Ray, and starts no process group."""

from collections.abc import Collection, Sequence
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl.batch.batch import Batch
from nemo_rl.checkpoint.host_copy import HostCopy
from nemo_rl.config.policy import PolicyConfig
from nemo_rl.hf.pretrained import HfCheckpoint
from nemo_rl.kernels.logprobs_chunked import Logprobs
from nemo_rl.losses.base import LossFunction
from nemo_rl.policy.runner import ModelRunner, Update, WithoutAdapters
from nemo_rl.sampling import Sampling

FROZEN_MODELS = ("reference",)
"""A trainer can hold these frozen models beside the policy. The reference is the base model."""


def check_model_name(name: str, known: Collection[str]) -> None:
    """Raise `ValueError` if `name` is not one of the `known` models."""
    if name not in known:
        raise ValueError(f"there is no model named {name!r}; choose from {', '.join(known)}")


class Trainer:
    """A trainer has a runner for the "policy", which it trains, and one for each frozen model.

    Under LoRA the reference is no second model, but the policy with its adapters off. `group` has
    the ranks that hold these models between them, by default all ranks. Only the last pipeline
    stage returns log-probabilities, and the others None.
    """

    def __init__(
        self,
        config: PolicyConfig,
        base_model: HfCheckpoint,
        device: torch.device,
        frozen_models: Sequence[str] = (),
        group: dist.ProcessGroup | None = None,
    ) -> None:
        for name in frozen_models:
            check_model_name(name, FROZEN_MODELS)
        self.config = config
        self.device = device
        self.policy = ModelRunner(config, base_model, device, group)
        self._host_copy: HostCopy | None = None
        self.runners: dict[str, ModelRunner | WithoutAdapters] = {"policy": self.policy}
        if "reference" in frozen_models:
            self.runners["reference"] = (
                WithoutAdapters(self.policy)
                if self.policy.lora
                else ModelRunner(config, base_model, device, group, frozen=True)
            )

    def logprobs(
        self, micro_batches: Sequence[Batch], sampling: Sampling, model: str = "policy"
    ) -> Logprobs:
        """Return the named model's log-probabilities of all targets, on the CPU."""
        check_model_name(model, self.runners)
        logprobs: Logprobs = self.runners[model].predict(micro_batches, sampling)
        return logprobs

    def old_logprobs(
        self, micro_batches: Sequence[Batch], sampling: Sampling, forward_only: Sequence[Batch] = ()
    ) -> Logprobs:
        """Return the log-probabilities that `update` would now compute, bit for bit, on the CPU.

        The targets of `micro_batches` come first, and then those of `forward_only`.
        """
        logprobs: Logprobs = self.policy.predict_as_in_update(micro_batches, sampling, forward_only)
        return logprobs

    def update(
        self,
        micro_batches: Sequence[Batch],
        sampling: Sampling,
        loss_fn: LossFunction,
        forward_only: Sequence[Batch] = (),
    ) -> Update:
        """Take one optimizer step on the policy, or skip it, as `ModelRunner.update` describes."""
        return self.policy.update(micro_batches, sampling, loss_fn, forward_only)

    def add_to_update(
        self,
        micro_batches: Sequence[Batch],
        sampling: Sampling,
        loss_fn: LossFunction,
        forward_only: Sequence[Batch] = (),
    ) -> Tensor | None:
        """Run some of an update's micro-batches, as `ModelRunner.add_to_update` describes."""
        return self.policy.add_to_update(micro_batches, sampling, loss_fn, forward_only)

    def finish_update(self) -> Update:
        """Take the optimizer step for all that `add_to_update` has run, or skip it."""
        return self.policy.finish_update()

    def finish_step(self) -> None:
        """Advance the learning rate's schedule. A step may hold several updates."""
        self.policy.schedule.advance()

    def count_expert_load(self) -> None:
        """Add the `expert_load/` metrics to the `sums` of every update, if the model has experts.

        Call this before the first pass.
        """
        self.policy.count_expert_load()

    def warm_up(self, tokens: int) -> None:
        """Compile and tune the policy's kernels, by a pass that changes no weight."""
        self.policy.warm_up(tokens)

    def save(self, folder: Path, with_optimizer: bool) -> None:
        """Save the policy. Frozen models are in no checkpoint."""
        self.policy.save(folder, with_optimizer)

    def copy_to_host(self, with_optimizer: bool) -> None:
        """Copy what `save` would write to host memory. No `save_host_copy` may be running."""
        self._host_copy = self._host_copy or HostCopy(self.policy.model.mesh.all_stages)
        self._host_copy.fill(self.policy.states(with_optimizer))

    def save_host_copy(self, folder: Path) -> None:
        """Save what `copy_to_host` copied. This may run on another thread, during training."""
        assert self._host_copy, "nothing has been copied to the host"
        self._host_copy.save(folder)

    def resume(self, folder: Path, step: int) -> None:
        """Load the policy as it was at `step`. The reference stays the base model."""
        self.policy.resume(folder, step)
