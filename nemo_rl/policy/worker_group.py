"""`Policy` lets the controller use all the training workers of a run as one model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor

from nemo_rl.batch.batch import Batch
from nemo_rl.batch.microbatches import Plan, plan_for, split_forward_only, tokens_to_fill
from nemo_rl.cluster.actors import Actor, Pending, results
from nemo_rl.cluster.base import Cluster
from nemo_rl.config.base_run import Device
from nemo_rl.config.policy import PolicyConfig
from nemo_rl.hf.pretrained import HfCheckpoint
from nemo_rl.kernels.logprobs_chunked import Logprobs
from nemo_rl.losses.base import LossFunction, PredictsZeroGradient
from nemo_rl.policy.memory import token_budgets
from nemo_rl.policy.runner import Update
from nemo_rl.policy.trainer import check_model_name
from nemo_rl.policy.worker import PolicyWorker, RankInfo
from nemo_rl.sampling import Sampling

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")


class Policy:
    """A policy starts one worker on each of `devices`, and has them compute on batches.

    It divides a batch among the data-parallel groups, and the workers of one group get the same
    samples, on every pipeline stage. The workers hold no model until `load` is called.
    """

    def __init__(self, cluster: Cluster, config: PolicyConfig, devices: Sequence[Device]) -> None:
        self.config = config
        self.devices = devices
        self._cluster = cluster
        self._stage_size = len(devices) // config.layout.pipeline_parallel_size
        self._data_size = self._stage_size // config.layout.cp_tp_size
        self._holds_gradients = False
        self.version = 0
        """This goes up by one with each step or `resume`, even if no update was applied."""
        self._workers: list[Actor[PolicyWorker]] = [
            cluster.spawn(
                f"policy {rank}",
                PolicyWorker.__module__,
                node,
                range(len(cluster.nodes[node].gpu_ids)),
                config.dtensor_cfg.env_vars,
            )
            for rank, (node, _) in enumerate(devices)
        ]

    def load(
        self,
        base_model: HfCheckpoint,
        frozen_models: Sequence[str],
        token_limit: int | None,
        engine_memory_fraction: float,
    ) -> None:
        """Load the policy and the named `frozen_models` on every worker, and set token budgets.

        On GPUs, a budget of "auto" is what fits the worker with the least free memory, capped at
        `token_limit`, but never less than one sample of full length. `engine_memory_fraction` of
        each GPU is left to colocated engines that never sleep.
        """
        self._models = ("policy", *frozen_models)
        on_gpus = self._cluster.device_type == "cuda"
        rendezvous = self._cluster.rendezvous(self.devices[0].node)
        building = []
        for rank, (worker, (_, index)) in enumerate(zip(self._workers, self.devices, strict=True)):
            device = torch.device("cuda", index) if on_gpus else torch.device("cpu")
            rank_info = RankInfo(
                rendezvous, rank, len(self._workers), device, engine_memory_fraction
            )
            building.append(
                worker.build(PolicyWorker, rank_info, self.config, base_model, frozen_models)
            )
        results(building)
        self.device_name = results(self.on_all(PolicyWorker.device_name))[0]
        self.kernels = results(self.on_all(PolicyWorker.kernels))[0]
        self._min_shared_prefix = results(self.on_all(PolicyWorker.min_shared_prefix))[0]
        self.tokens_that_fit = None
        if on_gpus:
            fitting = min(results(self.on_all(PolicyWorker.tokens_that_fit)))
            self.tokens_that_fit = min(fitting, token_limit or fitting)
        self.budgets = token_budgets(self.config, self.tokens_that_fit)

    @property
    def tokens_to_fill(self) -> int:
        """A batch of fewer tokens than this leaves the workers partly idle."""
        stages = self.config.layout.pipeline_parallel_size
        return tokens_to_fill(self._data_size, self.budgets.train, stages)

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

    def logprobs(self, batch: Batch, sampling: Sampling, model: str = "policy") -> Logprobs:
        """Return the named model's log-probabilities of the targets of `batch`, in its order."""
        check_model_name(model, self._models)
        plan = self._plan(batch, range(len(batch)), self._forward_only_budget)
        calls = [
            worker.call(PolicyWorker.logprobs, micro_batches, sampling, model)
            for worker, micro_batches in zip(
                self._workers, self._for_each_worker(batch, plan), strict=True
            )
        ]
        return self._joined_logprobs(results(calls), batch, plan)

    def old_logprobs(self, batch: Batch, sampling: Sampling, loss_fn: LossFunction) -> Logprobs:
        """Return the log-probabilities that an update on `batch` would compute now, bit for bit.

        Rounding depends on the shapes of the micro-batches, so `batch` is divided exactly as the
        update would divide it. That needs `loss_fn`, which may spare some samples their backward
        pass.
        """
        plans = self._plan_update(batch, loss_fn)
        by_kind = (self._for_each_worker(batch, plan) for plan in plans)
        calls = [
            worker.call(PolicyWorker.old_logprobs, with_grad, sampling, forward_only)
            for worker, with_grad, forward_only in zip(self._workers, *by_kind, strict=True)
        ]
        return self._joined_logprobs(results(calls), batch, _chained(*plans))

    def train(
        self, batches: Sequence[Batch], sampling: Sampling, loss_fn: LossFunction
    ) -> list[Update]:
        """Take one step: an update for each of `batches`, then one advance of the LR schedule."""
        return self.start_training(batches, sampling, loss_fn)()

    def start_training(
        self, batches: Sequence[Batch], sampling: Sampling, loss_fn: LossFunction
    ) -> Callable[[], list[Update]]:
        """Send the workers the first update of `train`, and return a function that does the rest.

        Work that the controller does before it calls that function overlaps with that update.
        """
        first, *later = batches
        finish_first = self._start_update(first, sampling, loss_fn)

        def finish() -> list[Update]:
            updates = [finish_first()]
            updates += [self._start_update(batch, sampling, loss_fn)() for batch in later]
            self._finish_step()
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
        update = results(self.on_all(PolicyWorker.finish_update))[0]
        self._holds_gradients = False
        self._finish_step()
        return update

    def save(self, folder: Path, with_optimizer: bool) -> None:
        """Have every worker write its shards into `folder`."""
        results(self.on_all(PolicyWorker.save, folder, with_optimizer))

    def save_in_background(self, folder: Path, with_optimizer: bool) -> list[Pending[None]]:
        """Have every worker copy its shards to the host, and start to write them into `folder`.

        The policy may train as soon as this returns. The writes that it returns must have ended
        before it is called again.
        """
        results(self.on_all(PolicyWorker.copy_to_host, with_optimizer))
        save = PolicyWorker.save_host_copy
        return [worker.call_in_background(save, folder) for worker in self._workers]

    def resume(self, folder: Path, step: int) -> None:
        """Have every worker load what `save` wrote into `folder` at `step`."""
        results(self.on_all(PolicyWorker.resume, folder, step))
        self.version += 1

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
        method: Callable[[PolicyWorker, list[Batch], Sampling, LossFunction, list[Batch]], R],
        batch: Batch,
        sampling: Sampling,
        loss_fn: LossFunction,
    ) -> tuple[list[Pending[R]], Plan]:
        """Have the workers train on `batch`. Return their calls, and the plan that they follow."""
        plans = self._plan_update(batch, loss_fn)
        by_kind = (self._for_each_worker(batch, plan) for plan in plans)
        calls = [
            worker.call(method, with_grad, sampling, loss_fn, forward_only)
            for worker, with_grad, forward_only in zip(self._workers, *by_kind, strict=True)
        ]
        return calls, _chained(*reversed(plans))  # The forward-only micro-batches run first.

    def _finish_step(self) -> None:
        results(self.on_all(PolicyWorker.finish_step))
        self.version += 1

    def _joined_per_target(
        self, by_worker: Sequence[Tensor | None], batch: Batch, plan: Plan
    ) -> Tensor | None:
        of_last_stage = [values for values in by_worker if values is not None]
        return self._in_batch_order(of_last_stage, batch, plan) if of_last_stage else None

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
        stages = self.config.layout.pipeline_parallel_size
        return [
            [[samples[index] for index in micro_batch] for micro_batch in rank_plan]
            for rank_plan in plan_for(chosen, data_size, budget, self._min_shared_prefix, stages)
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

    def _joined_logprobs(self, by_worker: Sequence[Logprobs], batch: Batch, plan: Plan) -> Logprobs:
        fields = zip(*by_worker[-self._stage_size :], strict=True)
        return Logprobs(*(self._in_batch_order(field, batch, plan) for field in fields))

    def _in_batch_order(self, by_worker: Sequence[Tensor], batch: Batch, plan: Plan) -> Tensor:
        """Join the last stage's values [targets], and undo the plan's reordering of the samples."""
        order = [
            sample for rank_plan in plan for micro_batch in rank_plan for sample in micro_batch
        ]
        joined = torch.cat([*by_worker[:: self.config.layout.cp_tp_size]])
        pieces = dict(zip(order, joined.split(batch.target_counts[order].tolist()), strict=True))
        return torch.cat([pieces[sample] for sample in range(len(batch))])


def _chained(first: Plan, second: Plan) -> Plan:
    """Return the plan in which each rank runs its micro-batches of `first`, and then `second`."""
    return [before + after for before, after in zip(first, second, strict=True)]
