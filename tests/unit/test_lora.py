"""Which layers LoRA adapts, what it refuses, and the memory that it is planned to need."""

import shutil
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from fixtures import tiny
from nemo_rl.checkpoint import export
from nemo_rl.checkpoint.export import export_adapter
from nemo_rl.checkpoint.saved_model import SavedModel
from nemo_rl.config.load import load_config
from nemo_rl.config.policy import LoraConfig
from nemo_rl.errors import UserError
from nemo_rl.models.causal_lm import CausalLM
from nemo_rl.models.lora_targets import find_targets
from nemo_rl.plan.planning import make_plan
from nemo_rl.weight_sync.verify import checksums
from tests.functional.command import ROOT

KEY = "policy.dtensor_cfg.lora_cfg"
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


def adapters(family, targets=(), excluded=()):
    of_experts = LoraConfig(target_modules=[*targets]).expert_targets
    return find_targets(CausalLM(tiny.model_config(family)), targets, excluded, of_experts)


def layers(*choice):
    return adapters(*choice).layers


@pytest.mark.parametrize(
    ("targets", "excluded", "names"),
    [
        ([], [], [*ATTENTION, "gate_proj", "up_proj", "down_proj"] * 2),
        (["v_proj", "q_proj"], [], ["q_proj", "v_proj"] * 2),
        (["*.self_attn.*"], ["layers.0.*"], ATTENTION),
        (["model.layers.1.mlp.up_proj"], [], ["up_proj"]),
        ([], ["mlp.*"], ATTENTION * 2),
        (["all-linear"], ["mlp.*"], ATTENTION * 2),
    ],
)
def test_names_and_wildcards_choose_layers(targets, excluded, names):
    assert [path.rpartition(".")[2] for path in layers("llama", targets, excluded)] == names


@pytest.mark.parametrize(
    ("targets", "excluded", "names"),
    [
        (["*", "down_proj", "*experts*", "all-linear"], [], []),
        (["experts"], ["layers.1.*"], ["4.mixer.experts.up_proj", "4.mixer.experts.down_proj"]),
        (["*.experts.*"], ["up_proj"], ["1.mixer.experts.down_proj", "4.mixer.experts.down_proj"]),
        (["layers.4.*.experts.up_proj"], [], ["4.mixer.experts.up_proj"]),
        (["q_proj", "experts"], ["experts"], []),
    ],
)
def test_routed_experts_are_adapted_only_if_a_target_names_them(targets, excluded, names):
    chosen = adapters("nemotron_h", targets, excluded).experts
    assert [weight.removeprefix("model.layers.") for weight in chosen] == names


def test_a_layer_that_peft_refuses_is_adapted_only_if_asked_for():
    assert not any(path.endswith(".out_proj") for path in layers("nemotron_h"))
    assert layers("nemotron_h", ["out_proj"]) == ("model.layers.0.mixer.out_proj",)
    assert layers("nemotron_h", ["all-linear", "out_proj"]) == layers("nemotron_h", ["*"])


@pytest.mark.parametrize("value", ["all-linear", "[all-linear]"])
@pytest.mark.parametrize("family", ["llama", "nemotron_h", "qwen3_5_moe"])
def test_all_linear_adapts_the_same_layers_as_the_default(family, value):
    settings = f"{KEY}={{enabled: true, match_all_linear: false, target_modules: {value}}}"
    lora = load_config(overrides=[settings]).policy.dtensor_cfg.lora_cfg
    assert layers(family, lora.target_modules) == layers(family)


@pytest.mark.parametrize(
    ("targets", "excluded", "message"),
    [
        (["q_proj", "v_prj"], [], "target_modules has v_prj, .* did you mean v_proj"),
        (["proj"], [], "matches no linear layer"),
        (["*.selfattn.q_proj"], [], "did you mean self_attn.q_proj"),
        ([], ["o_prj"], "exclude_modules has o_prj, .* did you mean o_proj"),
        (["lm_head"], [], "names the head"),
        (["embed_tokens"], [], "names the embedding"),
        (["gate"], [], "names a router"),
        (["*.experts.*.up_proj"], [], "write experts, or experts.gate_up_proj or"),
        (["gate_up_proj"], [], "to adapt routed experts"),
        (["q_proj"], ["self_attn.*"], "leaves no layer"),
    ],
)
def test_a_pattern_that_adapts_nothing_is_refused(targets, excluded, message):
    with pytest.raises(UserError, match=message):
        layers("qwen3_5_moe", targets, excluded)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([f"{KEY}.match_all_linear=false"], "no layer is adapted"),
        ([f"{KEY}.dropout=0.1"], "is for SFT"),
        (["policy.train_mtp_head=true"], "trains only its adapters"),
        ([f"{KEY}={{dropout: 0.1, target_modules: experts}}"], "does not work on routed experts"),
        (["policy.init=random"], "would freeze the random weights"),
        (["policy.freeze_vision_tower=false"], "trains only its adapters"),
        (["policy.router_bias_update_rate=0.1"], "trains only its adapters"),
        (
            [f"{KEY}.dropout=0.1", "policy={precision: bfloat16, cuda_graph_scope: attn}"],
            "a CUDA graph cannot draw",
        ),
    ],
)
def test_settings_that_do_not_combine_are_refused(config_file, overrides, message):
    with pytest.raises(UserError, match=message):
        load_config(config_file, [f"{KEY}.enabled=true", *overrides])


def test_a_key_is_idle_until_lora_is_enabled(config_file):
    assert f"{KEY}.dim" in load_config(config_file, [f"{KEY}.dim=4"]).idle_keys
    assert not load_config(config_file, [f"{KEY}={{dim: 4, enabled: true}}"]).idle_keys


def test_a_whole_models_checkpoint_has_no_adapter_to_export(tmp_path):
    with pytest.raises(UserError, match="trained without LoRA"):
        export_adapter(ROOT / "tests/checkpoints/format_1/saved/step_2", tmp_path / "out")


def test_adapters_are_refused_on_a_checkpoint_but_not_on_a_model_named_like_one(
    tmp_path, model_folder, monkeypatch
):
    step_folder = ROOT / "tests/checkpoints/format_2/saved/step_2"
    saved = SavedModel(step_folder)
    monkeypatch.setattr(export, "SavedModel", lambda _: saved)
    monkeypatch.setattr(export, "write_adapter", write_adapter := Mock())

    def export_from(base_folder):
        saved.description = replace(saved.description, base_folder=base_folder, lora=Mock())
        export_adapter(step_folder, tmp_path / "out")

    for checkpoint in (step_folder, tmp_path / "pruned" / "step_7"):
        with pytest.raises(UserError, match="--base-model"):
            export_from(checkpoint)
    export_from(shutil.copytree(model_folder, tmp_path / "step_7"))
    write_adapter.assert_called_once()


def test_the_plan_has_one_narrow_base_and_state_only_for_the_adapters(config_file):
    settings = ["policy.precision=bfloat16", "cluster.gpu_type=H100"]
    full = make_plan(load_config(config_file, settings)).state
    lora = f"{KEY}={{enabled: true, dim: 4, target_modules: [q_proj]}}"
    state = make_plan(load_config(config_file, [*settings, lora])).state
    size = 4 * (2 * 4 * (64 + 128))  # Bytes, of two layers of [128, 64].
    assert full.reference > 0
    assert state == (full.weights // 2 + size, size, 2 * size, 0, 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn])
def test_the_doctor_ignores_the_sign_of_zero_which_merging_changes(dtype):
    def checksum(value):
        holder = torch.nn.Module()
        holder.register_buffer("weight", torch.tensor([1.0, value]).to(dtype))
        return checksums(holder)

    assert checksum(-0.0) == checksum(0.0) != checksum(0.5)
