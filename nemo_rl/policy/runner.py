"""A runner computes with one rank's shard of one model, and trains it if it has an optimizer."""

import logging
import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from torch.profiler import record_function

from nemo_rl.batch.batch import Batch
from nemo_rl.batch.packing import PackedRow
from nemo_rl.checkpoint import dcp
from nemo_rl.config.policy import PolicyConfig
from nemo_rl.errors import RunStopped
from nemo_rl.hf.pretrained import HfCheckpoint
from nemo_rl.losses.base import LossFunction
from nemo_rl.models.causal_lm import CausalLM, Output
from nemo_rl.models.heads import Head, Predictions
from nemo_rl.models.moe.expert_load import ExpertLoad
from nemo_rl.models.moe.router_replay import replay_routing
from nemo_rl.models.mtp import MTP_PREFIX
from nemo_rl.parallel.fsdp import keeping_gathered, reshard
from nemo_rl.parallel.gradients import scale_gradients, squared_norms
from nemo_rl.parallel.pipeline import run_pipeline, summing_tied_gradients
from nemo_rl.parallel.stages import Part
from nemo_rl.policy.backends import prepare
from nemo_rl.policy.non_finite import NonFiniteWatch
from nemo_rl.policy.optimizer import Schedule, optimizer_for, zero_router_gradients
from nemo_rl.policy.passes import LossSums, PackedPasses, Predicting, RunPart, warm_up_part
from nemo_rl.sampling import Sampling

MAX_NON_FINITE_UPDATES = 3

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Update:
    """This is the outcome of one optimizer step. All but `per_target` is the same on every rank."""

    loss: float
    """This is the summed `Loss.total` divided by the summed `Loss.weight`, or 0 if that is 0.

    It does not include the routers' auxiliary loss.
    """
    grad_norm: float
    """This is the gradient's norm before clipping, or 0 if no token counted."""
    lr: float
    applied: bool
    """It is false if the step was skipped: no token counted, or the gradient was not finite."""
    flops: float
    """This estimates the floating-point operations of the update's passes, on all ranks."""
    sums: dict[str, float]
    """These are the loss function's own sums over all ranks, and the routers' metrics."""
    per_target: Tensor | None = field(default=None, compare=False)
    """[targets] This joins the `Loss.per_target` of the micro-batches, if any, on the CPU.

    A runner returns those of its own micro-batches, with the forward-only ones first. `Policy`
    returns those of the whole batch, in the batch's order.
    """


@dataclass
class _OpenUpdate:
    """This is what a runner keeps from an update's first micro-batch until its last."""

    sums: LossSums
    at_end: ExitStack
    micro_batches: int = 0
    """So many have had their backward pass."""


class ModelRunner:
    """A runner holds one parallelized model, its head, and an optimizer unless it is `frozen`.

    `group` has the ranks that hold the model between them, by default all ranks. They must make the
    same calls, with the same number of micro-batches. Only the last pipeline stage has predictions,
    and the others return None for them. The default `head` predicts log-probabilities.
    """

    def __init__(
        self,
        config: PolicyConfig,
        base_model: HfCheckpoint,
        device: torch.device,
        group: dist.ProcessGroup | None = None,
        *,
        frozen: bool = False,
        head: Head | None = None,
    ) -> None:
        self.config = config
        self.base_model = base_model
        self.device = device
        self.lora = base_model.config.lora
        if config.dtensor_cfg.lora_cfg.enabled != (self.lora is not None):
            raise ValueError("`base_model.config` must come from `with_lora` of this lora_cfg")
        self._compute_dtype: torch.dtype = getattr(torch, config.precision)
        self.model = self._load_model(group, frozen, head)

        self.optimizer: Optimizer | None = None
        self._replays_routing = False
        if frozen:
            return
        self.optimizer = optimizer_for(self.model, config.optimizer, config.freeze_moe_router)
        self.schedule = Schedule(self.optimizer, config.scheduler)
        self._updates = 0
        self._open_update: _OpenUpdate | None = None
        self._non_finite_updates = 0
        self._watch = NonFiniteWatch(self.model)
        self._expert_load = ExpertLoad({}, self.model.mesh)
        if config.router_replay.enabled and self.model.routed_layers:
            replay_routing(self.model.blocks, self.model.routers)
            self._replays_routing = True

    def count_expert_load(self, bias_rate: float = 0.0) -> None:
        """Add the `expert_load/` metrics to the `sums` of every update, if the model has experts.

        Each update that is applied then moves any router's bias by `bias_rate`, to even that load.
        Call this before the first pass.
        """
        model = self.model
        shape = model.routed_layers, model.dimensions.experts
        self._expert_load = ExpertLoad(model.routers, model.mesh, shape, bias_rate)

    def pack(self, batch: Batch, index: int = 0) -> PackedRow:
        """Pack `batch`, which is micro-batch number `index` of an update.

        Under router replay the row gets the batch's `routed_experts`, if it has that column. Under
        LoRA it gets a dropout key, which is all that `index` affects. The runner keeps nothing
        about the row, so the passes of several micro-batches may interleave.
        """
        experts = batch.routed_experts() if self._replays_routing else None
        row = self.model.pack(*batch.samples(), batch.images, experts)
        if (candidates := batch.get("candidates")) is not None:
            row = replace(row, candidates=candidates.to(self.device, non_blocking=True))
        if self.lora and self.optimizer:
            row = replace(row, dropout_key=self.lora.dropout_key(self._updates, index))
        return row

    def forward(
        self,
        row: PackedRow,
        sampling: Sampling,
        part: Part | None = None,
        hidden: Tensor | None = None,
        is_training: bool = False,
    ) -> Output:
        """Run the model and its head on one packed row, or run one `part` of a pipeline.

        Any MTP head runs too if `is_training` and gradients are on.
        """
        chunk_size = self.config.logprob_chunk_size
        with_mtp = is_training and torch.is_grad_enabled()
        with record_function("forward"):
            output: Output = self.model(row, sampling, chunk_size, part, hidden, with_mtp)
        return output

    @torch.no_grad()
    def predict(self, micro_batches: Sequence[Batch], sampling: Sampling) -> Predictions:
        """Return the head's predictions for the targets of all `micro_batches`, on the CPU."""
        return _joined(self._detached_predictions(micro_batches, sampling))

    def predict_as_in_update(
        self, micro_batches: Sequence[Batch], sampling: Sampling, forward_only: Sequence[Batch] = ()
    ) -> Predictions:
        """Return exactly what `update` would now predict for these micro-batches, on the CPU.

        The targets of `micro_batches` come first, and then those of `forward_only`. Compiled blocks
        and the head use other kernels when gradients are off, and those round differently. So, as
        in the update, gradients are on for `micro_batches` and off for `forward_only`, although no
        backward pass runs here.
        """
        parts = []
        for batches, with_gradients in ((micro_batches, True), (forward_only, False)):
            with torch.set_grad_enabled(with_gradients):
                parts += self._detached_predictions(batches, sampling)
        reshard(self.model)
        return _joined(parts)

    def update(
        self,
        micro_batches: Sequence[Batch],
        sampling: Sampling,
        loss_fn: LossFunction,
        forward_only: Sequence[Batch] = (),
    ) -> Update:
        """Take a whole update: call `add_to_update` once, and then `finish_update`."""
        per_target = self.add_to_update(micro_batches, sampling, loss_fn, forward_only)
        return replace(self.finish_update(), per_target=per_target)

    def add_to_update(
        self,
        micro_batches: Sequence[Batch],
        sampling: Sampling,
        loss_fn: LossFunction,
        forward_only: Sequence[Batch] = (),
    ) -> Tensor | None:
        """Run some of an update's micro-batches, and return their `Update.per_target`.

        The micro-batches in `forward_only` count towards the loss, but get no backward pass. All
        ranks must pass the same number of `micro_batches`, and the same number of `forward_only`
        ones. How an update is divided among calls changes only its rounding, and `predict` may be
        called between them.
        """
        self._require_optimizer()
        update = self._open_update = self._open_update or self._begin_update()
        for batches, with_backward in ((forward_only, False), (micro_batches, True)):
            run_part = partial(update.sums.run_part, sampling, loss_fn, batches)
            with torch.set_grad_enabled(with_backward):
                self._run(batches, run_part, with_backward, first_index=update.micro_batches)
        update.micro_batches += len(micro_batches)
        return update.sums.take_per_target()

    def finish_update(self) -> Update:
        """Step the optimizer on all that `add_to_update` has run, and zero the gradient.

        The optimizer step is skipped if the loss's weight is 0 or the gradient is not finite, and
        `apply_gradients` may raise `RunStopped`. The learning rate's schedule is not advanced.
        """
        optimizer = self._require_optimizer()
        sums = self._close_update()
        total, weight, flops = sums.pop("total"), sums.pop("weight"), sums.pop("flops")
        lr = float(optimizer.param_groups[0]["lr"])
        with record_function("optimizer_step"):
            grad_norm = self.apply_gradients(weight, sums.get("mtp_targets", 0)) if weight else 0.0
            optimizer.zero_grad()
        self._updates += 1
        loss = total / weight if weight else 0.0
        applied = weight > 0 and math.isfinite(grad_norm)
        if applied:
            self._expert_load.update_biases()
        return Update(loss, grad_norm, lr, applied, flops, sums)

    def accumulate_gradients(
        self,
        micro_batches: Sequence[Batch],
        sampling: Sampling,
        loss_fn: LossFunction,
        forward_only: Sequence[Batch] = (),
    ) -> dict[str, float]:
        """Add the gradient of `Loss.total` to the parameters' gradients, and return `Loss.sums`.

        The gradient and the sums are each added up over the `micro_batches` of all ranks. The
        micro-batches in `forward_only` add to the sums, but not to the gradient. The gradient is
        not yet divided by `Loss.weight`. It includes the gradient of any auxiliary loss of the
        routers. The result also has the keys `total`, `weight` and `flops`.
        """
        self.add_to_update(micro_batches, sampling, loss_fn, forward_only)
        return self._close_update()

    def apply_gradients(self, weight: float, mtp_targets: float = 0) -> float:
        """Divide the gradient by `weight`, clip it, and step the optimizer.

        `weight` is the update's summed `Loss.weight`, such as its number of valid tokens. The
        gradient of an MTP head is divided by `mtp_targets` instead, and is clipped on its own.

        Return the gradient's norm after the division and before clipping. If that is not finite,
        the step is skipped with a warning, and `MAX_NON_FINITE_UPDATES` such updates in a row raise
        `RunStopped`. The caller must zero the gradient afterwards.
        """
        optimizer = self._require_optimizer()
        if self.config.freeze_moe_router:
            zero_router_gradients(self.model)
        squares = squared_norms(self.model)
        of_mtp = {name: it for name, it in squares.items() if name.startswith(MTP_PREFIX)}
        of_model = {name: it for name, it in squares.items() if name not in of_mtp}
        if not math.isfinite(sum(squares.values())):
            self._non_finite_updates += 1
            origin = self._watch.origin(squares)
            if self._non_finite_updates >= MAX_NON_FINITE_UPDATES:
                raise RunStopped(
                    f"the gradient was not finite in {self._non_finite_updates} updates in a row, "
                    f"none of which was applied; {origin}"
                )
            if self.model.mesh.all_stages.rank == 0:
                log.warning("Skipping an update whose gradient is not finite; %s.", origin)
            return sum(squares.values())
        self._non_finite_updates = 0
        norm = self._divide_and_clip(of_model, weight)
        self._divide_and_clip(of_mtp, max(mtp_targets, 1))
        optimizer.step()
        return norm

    def warm_up(self, tokens: int) -> None:
        """Compile and tune the kernels, by a forward and backward pass that changes no weight.

        The pass has as many made-up samples of full length as fit into `tokens`, and at least one.
        All gradients are cleared afterwards.
        """
        length = self.config.max_total_sequence_length
        ids = torch.arange(length) % self.model.config.vocab_size
        samples = [ids.roll(shift) for shift in range(max(1, tokens // length))]
        row = self.model.pack(samples, [torch.arange(length) > 0] * len(samples))
        run_part = partial(warm_up_part, partial(self.forward, is_training=True))
        run_pipeline(self.model, PackedPasses(self.model, 1, lambda _: row, run_part), True)
        self.model.zero_grad()
        self._watch.clear()

    def states(self, with_optimizer: bool) -> dict[str, dcp.State]:
        """Return views of what this rank saves, by the name of its folder in a checkpoint.

        That is its shards of the weights and, if `with_optimizer`, of the optimizer's state. Under
        LoRA the only weights that are saved are the adapters.
        """
        states = {"weights": dcp.weights_state(self.model, self.lora)}
        if with_optimizer:
            states["optimizer"] = dcp.optimizer_state(self.model, self._require_optimizer())
        return states

    def save(self, folder: Path, with_optimizer: bool) -> None:
        """Write this rank's `states` into `folder`. Every rank must call this."""
        for part, state in self.states(with_optimizer).items():
            dcp.save_state(state, folder / part, self.model.mesh.all_stages)

    def resume(self, folder: Path, step: int) -> None:
        """Load what `save` wrote at `step`, and advance the learning rate by `step` steps.

        The runner must not have trained yet. If the optimizer's state was not saved, it starts
        afresh.
        """
        optimizer = self._require_optimizer()
        dcp.load_weights(self.model, folder / "weights", self.lora)
        if (folder / "optimizer").exists():
            dcp.load_optimizer(self.model, optimizer, folder / "optimizer")
        self.schedule.advance(step)
        # `_updates` only seeds LoRA's dropout. Only runs that sample nothing have dropout, and
        # their step is one update.
        self._updates = step

    def _load_model(
        self, group: dist.ProcessGroup | None, frozen: bool, head: Head | None
    ) -> CausalLM:
        # Only weights that are trained need float32 masters.
        trains_all_weights = not (frozen or self.lora)
        with_mtp = self.base_model.config.trains_mtp and not frozen
        in_float32 = self.base_model.float32_weights
        model = CausalLM(
            self.base_model.config.parsed,
            dtype=torch.float32 if trains_all_weights else self._compute_dtype,
            with_aux_loss=not frozen and self.config.router_aux_loss_coef > 0,
            tower=self.base_model.config.tower,
            float32_weights={it for it in in_float32 if with_mtp or not it.startswith(MTP_PREFIX)},
            head=head,
            with_mtp=with_mtp,
        )
        if frozen:
            model.requires_grad_(False)
        prepare(model, self.config, self.device, self.lora, group)
        self.base_model.load_into(model)
        if self.lora:
            self.lora.initialize(model, self.config.dtensor_cfg.lora_cfg.lora_A_init)
        return model

    def _divide_and_clip(self, squares: Mapping[str, float], weight: float) -> float:
        """Scale the gradients that `squares` names, and return their norm before clipping."""
        norm = math.sqrt(sum(squares.values())) / weight
        limit = self.config.max_grad_norm or math.inf
        if squares:
            scale_gradients(self.model, (limit / norm if norm > limit else 1.0) / weight, squares)
        return norm

    def _require_optimizer(self) -> Optimizer:
        if self.optimizer is None:
            raise ValueError("this model is frozen: it has no optimizer, and can only predict")
        return self.optimizer

    def _begin_update(self) -> _OpenUpdate:
        self._watch.clear()
        at_end = ExitStack()
        at_end.enter_context(summing_tied_gradients(self.model))
        aux_loss_coef = self.config.router_aux_loss_coef
        forward = partial(self.forward, is_training=True)
        sums = LossSums(self.model, forward, aux_loss_coef, self._expert_load, self.device)
        return _OpenUpdate(sums, at_end)

    def _close_update(self) -> dict[str, float]:
        """Complete the gradient, and return the update's sums over all ranks."""
        update, self._open_update = self._open_update, None
        if update is None:
            raise ValueError("there is no update to finish; call add_to_update first")
        update.at_end.close()
        of_mtp = {"mtp_loss": 0.0, "mtp_targets": 0.0} if self.base_model.config.trains_mtp else {}
        return of_mtp | update.sums.over_all_ranks() | self._expert_load.take()

    def _run(
        self, batches: Sequence[Batch], run_part: RunPart, with_backward: bool, first_index: int = 0
    ) -> None:
        def pack(index: int) -> PackedRow:
            return self.pack(batches[index], first_index + index)

        passes = PackedPasses(self.model, len(batches), pack, run_part)
        with keeping_gathered(self.model) if len(batches) > 1 else nullcontext():
            run_pipeline(self.model, passes, with_backward)

    def _detached_predictions(
        self, batches: Sequence[Batch], sampling: Sampling
    ) -> list[Predictions]:
        predicting = Predicting(self.forward, sampling)
        self._run(batches, predicting.run_part, with_backward=False)
        return predicting.predictions


class WithoutAdapters:
    """This runs a LoRA model with its adapters off: the base model, at no cost in memory."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner

    def predict(self, micro_batches: Sequence[Batch], sampling: Sampling) -> Predictions:
        """Return the base model's predictions, as `ModelRunner.predict` does."""
        assert self._runner.lora
        with self._runner.lora.switched_off(self._runner.model):
            return self._runner.predict(micro_batches, sampling)


def _joined(parts: Sequence[Predictions]) -> Predictions:
    """Concatenate the predictions of several micro-batches field by field, on the CPU."""
    if not parts:
        return None
    return parts[0]._make(torch.cat(values).cpu() for values in zip(*parts, strict=True))
