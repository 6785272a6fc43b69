"""These tests cover syncs that leave out frozen weights, and that send LoRA's adapters."""

import pytest

from fixtures import tiny
from nemo_rl.cluster.actors import results
from nemo_rl.generation.engine import Engine
from nemo_rl.rollouts import weight_sync as sync_module
from nemo_rl.rollouts.weight_sync import IncompleteSync, WeightSync
from nemo_rl.tracking.timer import Timer
from nemo_rl.weight_sync.exchange import Exchange
from tests.functional.launching import IN_PROCESS, TWO_WORKERS
from tests.functional.rig import EAGER, GPU, VLLM, open_rig, prompt, setup
from tests.functional.with_mismatch import plant

LORA = "policy.dtensor_cfg.lora_cfg.enabled=true"
TARGETS = "policy.dtensor_cfg.lora_cfg.target_modules"
WITH_OUT_PROJ = f"{TARGETS}=[all-linear, out_proj]"
MERGING = "policy.generation.vllm_kwargs.enable_lora=false"
WIDE = "policy.generation.vllm_cfg.tensor_parallel_size=2"
EXPERTS_APART = "policy.generation.vllm_cfg.expert_parallel_size=2"
APART = "policy.generation.colocated={enabled: false, resources: {gpus_per_node: 1}}"
SLEEPING = "policy.generation.colocated.always_sleep=true"
FP8 = (
    "policy.generation.vllm_cfg.precision=fp8",
    "loss_fn.use_importance_sampling_correction=true",
)
ROUNDED = "policy.generation.vllm_cfg.precision=bfloat16"


def lora_rig(folder, family, *overrides):
    changes = {"max_window_layers": 0} if family == "qwen2" else {}
    if {GPU[0], ROUNDED} & {*overrides} and family in tiny.WITH_EXPERTS:
        changes["num_experts_per_tok"] = 8  # With fewer, rounding would change some choices.
    if GPU[0] in overrides and family in tiny.WITH_DELTA_RULE:
        changes["linear_key_head_dim"] = 32  # vLLM's kernel needs keys and values of one width.
    model = tiny.save_model(folder / "model", family, **changes)
    policy = "policy={max_total_sequence_length: 320, optimizer: {kwargs: {lr: 1.0e-2}}}"
    return open_rig(folder, model, (LORA, policy, *overrides))


def checksums(rig):
    with rig.generating():
        return results(rig.run.collector.generator.on_all(Engine.checksums))[0]


def follows_the_adapters(rig, tolerance):
    """Train twice, and return the engine's tensors that changed. The prompts may be cached."""
    prompts, first = [prompt(300, seed) for seed in (1, 2)], checksums(rig)
    rollouts = rig.roll(prompts)
    for _ in range(2):
        rig.train(rollouts)
        assert rig.gaps(rollouts).max() > 3 * tolerance
        rollouts = rig.roll(prompts)
        assert rig.gaps(rollouts).max() < tolerance
    return [name for name, checksum in checksums(rig).items() if checksum != first[name]]


@pytest.mark.parametrize(
    "case",
    [
        setup("transformers", "qwen3", IN_PROCESS),
        setup("transformers-qwen3.5", "qwen3_5_moe", IN_PROCESS, slow=True),
        setup("vllm", "llama", VLLM, slow=True),
        setup("vllm-apart", "qwen2", VLLM, TWO_WORKERS, APART, slow=True),
        setup("vllm-gemma3", "gemma3", VLLM, f"{TARGETS}=[k_proj, up_proj]", slow=True),
        setup("vllm-nemotron-tp2", "nemotron_h", VLLM, TWO_WORKERS, WIDE, WITH_OUT_PROJ, slow=True),
        setup("vllm-qwen3-next", "qwen3_next", VLLM, ROUNDED, slow=True),
        setup("vllm-glm", "glm4_moe", VLLM, slow=True),
        setup("vllm-glm4", "glm4", VLLM, slow=True),
        setup("vllm-mixtral", "mixtral", VLLM, slow=True),
        setup("gpu-vllm", "llama", VLLM, *GPU, gpus=1),
        setup("gpu-vllm-qwen3.5", "qwen3_5_moe", VLLM, EAGER, SLEEPING, *GPU, gpus=1),
        setup("gpu-vllm-nemotron", "nemotron_h", VLLM, EAGER, WITH_OUT_PROJ, *GPU, gpus=1),
        setup("gpu-vllm-fp8", "qwen3", VLLM, EAGER, *FP8, *GPU, gpus=1),
        setup("gpus-vllm-tp2", "qwen3", VLLM, EAGER, WIDE, *GPU, gpus=2),
    ],
)
def test_the_generator_applies_adapters_and_keeps_its_weights(tmp_path, case):
    """No update can be rounded away, since none is added to a weight."""
    family, overrides = case
    with lora_rig(tmp_path, family, *overrides) as rig:
        assert not follows_the_adapters(rig, 0.1 if ROUNDED in overrides else rig.tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma4", "deepseek_v3", "gpt_oss"])
def test_vllm_follows_a_family_whose_adapters_are_merged(tmp_path, family):
    with lora_rig(tmp_path, family, VLLM) as rig:
        changed = follows_the_adapters(rig, rig.tolerance)
    assert any(name.endswith("o_proj.weight") for name in changed)


@pytest.mark.slow
def test_a_wide_vllm_gets_qwen3_nexts_fused_projections_merged(tmp_path):
    with lora_rig(tmp_path, "qwen3_next", VLLM, TWO_WORKERS, WIDE, ROUNDED) as rig:
        changed = follows_the_adapters(rig, 0.1)
    assert {name.split(".")[4] for name in changed} == {"in_proj_qkvz", "in_proj_ba"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "merged_into"),
    [
        pytest.param((IN_PROCESS, WITH_OUT_PROJ), "out_proj", id="transformers"),
        pytest.param((VLLM, MERGING, f"{TARGETS}=[k_proj]"), "qkv_proj", id="vllm"),
    ],
)
def test_a_layer_that_the_engine_cannot_adapt_gets_merged_weights(
    tmp_path, monkeypatch, overrides, merged_into
):
    """The small buckets separate a weight from its factors. vLLM rebuilds its fused layer."""
    monkeypatch.setattr(sync_module, "_BUCKET_BYTES", 2**12)
    with lora_rig(tmp_path, "nemotron_h", *overrides) as rig:
        changed = follows_the_adapters(rig, rig.tolerance)
    assert {name.split(".")[-2] for name in changed} == {merged_into}


@pytest.mark.parametrize(
    "case",
    [
        setup("transformers", "qwen3_5_moe", IN_PROCESS, slow=True),
        setup("vllm", "nemotron_h", VLLM, slow=True),
        setup(
            "vllm-ep2", "qwen3_5_moe", VLLM, TWO_WORKERS, WIDE, EXPERTS_APART, ROUNDED, slow=True
        ),
        setup("gpu-vllm", "qwen3_moe", VLLM, EAGER, *GPU, gpus=1),
    ],
)
def test_only_the_adapters_of_routed_experts_are_merged(tmp_path, case):
    family, overrides = case
    with lora_rig(tmp_path, family, f"{TARGETS}=[all-linear, experts]", *overrides) as rig:
        changed = follows_the_adapters(rig, 0.1 if ROUNDED in overrides else rig.tolerance)
    assert len(changed) >= 2 and all(".experts." in name for name in changed)


def test_the_base_model_is_sent_at_the_start_and_after_a_sleep(tmp_path, monkeypatch):
    sections, buckets = [], Exchange.buckets

    def recorded(exchange, with_frozen):
        sections.append([])
        for bucket in buckets(exchange, with_frozen):
            sections[-1].append(bucket.section)
            yield bucket

    monkeypatch.setattr(Exchange, "buckets", recorded)
    monkeypatch.setattr(WeightSync, "_offload_trainer", lambda *_, **__: None)
    with lora_rig(tmp_path, "qwen3", IN_PROCESS) as rig:
        rig.train(rig.roll([prompt(5)]))
        rig.roll([prompt(5)])
        rig.run.weight_sync._sleeps = True  # No run on a CPU sleeps.
        rig.run.weight_sync.release_gpus(Timer())
        assert rig.gaps(rig.roll([prompt(5)])).max() < rig.tolerance
    assert sections == [["frozen", "adapters"], ["adapters"], ["frozen", "adapters"]]


@pytest.mark.parametrize("withheld", ["layers.1.mlp.up_proj.weight", "layers.1.mlp.up_proj.lora_B"])
def test_a_sync_that_withholds_a_frozen_weight_or_a_factor_stops_the_run(
    tmp_path, monkeypatch, withheld
):
    plant(f"withheld {withheld}", monkeypatch)
    with lora_rig(tmp_path, "qwen3", IN_PROCESS) as rig, pytest.raises(IncompleteSync) as caught:
        rig.roll([prompt(5)])
    assert [withheld in name for name in caught.value.unset] == [True]


def test_a_later_sync_that_withholds_its_weights_stops_the_run(tmp_path, monkeypatch):
    """The engine still has the last sync's values, and must not pass them off as new."""
    with lora_rig(tmp_path, "nemotron_h", IN_PROCESS, WITH_OUT_PROJ) as rig:
        rig.train(rig.roll([prompt(5)]))
        monkeypatch.setattr(Exchange, "buckets", lambda *_: iter(()))
        with pytest.raises(IncompleteSync) as caught:
            rig.roll([prompt(5)])
    unset = caught.value.unset
    assert any(name.endswith("out_proj.weight") for name in unset)
    assert any(name.endswith("q_proj.lora_A.weight") for name in unset)
    assert not any("embeddings" in name for name in unset)
