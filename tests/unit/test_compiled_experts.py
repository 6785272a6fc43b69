"""Inductor's code for the experts gives the grouped matmul only operands that it takes."""

import pytest
import torch
from torch import nn

from fixtures import tiny
from nemo_rl.kernels import compiling, grouped
from nemo_rl.models.causal_lm import CausalLM
from nemo_rl.models.layers.experts import Experts
from tests.oracle import assert_near

TOKENS = 37


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_moe"])
def test_groups_of_any_size_have_their_gradients(monkeypatch, family):
    """A CPU's kernel refuses an odd number of rows as an inner dimension, as a GPU's does."""
    torch.manual_seed(0)
    torch.compiler.reset()
    model = CausalLM(tiny.model_config(family))
    experts = next(module for module in model.modules() if isinstance(module, Experts))
    for name, weight in list(experts.named_parameters()):
        setattr(experts, name, nn.Parameter(0.1 * torch.randn(weight.shape).bfloat16()))
    hidden = torch.randn(TOKENS, model.config.hidden_size).bfloat16().requires_grad_()
    weights, chosen = torch.rand(TOKENS, experts.count).bfloat16().topk(2)
    inputs = dict(experts.named_parameters()) | {"hidden": hidden}
    direction = torch.randn_like(hidden)

    def gradients(forward):
        found = torch.autograd.grad(forward(hidden, chosen, weights), [*inputs.values()], direction)
        return {name: it.float() for name, it in zip(inputs, found, strict=True)}

    expected = gradients(experts.forward)
    monkeypatch.setattr(grouped, "has_fast_kernels", lambda *_: True)
    assert_near(gradients(compiling.compiled(experts.forward)), expected, 0.02)
