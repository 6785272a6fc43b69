"""Compiled blocks between collectives, on one rank of a layout whose others are simulated."""

import pytest
import torch

from benchmarks.planned_memory import full_micro_batch, lone_trainer
from nemo_rl.algorithms.sft import likelihood_loss
from nemo_rl.config.load import load_config
from nemo_rl.kernels.sampling import Sampling
from nemo_rl.parallel.pieces import local
from nemo_rl.plan.planning import make_plan
from tests.functional.command import ROOT

SHALLOW = {
    "grpo-gemma3-27b-it-16n8g-fsdp2tp8sp-actckpt-long": "{num_hidden_layers: 6}",
    "grpo-qwen3.5-35ba3b-2n8g-fsdp2ep16cp2": "{num_hidden_layers: 4}",
    "grpo-nanov3-30ba3b-2n8g-fsdp2ep8cp2": "{hybrid_override_pattern: ME*E}",
}


def gradients(plan, device):
    torch.manual_seed(0)
    with lone_trainer(plan, device) as trainer:
        trainer.accumulate_gradients([full_micro_batch(plan)], Sampling(), likelihood_loss)
        return {name: local(it.grad) for name, it in trainer.model.named_parameters()}


@pytest.mark.slow
@pytest.mark.parametrize("recipe", SHALLOW)
def test_compiling_changes_no_gradient_beyond_rounding(recipe):
    """Rounding sends a few tokens to other experts, which moves their gradients the most."""
    overrides = [
        f"policy.hf_config_overrides={SHALLOW[recipe]}",
        "policy={max_total_sequence_length: 2048, sequence_packing: {train_mb_tokens: 4096}}",
    ]
    plan = make_plan(load_config(ROOT / f"configs/recipes/llm/{recipe}.yaml", overrides))
    compiled = gradients(plan, torch.device("cuda", 0))
    with torch._dynamo.config.patch(disable=True):
        eager = gradients(plan, torch.device("cuda", 0))
    gaps = {name: float((compiled[name] - it).norm() / it.norm()) for name, it in eager.items()}
    print({name: round(gap, 3) for name, gap in gaps.items()})
    assert any(gaps.values())
    assert all(gap < (0.1 if "gemma" in recipe else 0.3) for gap in gaps.values())
