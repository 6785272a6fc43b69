"""This module runs the trainer's own pass on one rank, and measures how far it is from `Reference`.

Each rank compares only the tokens and the shards that it holds, so nothing is gathered.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nemo_rl.batch.batch import Batch
from nemo_rl.batch.packing import PackedRow
from nemo_rl.config.policy import PolicyConfig
from nemo_rl.diagnostics.check_model.reference import (
    SAMPLES_PER_RANK,
    Reference,
    hidden_states,
    weighted_loss,
)
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.hf.pretrained import HfCheckpoint
from nemo_rl.kernels.logprobs_chunked import Logprobs
from nemo_rl.losses.base import Loss
from nemo_rl.models.causal_lm import CausalLM
from nemo_rl.parallel.mesh import Mesh
from nemo_rl.policy.runner import ModelRunner
from nemo_rl.sampling import Sampling

REFERENCE_FILE = "reference.pt"
HEAD = "lm_head"
# Some gradients are zero but for rounding, such as that of a bias that moves all keys alike. So an
# error is measured against at least this fraction of the norm of all gradients.
_SMALLEST_GRADIENT = 1e-4


class Errors(NamedTuple):
    """Each of these is the norm of a difference from the reference, over the reference's norm."""

    outputs: dict[str, float]
    """These are by layer. `HEAD` stands for the targets' log-probabilities."""
    gradients: dict[str, float]


def errors_on_rank(config: PolicyConfig) -> Errors:
    """Load the model that `config` names, as a run does, and compare one pass with the reference.

    The model's folder also holds the reference. Every rank must call this.
    """
    folder = Path(config.model_name)
    reference: Reference = torch.load(folder / REFERENCE_FILE, weights_only=False, mmap=True)
    weights = HfCheckpoint.open(folder, ModelConfig.read(folder, {}))
    runner = ModelRunner(config, weights, torch.device("cpu"))
    mesh = runner.model.mesh
    own = slice(mesh.data_rank * SAMPLES_PER_RANK, (mesh.data_rank + 1) * SAMPLES_PER_RANK)
    batch = reference.batch.select(list(range(own.start, own.stop)))
    outputs = _record_outputs(runner.model, list(reference.outputs))
    errors = {}

    def loss(logprobs: Logprobs, batch: Batch) -> Loss:
        expected = torch.cat(reference.logprobs[own])
        errors[HEAD] = _relative_error(logprobs.sampled.detach(), expected)
        return Loss(weighted_loss(logprobs.sampled, batch), batch.target_counts.sum(), {})

    runner.accumulate_gradients([batch], Sampling(), loss)
    row = runner.pack(batch)
    for name, output in outputs.items():
        errors[name] = _output_error(output, reference.outputs[name][own], row, mesh)
    return Errors(errors, _gradient_errors(runner.model, reference.gradients))


def _record_outputs(model: CausalLM, layers: Sequence[str]) -> dict[str, Tensor]:
    """Return a map that a forward pass fills with the outputs of this stage's `layers`."""
    outputs: dict[str, Tensor] = {}
    # The layers of other pipeline stages have no weights here.
    names = {
        it: name for name, it in model.named_modules() if name in layers and [*it.parameters()]
    }

    def record(layer: nn.Module, _: Any, output: Any) -> None:
        outputs[names[layer]] = hidden_states(output)

    for layer in names:
        layer.register_forward_hook(record)
    return outputs


def _output_error(output: Tensor, by_sample: Sequence[Tensor], row: PackedRow, mesh: Mesh) -> float:
    """Compare `output` [this rank's tokens, width] with the same tokens of each sample's own."""
    # A segment leaves out the prefix that it shares, and the padding's segment has no sample.
    segments = zip(by_sample, row.segments.query_lengths, strict=False)
    expected = torch.cat([states[-length:] for states, length in segments])
    # Even without SP, a router among a block's own layers has only a TP rank's chunk.
    slices = mesh.cp if len(output) * mesh.cp.size == len(row.tokens) else mesh.cp_tp
    positions = slices.local_chunk(torch.arange(len(row.tokens)))
    is_real = positions < len(expected)
    return _relative_error(output[is_real], expected[positions[is_real]])


def _gradient_errors(model: CausalLM, expected: dict[str, Tensor]) -> dict[str, float]:
    floor = _SMALLEST_GRADIENT * float(nn.utils.get_total_norm(expected.values()))
    errors = {}
    for name, weight in model.named_parameters():
        gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
        shard, whole = model.shard_specs[name].local_shard(gradient), expected[name]
        if overlap := shard.overlap((0,) * whole.ndim, whole.shape):
            values, index = overlap
            errors[name] = _relative_error(values, whole[index], max(float(whole.norm()), floor))
    return errors


def _relative_error(actual: Tensor, expected: Tensor, norm: float | None = None) -> float:
    """Return the norm of the difference over `norm`, by default `expected`'s. NaN becomes inf."""
    error = (actual - expected).norm() / (norm or float(expected.norm()) or 1.0)
    return float(error.nan_to_num(torch.inf, torch.inf))
