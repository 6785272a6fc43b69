"""The fused dispatcher on four GPUs, with its Triton kernels and symmetric memory."""

from itertools import product
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from fixtures.experts_layer import ExpertsLayer, Row, random_choices, random_experts, use_te
from nemo_rl.models.costs import _saved_by
from nemo_rl.parallel.dispatch.exchange import Transfer
from nemo_rl.parallel.layout import Layout
from nemo_rl.parallel.mesh import Mesh
from tests.dispatching import HOSTS, check_every_routing
from tests.gpu.several.setups import DEVICE, no_dry_run, on_ranks
from tests.gpu.support import needs_te
from tests.oracle import assert_near

pytestmark = pytest.mark.slow

# These are the sizes of NemotronV3's experts, which no tile divides.
EXPERTS, WIDTH, UNITS, TOP_K, TOKENS = 32, 2688, 1856, 6, 2048
EVEN, TO_ONE_RANK = [*range(EXPERTS)], [*range(TOP_K)]


def test_no_routing_loses_a_token_or_a_gradient():
    assert on_ranks(4, check_every_routing, DEVICE, [*HOSTS.values()]) == [[4, 2, 1]] * 4


def _one_pass(dispatcher, activation, candidates, te_kernel=None, recipe=None):
    """Return the results, and their peak memory as a fraction of what the plan allows."""
    device = torch.empty(0, device="cuda").device
    layout = Layout(expert_parallel_size=4, dispatcher=dispatcher)
    mesh = Mesh.build(layout, "cuda", dist.group.WORLD)
    torch.manual_seed(mesh.ep.rank)
    with device:
        experts = random_experts(EXPERTS, WIDTH, UNITS, activation)
    if te_kernel:
        use_te(experts, te_kernel, recipe)
    layer = ExpertsLayer(experts, mesh, device, torch.bfloat16)

    def draw():
        with device:
            hidden, grad = torch.randn(2, TOKENS, WIDTH).bfloat16()
            chosen, weights = random_choices(TOKENS, TOP_K, candidates), torch.rand(TOKENS, TOP_K)
        return hidden.requires_grad_(), chosen, weights.requires_grad_(), grad

    def run(hidden, chosen, weights, grad):
        output = layer(hidden, chosen, weights, row=Row(TOKENS))
        inputs = [hidden, weights, *layer.parameters()]
        return [output.detach(), *torch.autograd.grad(output, inputs, grad)]

    run(*draw())  # This leaves other tokens in the windows.
    arguments = draw()
    torch.cuda.empty_cache()
    torch.empty(2**30, dtype=torch.bfloat16, device=device).fill_(torch.nan)  # Rows reuse this.
    torch.cuda.reset_peak_memory_stats()
    never_waits = layout.fuses_dispatch and experts.as_mlp()
    torch.cuda.set_sync_debug_mode("error" if never_waits else "default")
    results = run(*arguments)
    torch.cuda.set_sync_debug_mode("default")
    peak = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    planned = 2 * TOKENS * _saved_by(layer, WIDTH, TOP_K).of_fused_dispatch(4)
    return dict(enumerate(result.float().cpu() for result in results)), peak / planned


def _compare_with_all_to_all(activation, candidates, te_kernel=None, recipe=None):
    """Return the fraction of the planned memory that the fused dispatcher took."""
    expected, _ = _one_pass("all_to_all", activation, candidates)
    actual, fraction = _one_pass("fused", activation, candidates, te_kernel, recipe)
    for number in [number for number, tensor in expected.items() if not tensor.any()]:
        assert torch.equal(actual.pop(number), expected.pop(number))  # No token came.
    assert_near(actual, expected, 0.13 if recipe else 0.02)
    return fraction


def _fractions(kinds):
    return [
        _compare_with_all_to_all(activation, candidates, *kernel)
        for activation, *kernel in kinds
        for candidates in (EVEN, TO_ONE_RANK)
    ]


@no_dry_run
def test_in_bfloat16_it_agrees_with_all_to_all_with_no_host_sync_and_within_the_plan():
    for fractions in on_ranks(4, _fractions, [["silu"], ["relu2"]]):
        assert min(fractions) > 0.6 and max(fractions) < 1


@no_dry_run
@needs_te
def test_with_other_kernels_it_agrees_too_and_stays_within_the_plan():
    kinds = [("silu", *it) for it in product(("grouped", "op fuser"), (None, "tensorwise"))]
    fractions = on_ranks(4, _fractions, [["gelu"], *kinds])
    print(fractions[0])
    assert max(map(max, fractions)) < 1


def _late_transfers(waits):
    """Compare as above, while every transfer of one rank starts late."""
    start = Transfer.__init__

    def start_late(self, result, work):
        start(self, result, lambda: (torch.cuda._sleep(10**8 * (dist.get_rank() == 1)), work()))

    with patch.object(Transfer, "__init__", start_late):
        if waits:
            return _compare_with_all_to_all("silu", EVEN)
        # Each transfer is kept, so that no kernel reads a route from memory that has been reused.
        kept = []
        with (
            patch.object(Transfer, "wait", lambda self: kept.append(self) or self._result),
            patch.object(Transfer, "__del__", lambda _: None),
            pytest.raises(AssertionError),
        ):
            _compare_with_all_to_all("silu", EVEN)


@no_dry_run
@pytest.mark.parametrize("waits", [True, False], ids=["right", "wrong with no wait"])
def test_a_late_rank_changes_nothing_because_the_streams_wait(waits):
    on_ranks(4, _late_transfers, waits)
