"""Compiled blocks between collectives, on one rank of a layout whose others are simulated."""

import re
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from benchmarks.planned_memory import full_micro_batch, lone_trainer
from nemo_rl.config.load import load_config
from nemo_rl.losses.cross_entropy import cross_entropy_loss
from nemo_rl.parallel.shards import local
from nemo_rl.plan.planning import make_plan
from nemo_rl.sampling import Sampling
from tests.functional.command import ROOT

SHALLOW = {
    "grpo-gemma3-27b-it-16n8g-fsdp2tp8sp-actckpt-long": "{num_hidden_layers: 6}",
    "grpo-qwen3.5-35ba3b-2n8g-fsdp2ep16cp2": "{num_hidden_layers: 4}",
    "grpo-nanov3-30ba3b-2n8g-fsdp2ep8cp2": "{hybrid_override_pattern: ME*E}",
}


def gather_unlike_shards(output_tensor, input_tensor, **_):
    """Equal shards would give a router equal rows, and a gradient that is nothing but rounding."""
    noise = torch.Generator(input_tensor.device).manual_seed(0)
    for rank, part in enumerate(output_tensor.view(-1, input_tensor.numel())):
        scale = 1
        if rank and input_tensor.ndim == 1:  # FSDP's buffers are flat, and activations are not.
            scale = torch.randn(len(part), generator=noise, device=part.device)
        part.data.copy_(input_tensor.flatten() * scale)


def choose_by_position(scores, k, **_):
    """In place of a router's top k. Choices that rounding changes would drown any fault."""
    tokens, experts = scores.shape
    position = torch.arange(tokens, device=scores.device)[:, None]
    chosen = (position * position // 7 + 11 * torch.arange(k, device=scores.device)) % experts
    return scores.gather(1, chosen), chosen


def gradients(plan, device, precision):
    policy = plan.config.policy.model_copy(update={"precision": precision})
    plan = replace(plan, config=plan.config.model_copy(update={"policy": policy}))
    torch.manual_seed(0)
    with (
        lone_trainer(plan, device) as trainer,
        patch.object(dist, "all_gather_single", gather_unlike_shards),
        patch.object(torch, "topk", choose_by_position),
    ):
        trainer.policy.accumulate_gradients(
            [full_micro_batch(plan)], Sampling(), cross_entropy_loss
        )
        return {
            name: local(weight.grad).cpu()
            for name, weight in trainer.policy.model.named_parameters()
        }


def gaps_from_float32(plan, device):
    """For each parameter, of its gradient in bfloat16: compiled, and not."""
    compiled = gradients(plan, device, "bfloat16")
    with torch._dynamo.config.patch(disable=True):
        eager, exact = (gradients(plan, device, precision) for precision in ("bfloat16", "float32"))
    return {
        name: [
            float((rounded[name] - gradient).norm() / gradient.norm())
            for rounded in (compiled, eager)
        ]
        for name, gradient in exact.items()
    }


@pytest.mark.slow
@pytest.mark.parametrize("recipe", SHALLOW)
def test_compiled_gradients_are_as_near_to_float32_as_eager_ones(recipe):
    overrides = [
        f"policy.hf_config_overrides={SHALLOW[recipe]}",
        "policy={max_total_sequence_length: 2048, sequence_packing: {train_mb_tokens: 4096}}",
    ]
    plan = make_plan(load_config(ROOT / f"configs/recipes/llm/{recipe}.yaml", overrides))
    gaps = gaps_from_float32(plan, torch.device("cuda", 0))
    print(gaps)
    assert any(compiled != eager for compiled, eager in gaps.values())
    # A shard may be two numbers, whose gap is a matter of luck. Its like in other layers steady it.
    kinds = {name: re.sub(r"layers\.\d+", "", name) for name in gaps}
    for name, (compiled, _) in gaps.items():
        eager = max(gaps[other][1] for other in gaps if kinds[other] == kinds[name])
        assert compiled < min(2 * eager + 0.02, 0.5), name
