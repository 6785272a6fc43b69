"""A `ModelGroup` lets the controller use the shards of one model, on all workers, as a whole."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor

from nemo_rl.batch.batch import Batch
from nemo_rl.batch.microbatches import Pipeline, Plan, plan_for, split_forward_only
from nemo_rl.cluster.actors import Actor, Pending, results
from nemo_rl.config.policy import PolicyConfig
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.kernels.logprobs_chunked import Logprobs
from nemo_rl.losses.base import LossFunction, PredictsZeroGradient
from nemo_rl.models.heads import Predictions
from nemo_rl.policy.launch_cost import pipeline_of
from nemo_rl.policy.memory import token_budgets
from nemo_rl.policy.runner import Update
from nemo_rl.policy.worker import PolicyWorker
from nemo_rl.sampling import Sampling

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")


class ModelGroup:
    """This has the `workers` compute on batches, with the model that they know by `name`.

    It divides a batch among the data-parallel groups of that model's layout, and the workers of one
    group get the same samples, on every pipeline stage.
    """

    def __init__(
        self, name: str, config: PolicyConfig, workers: Sequence[Actor[PolicyWorker]]
    ) -> None:
        self.name = name
        self.config = config
        self._workers = workers
        self._stage_size = len(workers) // config.layout.pipeline_parallel_size
        self._data_size = self._stage_size // config.layout.cp_tp_size
        self._pipeline = Pipeline()
        self._holds_gradients = False
        self.version = 0
        """This goes up by one with each step or `resume`, even if no update was applied."""

    def size_micro_batches(
        self, model: ModelConfig, on_gpus: bool, token_limit: int | None = None
    ) -> None:
        """Set the token budgets, once the workers have loaded all their models.

        On GPUs, a budget of "auto" is what fits the worker with the least free memory, capped at
        `token_limit`, but never less than one sample of full length.
        """
        self._min_shared_prefix = results(self.on_all(PolicyWorker.min_shared_prefix, self.name))[0]
        self.tokens_that_fit = None
        if on_gpus:
            fitting = min(results(self.on_all(PolicyWorker.tokens_that_fit, self.name)))
            self.tokens_that_fit = min(fitting, token_limit or fitting)
        self.budgets = token_budgets(self.config, self.tokens_that_fit)
        layout = self.config.layout
        self._pipeline = pipeline_of(self.config, layout, model.costs, model.dimensions.blocks)

    @property
    def tokens_to_fill(self) -> int:
        """A batch of fewer tokens than this leaves the workers partly idle."""
        return self._data_size * self._pipeline.tokens_to_fill(self.budgets.train)

    def on_all(
        self, method: Callable[Concatenate[PolicyWorker, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> list[Pending[R]]:
        """Start the same call on every worker, and return without waiting for the results."""
        return [worker.call(method, *args, **kwargs) for worker in self._workers]

    def on_each(
        self, method: Callable[[PolicyWorker, T], R], arguments: Sequence[T]
    ) -> list[Pending[R]]:
        """Start a call on every worker, each with its own one of `arguments`."""
        pairs = zip(self._workers, arguments, strict=True)
        return [worker.call(method, argument) for worker, argument in pairs]

    def predict(self, batch: Batch, sampling: Sampling) -> Predictions:
        """Return what the model's head predicts for the targets of `batch`, in its order."""
        return self._predict(batch, sampling, self.name)

    def old_logprobs(self, batch: Batch, sampling: Sampling, loss_fn: LossFunction) -> Logprobs:
        """Return the log-probabilities that an update on `batch` would compute now, bit for bit.

        Rounding depends on the shapes of the micro-batches, so `batch` is divided exactly as the
        update would divide it. That needs `loss_fn`, which may spare some samples their backward
        pass.
        """
        plans = self._plan_update(batch, loss_fn)
        by_kind = (self._for_each_worker(batch, plan) for plan in plans)
        calls = [
            worker.call(PolicyWorker.old_logprobs, with_grad, sampling, forward_only, self.name)
            for worker, with_grad, forward_only in zip(self._workers, *by_kind, strict=True)
        ]
        logprobs: Logprobs = self._joined(results(calls), batch, _chained(*plans))
        return logprobs

    def train(
        self, batches: Sequence[Batch], sampling: Sampling, loss_fn: LossFunction
    ) -> list[Update]:
        """Take one step: an update for each of `batches`, then one advance of the LR schedule."""
        return self.start_training(batches, sampling, loss_fn)()

    def start_training(
        self,
        batches: Sequence[Batch],
        sampling: Sampling,
        loss_fn: LossFunction,
        advances_schedule: bool = True,
    ) -> Callable[[], list[Update]]:
        """Send the workers the first update of `train`, and return a function that does the rest.

        Work that the controller does before it calls that function overlaps with that update.
        If `advances_schedule` is false, the caller must `advance_schedule` once in each step.
        """
        first, *later = batches
        finish_first = self._start_update(first, sampling, loss_fn)

        def finish() -> list[Update]:
            updates = [finish_first()]
            updates += [self._start_update(batch, sampling, loss_fn)() for batch in later]
            self.version += 1
            if advances_schedule:
                self.advance_schedule()
            return updates

        return finish

    def start_accumulating(
        self, batch: Batch, sampling: Sampling, loss_fn: LossFunction
    ) -> Callable[[], Tensor | None]:
        """Have the workers add the gradient of `batch` to an update that has several batches.

        No weight changes until `apply_accumulated`. The function that this returns waits for the
        workers, and gives the `Loss.per_target` of `batch`, in its order.
        """
        calls, plan = self._send(PolicyWorker.add_to_update, batch, sampling, loss_fn)
        self._holds_gradients = True
        return lambda: self._joined_per_target(results(calls), batch, plan)

    def apply_accumulated(self) -> Update:
        """Take the step that `train` would take on all the accumulated batches, joined."""
        update = results(self.on_all(PolicyWorker.finish_update, self.name))[0]
        self._holds_gradients = False
        self.version += 1
        self.advance_schedule()
        return update

    def advance_schedule(self) -> None:
        """Move the learning rate on to that of the next step."""
        results(self.on_all(PolicyWorker.finish_step, self.name))

    def save(self, folder: Path, with_optimizer: bool) -> None:
        """Have every worker write its shards into `folder`."""
        results(self.on_all(PolicyWorker.save, folder, with_optimizer, self.name))

    def save_in_background(self, folder: Path, with_optimizer: bool) -> list[Pending[None]]:
        """Have every worker copy its shards to the host, and start to write them into `folder`.

        The model may train as soon as this returns. The writes that it returns must have ended
        before it is called again.
        """
        results(self.on_all(PolicyWorker.copy_to_host, with_optimizer, self.name))
        save = PolicyWorker.save_host_copy
        return [worker.call_in_background(save, folder, self.name) for worker in self._workers]

    def resume(self, folder: Path, step: int) -> None:
        """Have every worker load what `save` wrote into `folder` at `step`."""
        results(self.on_all(PolicyWorker.resume, folder, step, self.name))
        self.version += 1

    def _predict(self, batch: Batch, sampling: Sampling, model: str) -> Predictions:
        """Run `model`, which must have this one's layout, on `batch` with gradients off."""
        plan = self._plan(batch, range(len(batch)), self._forward_only_budget)
        calls = [
            worker.call(PolicyWorker.predict, micro_batches, sampling, model)
            for worker, micro_batches in zip(
                self._workers, self._for_each_worker(batch, plan), strict=True
            )
        ]
        return self._joined(results(calls), batch, plan)

    def _start_update(
        self, batch: Batch, sampling: Sampling, loss_fn: LossFunction
    ) -> Callable[[], Update]:
        """Send each worker its micro-batches, and return a function that waits for the update."""
        calls, plan = self._send(PolicyWorker.update, batch, sampling, loss_fn)

        def finish() -> Update:
            updates = results(calls)
            by_worker = [update.per_target for update in updates]
            return replace(updates[0], per_target=self._joined_per_target(by_worker, batch, plan))

        return finish

    def _send(
        self,
        method: Callable[[PolicyWorker, list[Batch], Sampling, LossFunction, list[Batch], str], R],
        batch: Batch,
        sampling: Sampling,
        loss_fn: LossFunction,
    ) -> tuple[list[Pending[R]], Plan]:
        """Have the workers train on `batch`. Return their calls, and the plan that they follow."""
        plans = self._plan_update(batch, loss_fn)
        by_kind = (self._for_each_worker(batch, plan) for plan in plans)
        calls = [
            worker.call(method, with_grad, sampling, loss_fn, forward_only, self.name)
            for worker, with_grad, forward_only in zip(self._workers, *by_kind, strict=True)
        ]
        return calls, _chained(*reversed(plans))  # The forward-only micro-batches run first.

    def _joined_per_target(
        self, by_worker: Sequence[Tensor | None], batch: Batch, plan: Plan
    ) -> Tensor | None:
        of_last_stage = [values for values in by_worker if values is not None]
        by_data_rank = of_last_stage[:: self.config.layout.cp_tp_size]
        return _in_batch_order(by_data_rank, batch, plan) if of_last_stage else None

    @property
    def _forward_only_budget(self) -> int:
        """While workers hold gradients, only training's own budget is known to fit in memory."""
        return min(self.budgets) if self._holds_gradients else self.budgets.logprob

    def _plan_update(self, batch: Batch, loss_fn: LossFunction) -> tuple[Plan, Plan]:
        """Plan the micro-batches that get a backward pass, and those that run forward only."""
        zero_gradient = None
        if isinstance(loss_fn, PredictsZeroGradient):
            zero_gradient = loss_fn.zero_gradient(batch)
        with_grad, forward_only = split_forward_only(batch, zero_gradient)
        return (
            self._plan(batch, with_grad, self.budgets.train),
            self._plan(batch, forward_only, self._forward_only_budget),
        )

    def _plan(self, batch: Batch, samples: Sequence[int], budget: int) -> Plan:
        """Divide the `samples` of `batch` into micro-batches for each data-parallel rank."""
        data_size = self._data_size
        if not samples:
            return [[] for _ in range(data_size)]
        chosen = batch if len(samples) == len(batch) else batch.select(samples)
        plan = plan_for(chosen, data_size, budget, self._min_shared_prefix, self._pipeline)
        return [
            [[samples[index] for index in micro_batch] for micro_batch in rank_plan]
            for rank_plan in plan
        ]

    def _for_each_worker(self, batch: Batch, plan: Plan) -> list[list[Batch]]:
        """Return each worker's micro-batches.

        `plan` has one entry for each data-parallel group. The TP x CP workers of a group all get
        that entry's micro-batches, on every stage.
        """
        by_data_rank = [
            [batch.select(samples) for samples in micro_batches] for micro_batches in plan
        ]
        return [
            micro_batches
            for _ in range(self.config.layout.pipeline_parallel_size)
            for micro_batches in by_data_rank
            for _ in range(self.config.layout.cp_tp_size)
        ]

    def _joined(self, by_worker: Sequence[Predictions], batch: Batch, plan: Plan) -> Predictions:
        by_data_rank = by_worker[-self._stage_size :: self.config.layout.cp_tp_size]
        fields = zip(*by_data_rank, strict=True)
        return by_data_rank[0]._make(_in_batch_order(field, batch, plan) for field in fields)


def _in_batch_order(by_data_rank: Sequence[Tensor], batch: Batch, plan: Plan) -> Tensor:
    """Join the ranks' values [targets, ...], and undo the plan's reordering of the samples."""
    order = [sample for rank_plan in plan for micro_batch in rank_plan for sample in micro_batch]
    joined = torch.cat([*by_data_rank])
    pieces = dict(zip(order, joined.split(batch.target_counts[order].tolist()), strict=True))
    return torch.cat([pieces[sample] for sample in range(len(batch))])


def _chained(first: Plan, second: Plan) -> Plan:
    """Return the plan in which each rank runs its micro-batches of `first`, and then `second`."""
    return [before + after for before, after in zip(first, second, strict=True)]
