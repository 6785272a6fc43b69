"""What a GPU does for speed, turned on for CPU ranks: compiled blocks and the fused heads."""

from functools import partial

import pytest
import torch
from torch._dynamo.utils import counters

from fixtures import tiny
from nemo_rl.policy.memory import _FILLED
from nemo_rl.sampling import Sampling
from tests.distributed.cases import ASYNC_TP, EVERYTHING, axes, case
from tests.distributed.ranks import (
    as_on_a_gpu,
    assert_equal_to_hf,
    make_trainer,
    run_on_ranks,
)
from tests.oracle import agent_batch, batch_of, random_batch, weighted_likelihood


def on_ranks(family, ranks, settings, quick=False):
    if family not in tiny.WITH_EXPERTS:
        settings = settings | {"expert_parallel_size": 1}
    return case(family, ranks, settings, quick=quick, id=f"{family} on {ranks}")


MAIN = ("gemma3_text", "qwen3_5_moe", "nemotron_h")
FUSED = [
    case("qwen3_5_moe", 2, axes(ep=2, dispatcher="fused"), id="qwen3_5_moe fused"),
    case("nemotron_h", 2, EVERYTHING | axes(ep=2, dispatcher="fused"), id="nemotron_h fused"),
    case("gemma3_text", 2, ASYNC_TP, id="gemma3_text async"),
    case("qwen3_5_moe", 4, ASYNC_TP | EVERYTHING, id="qwen3_5_moe async"),
]


@pytest.mark.parametrize(
    ("family", "ranks", "settings"),
    [
        *(on_ranks(family, 1, axes(), family == "gemma3_text") for family in tiny.FAMILIES),
        *(on_ranks(family, 2, axes(tp=2, ep=2)) for family in MAIN),
        *(on_ranks(family, 4, EVERYTHING) for family in MAIN),
        *FUSED,
    ],
)
def test_gradients_equal_stock(tmp_path, family, ranks, settings):
    folder, batch = tiny.save_model(tmp_path, family), random_batch(4, 3, longest=40)
    assert_equal_to_hf(folder, batch, ranks, 160, settings, as_on_a_gpu, chunk_size=None)


@pytest.mark.slow
@pytest.mark.parametrize("family", MAIN)
def test_gradients_equal_stock_in_generated_code(tmp_path, family):
    folder, batch = tiny.save_model(tmp_path, family), random_batch(4, 3, longest=40)
    assert_equal_to_hf(folder, batch, 1, 160, {}, partial(as_on_a_gpu, "inductor"), None)


def _graphs_after_each_row(folder, settings, balancing):
    as_on_a_gpu()
    trainer = make_trainer(
        folder, dtensor_cfg=settings, precision="bfloat16", router_aux_loss_coef=balancing
    )
    graphs = []
    flat = [(9, 200), (3, 150)], [(5, 90)] * 3, [(4, 20)] * 7, [(70, 400)]
    for batch in (*map(batch_of, flat), agent_batch(2)):
        trainer.update([batch], Sampling(), weighted_likelihood)
        graphs.append((counters["stats"]["unique_graphs"], counters["frames"]["total"]))
    return graphs


@pytest.mark.parametrize(
    ("family", "ranks", "settings"),
    [
        *(on_ranks(family, 1, axes(), family == "gemma3_text") for family in MAIN),
        *(on_ranks(family, 4, EVERYTHING) for family in MAIN),
        *FUSED,
    ],
)
def test_a_row_of_another_length_compiles_nothing(tmp_path, family, ranks, settings):
    folder, balancing = tiny.save_model(tmp_path, family), 0.1 * (ranks > 1)
    for graphs in run_on_ranks(ranks, _graphs_after_each_row, folder, settings, balancing):
        assert graphs[0][0] >= 3
        assert graphs == [graphs[0]] * 5


def _bytes_for_a_token(folder, compiled, layout=()):
    """Kept for the backward pass, and estimated. Two lengths tell activations from weights."""
    as_on_a_gpu()
    torch._dynamo.config.disable = not compiled
    trainer, kept = make_trainer(folder, dtensor_cfg=layout, precision="bfloat16"), []
    for tokens in (256, 512):
        storages = {}

        def keep(tensor, storages=storages):
            # The key is not the address, which is used again once FSDP has freed a weight.
            storages[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            row = trainer.policy.model.pack(*batch_of([(1, 64)] * (tokens // 64)).samples())
            trainer.policy.model(row).logprobs.sampled.sum().backward()
        kept.append(sum(storages.values()))
    estimate, _ = trainer.policy.model.costs.activations(trainer.config.layout, compiled)
    return (kept[1] - kept[0]) / 256, 2 * estimate


@pytest.mark.parametrize(
    ("family", "compiled"),
    [
        ("gemma3_text", False),
        *(
            case(it, True)
            for it in (
                "gemma3_text",
                "qwen3_moe",
                "glm4_moe",
                "glm4",
                "minimax_m2",
                "mixtral",
                "gpt_oss",
                "deepseek_v3",
            )
        ),
        *(case(it, True) for it in ("gemma2", "gemma4")),
    ],
)
def test_the_estimate_of_activations_errs_by_less_than_a_budgets_margin(tmp_path, family, compiled):
    """Uncompiled, Gemma3 keeps the most, for its six norms to a block."""
    deep = {"num_hidden_layers": 8, "layer_types": ["full_attention"] * 8}
    folder = tiny.save_model(tmp_path, family, **deep)
    kept, estimate = run_on_ranks(1, _bytes_for_a_token, folder, compiled)[0]
    assert _FILLED * kept < estimate < 1.5 * kept


@pytest.mark.slow
def test_the_estimate_has_what_fused_projections_add_to_gated_delta_net(tmp_path):
    """A CPU runs the scan's reference, which keeps far more than its kernel, but alike in both."""
    (kept, estimate), (kept_fused, estimate_fused) = (
        run_on_ranks(1, _bytes_for_a_token, tiny.save_model(tmp_path / family, family), True)[0]
        for family in ("qwen3_5_moe_text", "qwen3_next")
    )
    assert estimate_fused - estimate == pytest.approx(kept_fused - kept, abs=0.02 * estimate)


@pytest.mark.slow
def test_the_estimate_has_what_async_tp_adds_to_the_activations(tmp_path):
    folder = tiny.save_model(tmp_path, "llama", intermediate_size=512)
    (kept, estimate), (kept_with, estimate_with) = (
        run_on_ranks(2, _bytes_for_a_token, folder, True, layout)[0]
        for layout in (axes(tp=2, sp=True), ASYNC_TP)
    )
    assert estimate_with - estimate == pytest.approx(kept_with - kept, rel=0.01)
