"""These forward passes of a mixture of experts run its shared expert while the tokens travel.

Each replaces the `forward` of a module of transformers, computes the same, and takes and returns
hidden states [1, tokens, width].
"""

from typing import Any

from torch import Tensor


def shared_forward(moe: Any, hidden_states: Tensor) -> Tensor:
    """Add the routed experts' output and that of a shared expert."""
    hidden = hidden_states.squeeze(0)
    _, weights, chosen = moe.gate(hidden)
    started = moe.experts.dispatcher.start(moe.experts, hidden, chosen)
    shared = moe.shared_experts(hidden)
    output: Tensor = moe.experts(hidden, chosen, weights, started) + shared
    return output[None]


def gated_shared_forward(moe: Any, hidden_states: Tensor) -> Tensor:
    """Add the routed experts' output and that of a shared expert, which has a gate of its own."""
    hidden = hidden_states.squeeze(0)
    _, weights, chosen = moe.gate(hidden)
    started = moe.experts.dispatcher.start(moe.experts, hidden, chosen)
    shared = moe.shared_expert_gate(hidden).sigmoid() * moe.shared_expert(hidden)
    output: Tensor = moe.experts(hidden, chosen, weights, started) + shared
    return output[None]


def nemotron_forward(moe: Any, hidden_states: Tensor) -> Tensor:
    """Add the shared expert's output and that of the routed ones, which may be narrower."""
    _, weights, chosen = moe.gate(hidden_states)
    latent = moe.fc1_latent_proj(hidden_states.squeeze(0))
    started = moe.experts.dispatcher.start(moe.experts, latent, chosen)
    shared = moe.shared_experts(hidden_states)
    output: Tensor = moe.fc2_latent_proj(moe.experts(latent, chosen, weights, started)) + shared
    return output
