"""The routers' balancing loss, against transformers' own on each sample and layer."""

import pytest
import torch
import torch.nn.functional as F

from fixtures import tiny
from nemo_rl.sampling import Sampling
from tests.distributed.cases import axes, case
from tests.distributed.ranks import full_tensors, make_trainer, own_micro_batches, run_on_ranks
from tests.oracle import assert_near, batch_of, random_batch, weighted_likelihood

WEIGHT = 0.7


def _layer_loss(family, logits, chosen):
    if family == "nemotron_h":  # transformers has none for it. This is DeepSeek-V3's.
        fractions = F.one_hot(chosen, 8).sum(1).float().mean(0)
        return 8 * fractions @ F.normalize(logits.sigmoid(), p=1).mean(0)
    from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

    return load_balancing_loss_func((logits,), num_experts=8, top_k=2)


def _stock(folder, family, batch):
    model, routed, total = tiny.hf_model(folder), [], 0
    for module in model.modules():
        if type(module).__name__.endswith("Router"):
            module.register_forward_hook(lambda _, inputs, output: routed.append(output))
    for tokens, targets in zip(batch.samples()[0], batch.target_counts, strict=True):
        routed.clear()
        model(tokens[None, :-1].long(), use_cache=False)
        total += (
            targets
            * torch.stack([_layer_loss(family, output[0], output[2]) for output in routed]).mean()
        )
    (WEIGHT * total).backward()
    named = tiny.text_tensors(model.named_parameters())
    return total.item(), {
        name: weight.grad for name, weight in named.items() if weight.grad is not None
    }


def _nothing(logprobs, batch):
    loss = weighted_likelihood(logprobs, batch)
    return loss._replace(total=0 * loss.total)


def _balancing(folder, batch, settings):
    trainer = make_trainer(folder, dtensor_cfg=settings, router_aux_loss_coef=WEIGHT)
    sums = trainer.policy.accumulate_gradients(
        own_micro_batches(trainer, batch, 100), Sampling(), _nothing
    )
    gradients = full_tensors(
        trainer, [(name, weight.grad) for name, weight in trainer.policy.model.named_parameters()]
    )
    return sums["router_aux_loss"], {
        name: gradient for name, gradient in gradients.items() if gradient.any()
    }


@pytest.mark.parametrize(
    ("family", "ranks", "settings"),
    [
        ("qwen3_moe", 2, axes(ep=2)),
        case("qwen3_5_moe", 4, axes(tp=2, cp=2, ep=2)),
        case("nemotron_h", 4, axes(tp=2, sp=True, cp=2, ep=2, activation_checkpointing=True)),
        case("qwen3_moe", 2, axes(pp=2)),
        case("nemotron_h", 4, axes(pp=2, virtual=2, cp=2, activation_checkpointing=True)),
    ],
)
def test_no_layout_changes_it_or_its_gradient(tmp_path, family, ranks, settings):
    folder, batch = tiny.save_model(tmp_path, family), random_batch(3, 2, longest=40)
    expected, expected_gradients = _stock(folder, family, batch)
    for total, gradients in run_on_ranks(ranks, _balancing, folder, batch, settings):
        assert total == pytest.approx(expected, rel=1e-5)
        assert_near(gradients, expected_gradients, 1e-4)


def _stock_load(folder, batch):
    model, chosen, counts = tiny.hf_model(folder), [], 0
    for module in model.modules():
        if type(module).__name__.endswith("Router"):
            module.register_forward_hook(lambda _, inputs, output: chosen.append(output[2]))
    for tokens in batch.samples()[0]:
        chosen.clear()
        model(tokens[None, :-1].long(), use_cache=False)
        counts += torch.stack(
            [experts.flatten().bincount(minlength=8) for experts in chosen]
        ).double()
    mean = 2 * (batch.lengths - 1).sum().item() / 8
    return {
        "expert_load/max_over_mean": counts.max().item() / mean,
        "expert_load/std_over_mean": counts.std(1, correction=0).mean().item() / mean,
        "expert_load/idle_share": (counts == 0).sum().item() / counts.numel(),
    }


def _loads(folder, batches, settings, weight):
    trainer = make_trainer(folder, dtensor_cfg=settings, router_aux_loss_coef=weight)
    trainer.count_expert_load()
    updates = (own_micro_batches(trainer, batch, 64) for batch in batches)
    return [
        trainer.policy.accumulate_gradients(micro_batches, Sampling(), weighted_likelihood)
        for micro_batches in updates
    ]


@pytest.mark.parametrize(
    ("family", "ranks", "settings", "weight"),
    [
        ("qwen3_moe", 2, axes(ep=2), 0),  # It computes a shared prompt once.
        case("nemotron_h", 2, axes(tp=2, ep=2, activation_checkpointing=True), WEIGHT),
        case("qwen3_5_moe", 4, axes(tp=2, sp=True, cp=2, ep=4), 0),
    ],
)
def test_an_updates_load_is_that_of_its_own_tokens(tmp_path, family, ranks, settings, weight):
    folder = tiny.save_model(tmp_path, family)
    batches = [random_batch(3, 3, longest=40), batch_of([(2, 1)])]
    expected = [_stock_load(folder, batch) for batch in batches]
    assert expected[1]["expert_load/idle_share"] >= 0.5
    for updates in run_on_ranks(ranks, _loads, folder, batches, settings, weight):
        for sums, metrics in zip(updates, expected, strict=True):
            assert {name: sums[name] for name in metrics} == pytest.approx(metrics, rel=1e-12)
