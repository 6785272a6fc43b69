"""These tests run each recipe's script with --rehearse-on-gpu, so with all its axes on."""

import pytest

from nemo_rl.config.load import load_config
from tests.cards import lacks_cards
from tests.gpu.several.setups import DRY_RUN, EAGER
from tests.gpu.support import HAS_TE
from tests.test_suites import rehearsal
from tests.test_suites.scripts import RECIPES, SCRIPTS, run_script


@pytest.mark.slow
@pytest.mark.parametrize("name", SCRIPTS)
def test_a_rehearsal_passes(name, tmp_path):
    """Where Transformer Engine is not installed, a recipe that names it runs on torch's kernels."""
    recipe = load_config(RECIPES[name])
    on_a_cpu = rehearsal.shrunk(recipe, "cpu")
    gpus = on_a_cpu["cluster.gpus_per_node"]
    overrides = [f"cluster.emulate_gpus={lacks_cards(gpus)}", "cluster.max_restarts=0"]
    if recipe.generates:
        overrides.append(EAGER)
    if not HAS_TE:
        overrides.append(
            "policy.backend={attn: torch, linear: torch, experts: torch, rms_norm: torch}"
        )
    if DRY_RUN:
        overrides += rehearsal.as_overrides(on_a_cpu)
    assert "PASS" in run_script(name, "--rehearse-on-gpu", *overrides, cwd=tmp_path).stdout
