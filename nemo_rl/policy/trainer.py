"""One rank's share of the policy: its model, its optimizer and its updates. It knows no Ray."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from nemo_rl.checkpoint import state
from nemo_rl.checkpoint.pretrained import Pretrained
from nemo_rl.config.policy import PolicyConfig
from nemo_rl.data.batch import Batch
from nemo_rl.errors import RunStopped
from nemo_rl.kernels.logprobs import Logprobs
from nemo_rl.kernels.sampling import Sampling
from nemo_rl.models.causal_lm import CausalLM
from nemo_rl.models.costs import training_flops
from nemo_rl.parallel.layout import Layout
from nemo_rl.parallel.packing import pack
from nemo_rl.parallel.parallelize import parallelize
from nemo_rl.parallel.shards import gathered, local, squared_norms
from nemo_rl.policy.objective import Objective
from nemo_rl.policy.optimizer import Schedule, build_optimizer

MAX_NON_FINITE_UPDATES = 3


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
        self, config: PolicyConfig, source: Pretrained, device: torch.device, with_reference: bool
    ) -> None:
        self.config, self.device = config, device
        self._layout = Layout(
            replicas=config.dtensor_cfg.dp_replicate_size,
            compute_dtype=getattr(torch, config.precision),
            activation_checkpointing=config.dtensor_cfg.activation_checkpointing,
            cpu_offload=config.dtensor_cfg.cpu_offload,
        )
        self.model = self._loaded(CausalLM(source.config.parsed), source)
        self.reference = None
        if with_reference:
            frozen = CausalLM(source.config.parsed, self._layout.compute_dtype).requires_grad_(
                False
            )
            self.reference = self._loaded(frozen, source)
        self.optimizer = build_optimizer(self.model.parameters(), config.optimizer)
        self.schedule = Schedule(self.optimizer, config.scheduler)
        self._non_finite_updates = 0

    @torch.no_grad()
    def logprobs(
        self, micro_batches: Sequence[Batch], sampling: Sampling, reference: bool = False
    ) -> Logprobs:
        """For the targets of all `micro_batches`, on the CPU."""
        model = self.reference if reference else self.model
        assert isinstance(model, FSDPModule)
        parts = [
            model(pack(*batch.samples(), self.device), sampling, self.config.logprob_chunk_size)
            for batch in micro_batches
        ]
        model.reshard()  # FSDP keeps the outermost weights gathered, awaiting a backward pass.
        return Logprobs(*(torch.cat(part).cpu() for part in zip(*parts, strict=True)))

    def update(
        self, micro_batches: Sequence[Batch], sampling: Sampling, objective: Objective
    ) -> Update:
        """One optimizer step. Every rank must bring the same number of micro-batches."""
        sums = self.accumulate_gradients(micro_batches, sampling, objective)
        weight, lr = sums.pop("weight"), float(self.optimizer.param_groups[0]["lr"])
        grad_norm = self.apply_gradients(weight) if weight else 0.0
        self.optimizer.zero_grad()
        loss = sums.pop("total") / weight if weight else 0.0
        applied = weight > 0 and math.isfinite(grad_norm)
        return Update(loss, grad_norm, lr, applied, sums.pop("flops"), sums)

    def accumulate_gradients(
        self, micro_batches: Sequence[Batch], sampling: Sampling, objective: Objective
    ) -> dict[str, float]:
        """Leaves the gradient of the loss's total, and returns its sums, both over all ranks."""
        sums: dict[str, Tensor] = defaultdict(
            lambda: torch.zeros((), dtype=torch.float64, device=self.device)
        )
        for batch in micro_batches:
            row, on_device = pack(*batch.samples(), self.device), batch.to(self.device)
            loss = objective(self.model(row, sampling, self.config.logprob_chunk_size), on_device)
            loss.total.backward()
            for name, value in (loss.sums | {"total": loss.total, "weight": loss.weight}).items():
                sums[name] += value.detach()
            sums["flops"] += training_flops(self.model, row)
        totals = torch.stack(list(sums.values()))
        dist.all_reduce(totals)
        return dict(zip(sums, totals.tolist(), strict=True))

    def apply_gradients(self, weight: float) -> float:
        """Divide by `weight`, clip and step, unless the norm, which is returned, is not finite."""
        gradients = {
            name: p.grad for name, p in self.model.named_parameters() if p.grad is not None
        }
        squares = squared_norms(list(gradients.values()), self.device)
        norm = math.sqrt(squares.sum().item()) / weight
        if not math.isfinite(norm):
            self._non_finite_updates += 1
            if self._non_finite_updates >= MAX_NON_FINITE_UPDATES:
                first = list(gradients)[int((~squares.isfinite()).int().argmax())]
                raise RunStopped(
                    f"the gradient was not finite in {self._non_finite_updates} updates in a row, "
                    f"none of which was applied; the first bad parameter is {first}"
                )
            return norm
        self._non_finite_updates = 0
        limit = self.config.max_grad_norm or math.inf
        clip = limit / norm if norm > limit else 1.0
        torch._foreach_mul_([local(gradient) for gradient in gradients.values()], clip / weight)
        self.optimizer.step()
        return norm

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Whole tensors, one at a time, as the forward pass sees them. Every rank must iterate."""
        for name, weight in self.model.state_dict().items():
            yield name, gathered(weight, self._layout.compute_dtype, self.device)

    def save(self, folder: Path, with_optimizer: bool) -> None:
        state.save_weights(self.model, folder / "weights")
        if with_optimizer:
            state.save_optimizer(self.model, self.optimizer, folder / "optimizer")

    def resume(self, folder: Path, step: int) -> None:
        """The reference stays the starting model."""
        state.load_weights(self.model, folder / "weights")
        if (folder / "optimizer").exists():
            state.load_optimizer(self.model, self.optimizer, folder / "optimizer")
        self.schedule.advance(step)

    def _loaded(self, model: CausalLM, source: Pretrained) -> CausalLM:
        parallelize(model, self._layout, self.device)
        source.load_into(model)
        return model
