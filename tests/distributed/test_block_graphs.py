"""A whole block runs as one CUDA graph where it can, with traces standing in for the graphs."""

import pytest
import torch

from fixtures import tiny
from nemo_rl.kernels import cuda_graphs, selection
from nemo_rl.models import block_graphs
from nemo_rl.models.families import family_of
from nemo_rl.policy.trainer import Trainer
from nemo_rl.sampling import Sampling
from tests import graphs_on_cpu, te_on_cpu
from tests.distributed.cases import SCOPES, axes, case
from tests.distributed.ranks import (
    as_on_a_gpu,
    full_tensors,
    open_checkpoint,
    own_micro_batches,
    policy_config,
    run_on_ranks,
)
from tests.oracle import assert_near, random_batch, weighted_likelihood, with_experts_by_token

BATCH = random_batch(2, 2, longest=20)


def _outcome(folder, batch, settings, first):
    """Return an update's sums and gradients, and the tokens of each call of a block's graph."""
    te_on_cpu.install()
    first()
    replay, lengths = block_graphs.replay_on_row, []

    def replay_and_note(*arguments):
        lengths.append(arguments[-1][0].shape[1])
        return replay(*arguments)

    block_graphs.replay_on_row = replay_and_note
    config = policy_config(folder, **settings).model_copy(update={"precision": "float32"})
    trainer = Trainer(config, open_checkpoint(folder), torch.device("cpu"))
    trainer.count_expert_load()
    batches = own_micro_batches(trainer, batch, 160)
    # The graphs are captured on other rows of the same sizes, so a value that they fix is wrong.
    for given in ([it.select([*reversed(range(len(it)))]) for it in batches], batches):
        trainer.policy.model.zero_grad()
        sums = trainer.policy.accumulate_gradients(
            given, Sampling(), weighted_likelihood, given[:1]
        )
    gradients = ((name, it.grad) for name, it in trainer.policy.model.named_parameters())
    return sums, full_tensors(trainer, gradients), lengths


def graphed_lengths(
    folder, ranks=1, batch=BATCH, first=graphs_on_cpu.install_with_experts, scopes=SCOPES, **others
):
    """Check that the graphs change no sum and no gradient."""
    (sums, gradients, _), (graphed_sums, graphed_gradients, lengths) = (
        run_on_ranks(ranks, _outcome, folder, batch, others | {"cuda_graph_scope": it}, first)[0]
        for it in ([], scopes)
    )
    assert graphed_sums == pytest.approx(sums, rel=1e-5)
    assert_near(graphed_gradients, gradients, 1e-4)
    return lengths


@pytest.mark.parametrize(
    "family",
    [
        case(family, quick=family == "qwen3_moe")
        for family in tiny.FAMILIES
        if not family_of(family).attends_in_chunks
    ],
)
def test_they_change_no_gradient_and_the_routers_are_still_recorded(tmp_path, family):
    """Every family is here, since these graphs assume which of its inputs a block reads."""
    coefficient = 0.7 if family in tiny.WITH_EXPERTS else 0
    assert graphed_lengths(tiny.save_model(tmp_path, family), router_aux_loss_coef=coefficient)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [axes(activation_checkpointing=True), axes(pp=2)])
def test_nor_on_several_ranks(tmp_path, layout):
    assert graphed_lengths(tiny.save_model(tmp_path, "qwen3_moe"), 2, dtensor_cfg=layout)


def _compiled():
    """A replay here runs the captured function again, since compiled code cannot be traced."""
    as_on_a_gpu()
    selection.captures_graphs = selection.captures_grouped_matmuls = lambda _: True
    cuda_graphs._record = lambda work: work


@pytest.mark.slow
def test_nor_around_compiled_code(tmp_path):
    folder = tiny.save_model(tmp_path, "qwen3_moe")
    assert graphed_lengths(folder, first=_compiled, router_aux_loss_coef=0.7)


def _with_a_limit_of_100_tokens():
    graphs_on_cpu.install_with_experts()
    block_graphs._MOST_TOKENS = 100


@pytest.mark.slow
def test_a_larger_micro_batch_gets_the_graphs_of_the_parts(tmp_path):
    folder = tiny.save_model(tmp_path, "qwen3_moe")
    batch = random_batch(4, 3, longest=40)
    lengths = graphed_lengths(folder, batch=batch)
    small = [length for length in lengths if length <= 100]
    assert 0 < len(small) < len(lengths)
    assert graphed_lengths(folder, batch=batch, first=_with_a_limit_of_100_tokens) == small


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"scopes": SCOPES[:2]},
        {"backend": {"experts": "te"}},
        {"ranks": 2, "dtensor_cfg": axes(ep=2)},
        {"router_replay": {"enabled": True}, "batch": with_experts_by_token(BATCH, 2)},
    ],
    ids=["a scope is missing", "te", "ep", "router replay"],
)
def test_so_does_a_block_that_one_graph_cannot_hold(tmp_path, options):
    folder = tiny.save_model(tmp_path, "qwen3_moe", mlp_only_layers=[])
    assert not graphed_lengths(folder, **options)
