"""These tests run parts of vLLM's start that only an engine on a GPU goes through."""

import json
import sys

import pytest

from fixtures import tiny
from tests.functional.command import ROOT, run
from tests.functional.jobs import write_image_prompts
from tests.functional.rig import VLLM

PROGRAM = sys.executable, "-m", "tests.functional.vllm_start_up"


@pytest.mark.slow
@pytest.mark.parametrize("key", [None, "top_p", "val_top_p"])
def test_only_a_run_that_filters_tokens_compiles_the_filter(tmp_path, model_folder, key):
    config = tiny.write_config(tmp_path, model_folder)
    overrides = [VLLM] if key is None else [VLLM, f"policy.generation.{key}=0.9"]
    env = {"VLLM_TARGET_DEVICE": "torch_cpu", "VLLM_CACHE_ROOT": str(tmp_path / "cache")}
    done = run(*PROGRAM, config, *overrides, cwd=ROOT, env=env)
    facts = json.loads(done.stdout.splitlines()[-1])
    assert facts == {"subprocess": False, "filters": [key is not None] * 3}


@pytest.mark.slow
@pytest.mark.parametrize("family", tiny.IMAGE_MARKS)
def test_vllm_can_make_its_dummy_images_with_a_tiny_models_processor(tmp_path, family):
    program = sys.executable, "-m", "tests.functional.vllm_dummy_images"
    job = write_image_prompts(tmp_path, family)
    done = run(*program, *job, VLLM, cwd=ROOT, env={"VLLM_TARGET_DEVICE": "torch_cpu"})
    assert int(done.stdout.splitlines()[-1]) > 0
