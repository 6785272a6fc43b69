"""The fused dispatcher on four GPUs, with its Triton kernels and symmetric memory."""

import pytest
import torch
import torch.distributed as dist

from fixtures.experts_layer import ExpertsLayer, Row, random_choices, random_experts
from nemo_rl.models.costs import _saved_by
from nemo_rl.parallel.layout import Layout
from nemo_rl.parallel.mesh import Mesh
from tests.dispatching import HOSTS, check_every_routing
from tests.gpu.several.setups import DEVICE, no_dry_run, on_ranks
from tests.oracle import assert_near

pytestmark = pytest.mark.slow

# These are the sizes of NemotronV3's experts, which no tile divides.
EXPERTS, WIDTH, UNITS, TOP_K, TOKENS = 32, 2688, 1856, 6, 2048


def test_no_routing_loses_a_token_or_a_gradient():
    assert on_ranks(4, check_every_routing, DEVICE, [*HOSTS.values()]) == [[4, 2, 1]] * 4


def _one_pass(dispatcher, activation, candidates):
    """Return the results, the peak bytes that they took, and the bytes that the plan allows."""
    device = torch.empty(0, device="cuda").device
    layout = Layout(expert_parallel_size=4, dispatcher=dispatcher)
    mesh = Mesh.build(layout, "cuda", dist.group.WORLD)
    torch.manual_seed(mesh.ep.rank)
    with device:
        experts = random_experts(EXPERTS, WIDTH, UNITS, activation)
        hidden, grad = torch.randn(2, TOKENS, WIDTH).bfloat16()
        chosen, weights = random_choices(TOKENS, TOP_K, candidates), torch.rand(TOKENS, TOP_K)
    layer = ExpertsLayer(experts, mesh, device, torch.bfloat16)
    inputs = [hidden.requires_grad_(), weights.requires_grad_(), *layer.parameters()]

    def run():
        output = layer(hidden, chosen, weights, row=Row(TOKENS))
        return [output.detach(), *torch.autograd.grad(output, inputs, grad)]

    run()
    torch.empty(2**29, dtype=torch.bfloat16, device=device).fill_(torch.nan)  # Rows reuse this.
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_sync_debug_mode("error" if layout.fuses_dispatch else "default")
    results = run()
    torch.cuda.set_sync_debug_mode("default")
    peak = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    planned = 2 * TOKENS * _saved_by(layer, WIDTH, TOP_K).of_fused_dispatch(4)
    return dict(enumerate(result.float().cpu() for result in results)), peak, planned


def _compare_with_all_to_all():
    for activation in ("silu", "relu2"):
        for candidates in ([*range(EXPERTS)], [*range(TOP_K)]):
            expected, _, _ = _one_pass("all_to_all", activation, candidates)
            actual, peak, planned = _one_pass("fused", activation, candidates)
            assert 0.6 * planned < peak < planned
            for number in [number for number, tensor in expected.items() if not tensor.any()]:
                assert torch.equal(actual.pop(number), expected.pop(number))  # No token came.
            assert_near(actual, expected, 0.02)


@no_dry_run
def test_in_bfloat16_it_agrees_with_all_to_all_with_no_host_sync_and_within_the_plan():
    on_ranks(4, _compare_with_all_to_all)
