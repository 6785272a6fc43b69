"""This check of one layer's dispatch runs on four ranks, which may be CPUs or GPUs."""

import copy
from unittest.mock import patch

import torch
import torch.distributed as dist

from fixtures.experts_layer import ExpertsLayer, Row, random_choices, random_experts
from nemo_rl.parallel.dispatch import window
from nemo_rl.parallel.layout import Layout
from nemo_rl.parallel.mesh import Mesh

EXPERTS, WIDTH, UNITS, TOP_K = 16, 48, 24, 3
TOKENS = (37, 1, 90, 64)
ROUTINGS = {"even": range(EXPERTS), "all to one rank": range(4, 7), "idle experts": (0, 1, 9, 15)}
# The dispatcher computes the first two itself, and leaves the last to the experts.
ACTIVATIONS = ("silu", "relu2", "gelu")
HOSTS = {"one node": "aaaa", "two nodes": "aabb", "uneven nodes": "aaab"}


def every_expert_on_every_token(experts, hidden, chosen, weights):
    copies = hidden.repeat(EXPERTS, 1)
    outputs = experts.compute(copies, torch.full((EXPERTS,), len(hidden)))
    picked = outputs.view(EXPERTS, -1, WIDTH)[chosen, torch.arange(len(hidden))[:, None]]
    return (picked * weights[..., None]).sum(1)


def _outcome(function, experts, hidden, chosen, weights, grad):
    inputs = {"hidden": hidden.requires_grad_(), "weights": weights.requires_grad_()}
    inputs |= dict(experts.named_parameters())
    output = function(hidden, chosen, weights)
    gradients = torch.autograd.grad(output, list(inputs.values()), grad)
    return {"output": output.detach(), **dict(zip(inputs, gradients, strict=True))}


def _assert_right(mesh, device, activation, candidates):
    rank = mesh.ep.rank
    experts = random_experts(EXPERTS, WIDTH, UNITS, activation)
    hidden, grad = torch.randn(2, sum(TOKENS), WIDTH)
    chosen, weights = random_choices(len(hidden), TOP_K, candidates), torch.rand(len(hidden), TOP_K)
    own = [it.split(TOKENS)[rank].to(device, copy=True) for it in (hidden, chosen, weights, grad)]
    layer = ExpertsLayer(copy.deepcopy(experts), mesh, device, torch.float32)
    actual = _outcome(lambda *args: layer(*args, row=Row(TOKENS[rank])), layer.experts, *own)
    whole = _outcome(
        lambda *args: every_expert_on_every_token(experts, *args),
        *(experts, hidden, chosen, weights, grad),
    )
    for name, tensor in whole.items():
        expected = tensor.chunk(4)[rank] if name.endswith("proj") else tensor.split(TOKENS)[rank]
        torch.testing.assert_close(actual[name].cpu(), expected, rtol=1e-4, atol=1e-4)
    return layer


def check_every_routing(device_type, all_hosts):
    """Compare outputs and gradients with a plain sum, and return the size of each case's nodes."""
    torch.manual_seed(0)
    window.WINDOW_BYTES = 50 * WIDTH * 4  # The tokens then need several turns through a window.
    device = torch.empty(0, device=device_type).device
    mesh = Mesh.build(
        Layout(expert_parallel_size=4, dispatcher="fused"), device_type, dist.group.WORLD
    )
    sizes = []
    for hosts in all_hosts:
        with patch(
            "nemo_rl.parallel.dispatch.exchange.gethostname", lambda at=hosts: at[mesh.ep.rank]
        ):
            for activation in ACTIVATIONS:
                for candidates in ROUTINGS.values():
                    layer = _assert_right(mesh, device, activation, list(candidates))
        sizes.append(layer.experts.dispatcher._exchange.node.size)
    return sizes
