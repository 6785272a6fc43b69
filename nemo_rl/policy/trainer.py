"""A `Trainer` holds one rank's models by name. It uses no Ray, and starts no process group."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl.batch.batch import Batch
from nemo_rl.checkpoint.host_copy import HostCopy
from nemo_rl.config.policy import PolicyConfig
from nemo_rl.hf.pretrained import HfCheckpoint
from nemo_rl.kernels.logprobs_chunked import Logprobs
from nemo_rl.losses.base import LossFunction
from nemo_rl.models.heads import Head
from nemo_rl.policy.runner import ModelRunner, Update, WithoutAdapters
from nemo_rl.sampling import Sampling

FROZEN_MODELS = ("reference",)
"""A trainer can hold these frozen models beside the policy. The reference is the base model."""


@dataclass(frozen=True)
class SideModel:
    """This is what a trainer needs to load a model other than the policy, such as a teacher."""

    config: PolicyConfig
    base_model: HfCheckpoint
    is_trained: bool = False


def check_model_name(name: str, known: Collection[str]) -> None:
    """Raise `ValueError` if `name` is not one of the `known` models."""
    if name not in known:
        raise ValueError(f"there is no model named {name!r}; choose from {', '.join(known)}")


class Trainer:
    """A trainer has a runner for the "policy", for each frozen model and for each side model.

    Under LoRA the reference is no second model, but the policy with its adapters off. `group` has
    the ranks that hold these models between them, by default all ranks. Each side model divides
    those ranks by its own layout. Only a model's last pipeline stage returns log-probabilities, and
    the others None. `heads` gives the policy or a side model another head than its default.
    """

    def __init__(
        self,
        config: PolicyConfig,
        base_model: HfCheckpoint,
        device: torch.device,
        frozen_models: Sequence[str] = (),
        group: dist.ProcessGroup | None = None,
        side_models: Mapping[str, SideModel] | None = None,
        heads: Mapping[str, Head] | None = None,
    ) -> None:
        side_models, heads = side_models or {}, heads or {}
        for name in heads:
            check_model_name(name, ["policy", *side_models])
        for name in frozen_models:
            check_model_name(name, FROZEN_MODELS)
        self.config = config
        self.device = device
        self.policy = ModelRunner(config, base_model, device, group, head=heads.get("policy"))
        self._host_copies: dict[str, HostCopy] = {}
        self.runners: dict[str, ModelRunner | WithoutAdapters] = {"policy": self.policy}
        if "reference" in frozen_models:
            self.runners["reference"] = (
                WithoutAdapters(self.policy)
                if self.policy.lora
                else ModelRunner(config, base_model, device, group, frozen=True)
            )
        for name, side in side_models.items():
            frozen, head = not side.is_trained, heads.get(name)
            self.runners[name] = ModelRunner(
                side.config, side.base_model, device, group, frozen=frozen, head=head
            )

    def runner(self, model: str) -> ModelRunner:
        """Return the runner that holds the named model's weights."""
        check_model_name(model, self.runners)
        runner = self.runners[model]
        return runner if isinstance(runner, ModelRunner) else self.policy

    def logprobs(
        self, micro_batches: Sequence[Batch], sampling: Sampling, model: str = "policy"
    ) -> Logprobs:
        """Return the named model's log-probabilities of all targets, on the CPU."""
        check_model_name(model, self.runners)
        logprobs: Logprobs = self.runners[model].predict(micro_batches, sampling)
        return logprobs

    def predict(self, micro_batches: Sequence[Batch], sampling: Sampling, model: str) -> Any:
        """Return what the named model's head predicts for all targets, on the CPU.

        Of the ranks that work on the same samples, only the first returns it, and the others None.
        """
        predictions = self.logprobs(micro_batches, sampling, model)
        return None if self.runner(model).model.mesh.cp_tp.rank else predictions

    def old_logprobs(
        self,
        micro_batches: Sequence[Batch],
        sampling: Sampling,
        forward_only: Sequence[Batch] = (),
        model: str = "policy",
    ) -> Logprobs:
        """Return the log-probabilities that `update` would now compute, bit for bit, on the CPU.

        The targets of `micro_batches` come first, and then those of `forward_only`.
        """
        runner = self.runner(model)
        logprobs: Logprobs = runner.predict_as_in_update(micro_batches, sampling, forward_only)
        return logprobs

    def update(
        self,
        micro_batches: Sequence[Batch],
        sampling: Sampling,
        loss_fn: LossFunction,
        forward_only: Sequence[Batch] = (),
        model: str = "policy",
    ) -> Update:
        """Take one optimizer step, or skip it, as `ModelRunner.update` describes."""
        return self.runner(model).update(micro_batches, sampling, loss_fn, forward_only)

    def add_to_update(
        self,
        micro_batches: Sequence[Batch],
        sampling: Sampling,
        loss_fn: LossFunction,
        forward_only: Sequence[Batch] = (),
        model: str = "policy",
    ) -> Tensor | None:
        """Run some of an update's micro-batches, as `ModelRunner.add_to_update` describes."""
        return self.runner(model).add_to_update(micro_batches, sampling, loss_fn, forward_only)

    def finish_update(self, model: str = "policy") -> Update:
        """Take the optimizer step for all that `add_to_update` has run, or skip it."""
        return self.runner(model).finish_update()

    def finish_step(self, model: str = "policy") -> None:
        """Advance the learning rate's schedule. A step may hold several updates."""
        self.runner(model).schedule.advance()

    def count_expert_load(self, bias_rate: float = 0.0) -> None:
        """Count the policy's load on its experts, as `ModelRunner.count_expert_load` describes."""
        self.policy.count_expert_load(bias_rate)

    def warm_up(self, tokens: int) -> None:
        """Compile and tune the policy's kernels, by a pass that changes no weight."""
        self.policy.warm_up(tokens)

    def save(self, folder: Path, with_optimizer: bool, model: str = "policy") -> None:
        """Save a model that is trained. Frozen models are in no checkpoint."""
        self.runner(model).save(folder, with_optimizer)

    def copy_to_host(self, with_optimizer: bool, model: str = "policy") -> None:
        """Copy what `save` would write to host memory. No `save_host_copy` may be running."""
        runner = self.runner(model)
        if model not in self._host_copies:
            self._host_copies[model] = HostCopy(runner.model.mesh.all_stages)
        self._host_copies[model].fill(runner.states(with_optimizer))

    def save_host_copy(self, folder: Path, model: str = "policy") -> None:
        """Save what `copy_to_host` copied. This may run on another thread, during training."""
        assert model in self._host_copies, "nothing has been copied to the host"
        self._host_copies[model].save(folder)

    def resume(self, folder: Path, step: int, model: str = "policy") -> None:
        """Load a model as it was after `step` steps. The reference stays the base model."""
        self.runner(model).resume(folder, step)
