"""This module finds the first layer at which a trainer and a generator differ on one sample."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from nemo_rl.batch.batch import Batch
from nemo_rl.cluster.actors import results
from nemo_rl.generation.engine import Engine, Request
from nemo_rl.generation.generator import Generator, RoutedRequest
from nemo_rl.models.layer_inputs import LayerInputs
from nemo_rl.policy.worker import PolicyWorker
from nemo_rl.policy.worker_group import Policy
from nemo_rl.rollouts.weight_sync import WeightSync
from nemo_rl.sampling import Sampling
from nemo_rl.tracking.timer import Timer

# Hidden states that differ by up to this fraction of their norm are put down to rounding.
_ROUNDING = {"float32": 1e-4, "bfloat16": 0.02, "fp8": 0.1}
# Rounding errors add up from layer to layer, so a layer is named only if it multiplies them so.
_JUMP = 2


class Difference(NamedTuple):
    """After `layer`, the hidden states differ by this fraction of their norm, on average."""

    layer: str
    error: float


def cut_after(batch: Batch, target: int) -> Batch:
    """Return the sample that has the batch's `target`, up to that token, its only target."""
    sample = int(batch.for_each_target(torch.arange(len(batch)))[target])
    length = int(batch.loss_mask.nonzero()[target] - batch.lengths[:sample].sum()) + 1
    alone = batch.select([sample])
    is_last = torch.arange(length) == length - 1
    return Batch.from_samples([alone.tokens[:length]], [is_last], alone.images)


def trace_layers(
    policy: Policy, generator: Generator, weight_sync: WeightSync, sample: Batch
) -> list[Difference]:
    """Run the trainer and the first engine on `sample`, and compare them after each layer.

    The engines must not be compiled. The trainer replays any experts that the engine reports.
    """
    timer = Timer()
    weight_sync.sync_weights(timer)
    prompt = sample.tokens[:-1].numpy()
    request = Request(prompt, 1, 1, Sampling(), images=sample.images[0] if sample.images else ())
    results(generator.on_all(Engine.record_layers, len(prompt)))
    (response,) = generator.loop.start(generator.generate(RoutedRequest(0, request))).result()
    of_engine = results(generator.on_all(Engine.recorded_layers))[0]
    weight_sync.release_gpus(timer)

    if response.experts is not None:
        experts = torch.from_numpy(response.experts)
        sample = sample.with_columns("token", routed_experts=torch.cat([experts, experts[-1:]]))
    of_trainer: LayerInputs = {}
    for of_stage in results(policy.on_all(PolicyWorker.layer_inputs, sample)):
        of_trainer |= of_stage
    return list(differences(of_trainer, of_engine))


def differences(of_trainer: LayerInputs, of_engine: LayerInputs) -> Iterator[Difference]:
    """Yield the difference after each layer, which shows in the input of the next.

    An engine has names of its own, so layers are paired by their order. If it divides a block into
    other layers than the trainer does, that block is compared as a whole.
    """
    before = "the embedding, with any images"
    for number, layers in sorted(of_trainer.items()):
        block, theirs = f"model.layers.{number}", list(of_engine.get(number, {}).values())
        if not theirs:
            continue
        names = [f"{block}.{name}" for name in layers] if len(layers) == len(theirs) else [block]
        for name, ours, other in zip(names, layers.values(), theirs, strict=False):
            yield Difference(before, _relative_error(other, ours))
            before = name


def first_layer(by_layer: list[Difference], precision: str) -> str:
    """Say at which layer the difference first exceeds what rounding in `precision` explains."""
    if not by_layer:
        return "The generator's model has no layers that can be paired with the trainer's."
    earlier = 0.0
    for layer, error in by_layer:
        if error > max(_ROUNDING[precision], _JUMP * earlier):
            return (
                f"The first layer that differs is {layer}.\nAfter it and the next norm, the hidden "
                f"states differ by {error:.2g} of their norm. Before, they differ by at most "
                f"{earlier:.2g}."
            )
        earlier = max(earlier, error)
    return (
        f"No layer stands out, and the hidden states differ by at most {earlier:.2g} of their "
        "norm.\nThat leaves the head, the sampler, decoding from a cache, and compiled code, which "
        "policy.generation.vllm_cfg.enforce_eager=true turns off in vLLM."
    )


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return the mean over tokens [tokens, width] of each one's error. NaN becomes inf."""
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)
    return float(errors.mean().nan_to_num(torch.inf, torch.inf))
