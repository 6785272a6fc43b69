"""Muon's iteration, its settings, and how its work is divided among ranks at real sizes."""

from types import SimpleNamespace

import pytest
import torch

from nemo_rl.config.muon import MuonSettings
from nemo_rl.config.policy import PolicyConfig
from nemo_rl.errors import UserError
from nemo_rl.parallel.shards import LocalShard
from nemo_rl.parallel.whole_matrices import ROUND_ELEMENTS, plan_rounds
from nemo_rl.policy.muon import newton_schulz
from nemo_rl.policy.optimizer import check_installed, check_optimizer


def test_an_iteration_applies_its_polynomial_to_each_singular_value():
    """Scaled to a norm of 1, they are 0.6 and 0.8, and 2 x - 1.5 x^3 + 0.5 x^5 gives these."""
    matrices = torch.tensor([[[0.0, 3], [-4, 0], [0, 0]], [[0, 0], [0, 0], [0, 0]]])
    found = newton_schulz(matrices, MuonSettings(lr=1, ns_steps=1, ns_coefficients=(2, -1.5, 0.5)))
    expected = torch.tensor([[0, 0.91488], [-0.99584, 0], [0, 0]])
    torch.testing.assert_close(found, torch.stack([expected, torch.zeros(3, 2)]))


def check(config):
    check_installed(config.optimizer)
    check_optimizer(config)


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        ({"name": "muon", "kwargs": {"momentun": 0.9}}, "did you mean momentum"),
        ({"name": "muon", "kwargs": {"momentum": 1}}, "kwargs.momentum: .*less than 1"),
        ({"name": "muon", "kwargs": {"adjust_lr_fn": "original"}}, "set adamw_lr"),
        ({"name": "Muon"}, "did you mean muon"),
        ({"name": "torch.optim.Muon"}, "set policy.optimizer.name=muon"),
    ],
)
def test_bad_settings_are_refused(optimizer, message):
    config = PolicyConfig(model_name="any", optimizer=optimizer)
    with pytest.raises(UserError, match=message):
        check(config)


def rounds_of_each_rank(shapes, ranks):
    """Plan for weights that are all sharded evenly along their first dimension."""

    def shards(rank):
        return {
            name: LocalShard(
                torch.empty(first // ranks, *rest, device="meta"),
                (rank * first // ranks, *[0] * len(rest)),
                (first, *rest),
            )
            for name, (first, *rest) in shapes.items()
        }

    def plan(rank, gather):
        axis = SimpleNamespace(size=ranks, rank=rank, gather_objects=gather)
        return plan_rounds(shards(rank), axis)

    boxes = []
    for rank in range(ranks):
        plan(rank, lambda own: boxes.append(own) or [own])
    return [plan(rank, lambda _: boxes) for rank in range(ranks)]


def test_the_ranks_work_at_once_in_bounded_rounds_and_experts_stay_where_they_are():
    """These are eight blocks of Qwen3-235B, whose experts on one rank take several rounds."""
    block = {"q": (8192, 4096), "k": (512, 4096), "v": (512, 4096), "o": (4096, 8192)}
    block |= {"experts.gate_up": (128, 3072, 4096), "experts.down": (128, 4096, 1536)}
    shapes = {f"{name} {number}": shape for number in range(8) for name, shape in block.items()}
    by_rank = rounds_of_each_rank(shapes, 8)
    costs = torch.tensor([[sum(job.cost for job in it.jobs) for it in own] for own in by_rank])
    assert costs.amax(0).sum() < 1.05 * costs.sum() / 8
    for rank, rounds in enumerate(by_rank):
        assert max(sum(job.box.size for job in it.jobs) for it in rounds) <= ROUND_ELEMENTS
        sent = [piece for it in rounds for piece in it.to_owners]
        assert {piece.peer for piece in sent if "experts" in piece.key} == {rank}
