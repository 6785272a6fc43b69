"""This module runs a whole block as one CUDA graph, for micro-batches that would wait for the host.

A graph of one part cuts the block's compiled code in pieces, and calling those costs the host as
much as the graph saves. A graph of the whole block runs none of that code again. But it recomputes
and copies the whole block, so it serves only where the GPU has time to spare.
"""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from nemo_rl.kernels import selection
from nemo_rl.kernels.cuda_graphs import Graphs
from nemo_rl.kernels.grouped import grouped_linear
from nemo_rl.models.causal_lm import CausalLM
from nemo_rl.models.cuda_graphs import call_on_row, replay_on_row
from nemo_rl.models.layers.experts import Experts
from nemo_rl.models.layers.packed_metadata import PackedMetadata
from nemo_rl.models.moe.routers import Record, Routing, withholding_routings
from nemo_rl.parallel.tensor import AttentionTP

# These two bound the memory that the graphs keep for one block's weights and activations.
_MOST_WEIGHTS = 2**26
_MOST_TOKENS = 8192
# Up to this many weights times tokens, an H200 is estimated to run a block's graphs in less time
# than the host takes to launch the block without them.
_MOST_PRODUCTS = 1.5e11


def use_block_graphs(model: CausalLM, scopes: Collection[str], device: torch.device) -> None:
    """Give a graph of its own to each small block of which `scopes` names all the parts.

    `model` must have been through `use_graphs`, and then `parallelize`. The hooks of FSDP and of
    activation checkpointing stay outside the graph. A block that holds a collective, or makes the
    host wait, keeps only the graphs of its parts.
    """
    if "attn" not in scopes or model.mesh.cp_tp.size > 1:
        return
    has_moe_scopes = "moe_router" in scopes and "moe_preprocess" in scopes
    takes_experts = has_moe_scopes and selection.captures_grouped_matmuls(device)
    for block in model.blocks:
        modules = list(block.modules())
        # No block has both attention and a recurrent mixer, which reads the row on the host.
        attends = any(isinstance(model.splits.get(module), AttentionTP) for module in modules)
        experts = [module for module in modules if isinstance(module, Experts)]
        is_capturable = all(takes_experts and _needs_no_host(module) for module in experts)
        weights = sum(weight.numel() for weight in block.parameters())
        if attends and is_capturable and weights <= _MOST_WEIGHTS:
            most_tokens = min(_MOST_TOKENS, int(_MOST_PRODUCTS / weights))
            block.forward = _graphed_block(block, block.forward, most_tokens)


def _needs_no_host(experts: Experts) -> bool:
    """EP and Transformer Engine's kernels both read the experts' token counts on the host."""
    is_torchs = experts.grouped_linear is grouped_linear and not getattr(experts, "fused", None)
    return is_torchs and experts.ep.size == 1


def _graphed_block(
    block: nn.Module, forward: Callable[..., Tensor], most_tokens: int
) -> Callable[..., Tensor]:
    """Wrap a block's `forward`. Router replay, and Gemma3's images, bypass the block's graph."""
    graphs = Graphs()
    records: list[tuple[Record, int, str]] = []

    def compute(row: PackedMetadata, *per_token: Tensor) -> list[Tensor]:
        """Return the hidden states, and then the logits and the choices for each of `records`."""
        with withholding_routings() as withheld:
            hidden = call_on_row(forward, row, *per_token)
        records[:] = [(record, it.routed_layer, it.scoring) for record, it in withheld]
        return [hidden, *(tensor for _, it in withheld for tensor in (it.logits, it.chosen))]

    def run(hidden_states: Tensor, *, row: PackedMetadata, **others: Any) -> Any:
        tokens = hidden_states.shape[1]
        if tokens > most_tokens or row.bidirectional or row.routed_experts is not None:
            return forward(hidden_states, row=row, **others)
        per_token = [hidden_states, *(others.get("position_embeddings") or ())]
        state = dict(block.named_parameters()) | dict(block.named_buffers())
        hidden, *routed = replay_on_row(graphs, compute, block, state, row, per_token)
        for (record, layer, scoring), logits, chosen in zip(
            records, routed[::2], routed[1::2], strict=True
        ):
            record(Routing(layer, scoring, logits[:tokens], chosen[:tokens]))
        # FSDP's hook on a view would be lost if the caller changed the view in place.
        return hidden if hidden.shape[1] == tokens else hidden[:, :tokens].clone()

    return run
