"""This module runs transformers' own model on one sample at a time, and records what it gives."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nemo_rl.batch.batch import Batch
from nemo_rl.hf import stock

# These are the lengths of each prompt and of its responses. The first prompt is long enough for
# any family to share, and samples cross the bounds of CP's slices and of the recurrences' chunks.
_LENGTHS = {37: (45, 9), 3: (20,), 1: (2,)}
SAMPLES_PER_RANK = sum(map(len, _LENGTHS.values()))


@dataclass(frozen=True)
class Reference:
    """This is what transformers computes for `batch`. The names are the trainer's."""

    batch: Batch
    outputs: dict[str, list[Tensor]]
    """Each layer has an output [tokens, width] for each sample. They are in the order of use."""
    logprobs: list[Tensor]
    """[targets] Each sample has the log-probabilities of its targets."""
    gradients: dict[str, Tensor]
    """These are of the summed `weighted_loss`, in the order in which the backward pass ends."""


def random_batch(vocab_size: int, data_ranks: int) -> Batch:
    """Draw `SAMPLES_PER_RANK` samples for each data-parallel rank, and a weight for each target."""
    prompts, responses = [], []
    for _ in range(data_ranks):
        for prompt_length, lengths in _LENGTHS.items():
            prompts += [torch.randint(vocab_size, (prompt_length,))] * len(lengths)
            responses += [torch.randint(vocab_size, (length,)) for length in lengths]
    batch = Batch.of(prompts, responses)
    return batch.with_columns("target", advantages=torch.randn(batch.num_targets))


def weighted_loss(logprobs: Tensor, batch: Batch) -> Tensor:
    """Sum the targets' `logprobs` [targets], each with a weight of its own."""
    return -(batch["advantages"] * logprobs).sum()


def hidden_states(output: Any) -> Tensor:
    """Return the hidden states [tokens, width] among what a layer returned."""
    hidden: Tensor = output[0] if isinstance(output, tuple) else output
    return hidden.detach().reshape(-1, hidden.shape[-1]).clone()


def run_reference(folder: Path, batch: Batch) -> Reference:
    """Run a forward and a backward pass of the model in `folder`, in float32."""
    model = stock.hf_model(folder)
    names = {module: stock.trainer_name(name) for name, module in model.named_modules()}
    outputs: dict[str, list[Tensor]] = {}
    for layer in _layers(model.get_decoder()):
        layer.register_forward_hook(partial(_record, outputs, names[layer]))
    finished: list[str] = []
    for module in names:
        module.register_forward_hook(lambda module, *_: finished.append(names[module]))

    logprobs = []
    for tokens, is_target in zip(*batch.samples(), strict=True):
        tokens = tokens.long()
        logits = model(input_ids=tokens[None, :-1], use_cache=False).logits[0]
        logprobs.append(logits.log_softmax(-1).gather(-1, tokens[1:, None])[is_target[1:], 0])
    weighted_loss(torch.cat(logprobs), batch).backward()

    weights = stock.text_tensors(model.named_parameters())
    positions = {name: number for number, name in enumerate(finished)}
    gradients = {}
    for name in sorted(weights, key=partial(_position_of, positions), reverse=True):
        gradient = weights[name].grad
        gradients[name] = torch.zeros_like(weights[name]) if gradient is None else gradient
    return Reference(batch, outputs, [it.detach() for it in logprobs], gradients)


def _layers(body: Any) -> Iterator[nn.Module]:
    """Yield each block, its parts, such as its attention and its MLP, and the last norm."""
    for block in body.layers:
        yield from (part for part in block.children() if [*part.parameters()])
        yield block
    others = set(body.children()) - {body.layers, body.get_input_embeddings()}
    yield from (module for module in others if [*module.parameters()])


def _record(outputs: dict[str, list[Tensor]], name: str, _: Any, __: Any, output: Any) -> None:
    outputs.setdefault(name, []).append(hidden_states(output))


def _position_of(positions: Mapping[str, int], name: str) -> int:
    """Return when the innermost module around the weight `name` finished its forward pass."""
    while name not in positions:
        name = name.rpartition(".")[0]
    return positions[name]
