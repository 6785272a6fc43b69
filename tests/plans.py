"""These helpers plan the shipped recipes, and build each model's shapes only once."""

import pytest

from nemo_rl.checkpoint import hub
from nemo_rl.config.load import load_config
from nemo_rl.files import BUNDLED
from nemo_rl.plan import planning, shapes

RECIPES = sorted((BUNDLED / "configs/recipes").glob("*/*.yaml"))
BUDGET = "policy.sequence_packing.train_mb_tokens"
AXES = "policy.dtensor_cfg"
VLLM = "policy.generation.vllm_cfg"
H100 = "cluster.gpu_type=H100"

_models = {}
_counts = {}


def recipe(pattern):
    (path,) = (path for path in RECIPES if path.match(f"{pattern}.yaml"))
    return path


def plan_of(pattern, *overrides):
    return planning.make_plan(load_config(recipe(pattern), [H100, *overrides]))


def cached_counts(model, layout, ranks):
    """Call `count_rank_parameters`, which takes up to seconds, once for the same arguments."""
    extras = model.tower, model.trains_mtp, repr(model.lora)
    key = (model.parsed.to_json_string(), *extras, layout, ranks)
    if key not in _counts:
        _counts[key] = shapes.count_rank_parameters(model, layout, ranks)
    return _counts[key]


def _cached_architecture(policy):
    key = (policy.model_name, repr(policy.hf_config_overrides), policy.freeze_vision_tower)
    if key not in _models:
        _models[key] = shapes.architecture(policy)
    return _models[key]


def plan_offline_with_cached_shapes(monkeypatch):
    monkeypatch.setattr(hub, "snapshot_download", lambda *_, **__: pytest.fail("asked the hub"))
    monkeypatch.setattr(planning, "architecture", _cached_architecture)
    monkeypatch.setattr(planning, "count_rank_parameters", cached_counts)
