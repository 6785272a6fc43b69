"""One rank's share of the policy: its model, its optimizer and its updates. It knows no Ray."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn

from nemo_rl.batch.batch import Batch
from nemo_rl.batch.packing import PackedRow
from nemo_rl.checkpoint import dcp
from nemo_rl.config.policy import PolicyConfig
from nemo_rl.errors import RunStopped
from nemo_rl.hf.pretrained import HfCheckpoint
from nemo_rl.kernels.logprobs_chunked import Logprobs
from nemo_rl.losses.base import LossFunction
from nemo_rl.models.causal_lm import CausalLM
from nemo_rl.models.moe.expert_load import ExpertLoad
from nemo_rl.models.moe.router_replay import RouterReplay
from nemo_rl.parallel.fsdp import reshard
from nemo_rl.parallel.gradients import parameter_groups, scale_gradients, squared_norms
from nemo_rl.policy.backends import prepare
from nemo_rl.policy.non_finite import NonFiniteWatch
from nemo_rl.policy.optimizer import Schedule, build_optimizer
from nemo_rl.sampling import Sampling

MAX_NON_FINITE_UPDATES = 3

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Update:
    """The same on every rank."""

    loss: float
    grad_norm: float
    """Before clipping."""
    lr: float
    applied: bool
    flops: float
    sums: dict[str, float]


class Trainer:
    def __init__(
        self, config: PolicyConfig, source: HfCheckpoint, device: torch.device, with_reference: bool
    ) -> None:
        self.config, self.device, self._source = config, device, source
        self._dtype: torch.dtype = getattr(torch, config.precision)
        balancing = config.router_aux_loss_coef > 0
        parsed, tower = source.config.parsed, source.config.tower
        self._lora = source.config.lora
        if config.dtensor_cfg.lora_cfg.enabled != (self._lora is not None):
            raise ValueError("the config of `source` must come from `with_lora` of this lora_cfg")
        master = self._dtype if self._lora else torch.float32
        exact = source.float32_weights
        self.model = self._loaded(CausalLM(parsed, master, balancing, tower, exact))
        self.reference = None
        if with_reference and not self._lora:
            frozen = CausalLM(parsed, self._dtype, tower=tower, float32_weights=exact)
            self.reference = self._loaded(frozen.requires_grad_(False))
        self.optimizer = build_optimizer(parameter_groups(self.model), config.optimizer)
        self.schedule = Schedule(self.optimizer, config.scheduler)
        self._watch, self._non_finite_updates = NonFiniteWatch(self.model), 0
        self._updates = 0
        self._expert_load = ExpertLoad({}, self.model.mesh.cp_tp)
        replayed = self.model.routers if config.router_replay.enabled else {}
        self._replay = RouterReplay(replayed, self.model.mesh.cp_tp)
        self.model.shares_prefixes &= not replayed  # Its samples may have been routed apart.

    def count_expert_load(self) -> None:
        """In the `sums` of every update. Call this before the first pass."""
        self._expert_load = ExpertLoad(self.model.routers, self.model.mesh.cp_tp)

    @torch.no_grad()
    def logprobs(
        self, micro_batches: Sequence[Batch], sampling: Sampling, reference: bool = False
    ) -> Logprobs:
        """For the targets of all `micro_batches`, on the CPU."""
        model = self.reference if reference and not self._lora else self.model
        assert model is not None
        rows = (self._packed(model, batch) for batch in micro_batches)
        with self._lora.switched_off(model) if reference and self._lora else nullcontext():
            parts = [model(row, sampling, self.config.logprob_chunk_size).logprobs for row in rows]
        return Logprobs(*(torch.cat(part).cpu() for part in zip(*parts, strict=True)))

    def old_logprobs(
        self, micro_batches: Sequence[Batch], sampling: Sampling, forward_only: Sequence[Batch] = ()
    ) -> Logprobs:
        """Exactly what `update` would now compute for these micro-batches, on the CPU.

        Compiled blocks and the head use other kernels when gradients are off, and those round
        differently. So gradients are on wherever the update has them on.
        """
        parts = []
        for batches, with_gradients in ((micro_batches, True), (forward_only, False)):
            with torch.set_grad_enabled(with_gradients):
                parts += [self._detached_logprobs(batch, sampling) for batch in batches]
        reshard(self.model)
        return Logprobs(*(torch.cat(part).cpu() for part in zip(*parts, strict=True)))

    def update(
        self,
        micro_batches: Sequence[Batch],
        sampling: Sampling,
        loss_fn: LossFunction,
        forward_only: Sequence[Batch] = (),
    ) -> Update:
        """One optimizer step. The micro-batches in `forward_only` count, but get no backward pass.

        Every rank must bring the same number of each kind.
        """
        sums = self.accumulate_gradients(micro_batches, sampling, loss_fn, forward_only)
        weight, lr = sums.pop("weight"), float(self.optimizer.param_groups[0]["lr"])
        grad_norm = self.apply_gradients(weight) if weight else 0.0
        self.optimizer.zero_grad()
        self._updates += 1
        loss = sums.pop("total") / weight if weight else 0.0
        applied = weight > 0 and math.isfinite(grad_norm)
        return Update(loss, grad_norm, lr, applied, sums.pop("flops"), sums)

    def accumulate_gradients(
        self,
        micro_batches: Sequence[Batch],
        sampling: Sampling,
        loss_fn: LossFunction,
        forward_only: Sequence[Batch] = (),
    ) -> dict[str, float]:
        """Leaves the gradient of the loss's total, and returns its sums, both over all ranks."""
        self._watch.clear()
        sums: dict[str, Tensor] = defaultdict(
            lambda: torch.zeros((), dtype=torch.float64, device=self.device)
        )
        for batches, with_backward in ((forward_only, False), (micro_batches, True)):
            for number, batch in enumerate(batches):
                if self._lora:
                    self._lora.choose_masks(self.model, self._updates, number)
                with torch.set_grad_enabled(with_backward):
                    shares = self._pass(batch, sampling, loss_fn)
                for name, value in shares.items():
                    sums[name] += value
        totals = torch.stack(list(sums.values()))
        if self.model.mesh.cp_tp.rank > 0:
            totals.zero_()  # All ranks of a row have the same sums.
        dist.all_reduce(totals)
        return dict(zip(sums, totals.tolist(), strict=True)) | self._expert_load.take()

    def apply_gradients(self, weight: float) -> float:
        """Divide by `weight`, clip and step, unless the norm, which is returned, is not finite."""
        squares = squared_norms(self.model)
        norm = math.sqrt(sum(squares.values())) / weight
        if not math.isfinite(norm):
            self._non_finite_updates += 1
            origin = self._watch.origin(squares)
            if self._non_finite_updates >= MAX_NON_FINITE_UPDATES:
                raise RunStopped(
                    f"the gradient was not finite in {self._non_finite_updates} updates in a row, "
                    f"none of which was applied; {origin}"
                )
            if dist.get_rank() == 0:
                log.warning("Skipping an update whose gradient is not finite; %s.", origin)
            return norm
        self._non_finite_updates = 0
        limit = self.config.max_grad_norm or math.inf
        scale_gradients(self.model, (limit / norm if norm > limit else 1.0) / weight)
        self.optimizer.step()
        return norm

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """For a generator: whole tensors, as the forward pass sees them. All ranks must iterate."""
        state, uncast = self.model.state_dict(keep_vars=True), self.model.float32_weights

        def gathered(name: str, dtype: torch.dtype) -> Tensor:
            return self.model.shard_specs[name].full_tensor(state[name], dtype, self.device)

        for name, parts in groupby(
            self._source.engine_names.items(), lambda entry: entry[1].weight
        ):
            is_cast = isinstance(state[name], nn.Parameter) and name not in uncast
            whole = gathered(name, self._dtype if is_cast else state[name].dtype)
            if self._lora and (factors := self._lora.factors(name)):
                whole = self._lora.merged(whole, *(gathered(it, torch.float32) for it in factors))
            yield from ((sent_as, place.of(whole)) for sent_as, place in parts)
        yield from ((name, it.to(self.device)) for name, it in self._source.read_towers())

    def save(self, folder: Path, with_optimizer: bool) -> None:
        dcp.save_weights(self.model, folder / "weights", self._lora)
        if with_optimizer:
            dcp.save_optimizer(self.model, self.optimizer, folder / "optimizer")

    def resume(self, folder: Path, step: int) -> None:
        """The reference stays the starting model."""
        dcp.load_weights(self.model, folder / "weights", self._lora)
        if (folder / "optimizer").exists():
            dcp.load_optimizer(self.model, self.optimizer, folder / "optimizer")
        self.schedule.advance(step)
        self._updates = step  # Only SFT has dropout, and each of its steps is one update.

    def _packed(self, model: CausalLM, batch: Batch) -> PackedRow:
        """For the next pass."""
        row = model.pack(*batch.samples(), batch.images)
        self._replay.follow(batch.get("routed_experts"), batch.lengths.tolist(), row)
        return row

    def _detached_logprobs(self, batch: Batch, sampling: Sampling) -> Logprobs:
        """What the pass saved for a backward pass is freed as this returns."""
        row = self._packed(self.model, batch)
        logprobs = self.model(row, sampling, self.config.logprob_chunk_size).logprobs
        return Logprobs(*(part.detach() for part in logprobs))

    def _pass(
        self, batch: Batch, sampling: Sampling, loss_fn: LossFunction
    ) -> dict[str, Tensor | float]:
        """One micro-batch's sums, and its backward pass if gradients are on."""
        row = self._packed(self.model, batch)
        with self._expert_load.counting(row, batch.lengths):
            logprobs, imbalance = self.model(row, sampling, self.config.logprob_chunk_size)
        loss = loss_fn(logprobs, batch.to(self.device))
        shares, total = loss.sums | {"total": loss.total, "weight": loss.weight}, loss.total
        if imbalance is not None:
            shares["router_aux_loss"] = imbalance
            total = total + self.config.router_aux_loss_coef * imbalance
        flops = self.model.costs.training_flops(row, torch.is_grad_enabled())
        if torch.is_grad_enabled():
            total.backward()
        return {name: value.detach() for name, value in shares.items()} | {"flops": flops}

    def _loaded(self, model: CausalLM) -> CausalLM:
        prepare(model, self.config, self.device, self._lora)
        self._source.load_into(model)
        if self._lora:
            self._lora.initialize(model)
        return model
