"""These tests compare policy.init=random with transformers' own initialization."""

import math
import resource
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.initialization import orthogonal_

from fixtures import tiny
from nemo_rl.checkpoint import hub
from nemo_rl.config.load import load_config
from nemo_rl.errors import UserError
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.hf.random_init import RandomInitCheckpoint
from nemo_rl.models import random_tensors
from nemo_rl.models.random_tensors import Distribution, RandomTensor
from nemo_rl.run.generation import read_generation_inputs
from tests.functional.command import ROOT

# Enough heads for a distribution to show in A_log and dt_bias.
MANY_HEADS = {
    "nemotron_h": {"mamba_num_heads": 512, "mamba_head_dim": 2, "time_step_min": 1e-5},
    "qwen3_5_text": {"linear_num_value_heads": 512, "linear_value_head_dim": 2},
}


def draw(folder, seed=0, **overrides):
    return RandomInitCheckpoint.draw(folder, ModelConfig.read(folder, overrides), seed)


def tensors_of(checkpoint):
    return {name: checkpoint.get_tensor(name) for name in checkpoint.tensors}


def all_values(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors]).sort().values


def largest_gap(first, second):
    """Return the Kolmogorov-Smirnov statistic of two samples."""
    first, second = first.flatten().sort().values, second.flatten().sort().values
    points = torch.cat([first, second])
    below = [
        torch.searchsorted(sample, points, right=True) / len(sample) for sample in (first, second)
    ]
    return (below[0] - below[1]).abs().max().item()


@pytest.mark.parametrize("family", [*tiny.FAMILIES, "phi3"])
def test_every_tensor_is_distributed_as_in_transformers(tmp_path, family):
    config = tiny.model_config(family, initializer_range=0.05, **MANY_HEADS.get(family, {}))
    torch.manual_seed(0)
    first, second = tiny.from_config(config), tiny.from_config(config)
    first.save_pretrained(tmp_path)
    checkpoint = draw(tmp_path)
    assert {*filter(tiny.is_tower, load_file(tmp_path / "model.safetensors"))} == {
        *checkpoint.towers
    }

    # transformers renames and fuses them, so ours are compared as it loads them.
    save_file(ours := tensors_of(checkpoint), tmp_path / "model.safetensors")
    loaded = tiny.hf_model(tmp_path).state_dict(keep_vars=True)
    assert torch.equal(all_values(ours.values()), all_values({*loaded.values()}))
    for name, one in first.state_dict().items():
        mine, other = loaded[name].detach(), second.state_dict()[name]
        if torch.equal(one, other):
            assert torch.equal(mine, one), name
            continue
        assert largest_gap(mine, one) < 2.7 * math.sqrt(2 / one.numel()), name  # p = 1e-6
        if one.ndim > 1:
            assert abs(mine.std() / one.std() - 1) < 5 / math.sqrt(one.numel()), name
            assert mine.any(-1).all(), f"{name} has a row of zeros"


def test_an_initialization_that_torch_skips_on_the_meta_device_is_refused(tmp_path, monkeypatch):
    def orthogonal_at_last(model, module):
        transformers.PreTrainedModel._init_weights(model, module)
        if isinstance(module, torch.nn.Linear):
            orthogonal_(module.weight)

    monkeypatch.setattr(transformers.LlamaPreTrainedModel, "_init_weights", orthogonal_at_last)
    tiny.model_config("llama").save_pretrained(tmp_path)
    with pytest.raises(UserError, match="cannot tell how transformers initializes"):
        draw(tmp_path)


def test_a_seed_gives_one_model_whose_tensors_all_differ(tmp_path):
    tiny.model_config("nemotron_h").save_pretrained(tmp_path)
    checkpoints = draw(tmp_path), draw(tmp_path), draw(tmp_path, seed=2**70)
    first, again, other = map(tensors_of, checkpoints)
    torch.testing.assert_close(first, again, rtol=0, atol=0)
    drawn = [name for name in first if first[name].ndim > 1 or name.endswith("dt_bias")]
    beginnings = [model[name].flatten()[:4].tolist() for model in (first, other) for name in drawn]
    assert len(set(map(tuple, beginnings))) == 2 * len(drawn)
    changed = draw(tmp_path, initializer_range=0.1)
    assert checkpoints[0].fingerprint == checkpoints[1].fingerprint
    assert len({checkpoint.fingerprint for checkpoint in (*checkpoints, changed)}) == 3


@pytest.mark.parametrize("shape", [(40, 7), (3, 100), (5, 9, 11), (6, 1, 4)])
def test_any_box_is_that_of_the_whole_tensor(monkeypatch, shape):
    monkeypatch.setattr(random_tensors, "_CHUNK", 32)
    tensor = RandomTensor(Distribution("normal", 0, 1), shape, key=1)
    whole = tensor[[slice(None)] * len(shape)]
    assert len(whole.unique()) == whole.numel()
    assert not torch.equal(whole, replace(tensor, key=2)[[slice(None)] * len(shape)])
    torch.manual_seed(0)
    for _ in range(30):
        box = tuple(slice(*torch.randperm(size + 1)[:2].sort().values.tolist()) for size in shape)
        assert torch.equal(tensor[box], whole[box])


@pytest.mark.slow
def test_qwen3_235b_is_described_and_drawn_from_in_little_memory(tmp_path):
    shape = {"hidden_size": 4096, "num_hidden_layers": 94, "vocab_size": 151_936, "head_dim": 128}
    shape |= {"num_attention_heads": 64, "num_key_value_heads": 4, "mlp_only_layers": []}
    shape |= {"num_experts": 128, "moe_intermediate_size": 1536, "dtype": "bfloat16"}
    tiny.model_config("qwen3_moe", **shape).save_pretrained(tmp_path)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    checkpoint = draw(tmp_path)
    expert = checkpoint.get_tensor("model.layers.93.mlp.experts.127.down_proj.weight")
    rows = checkpoint.get_slice("lm_head.weight")[150_000:150_100, 1000:2000]
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak < 2**20  # KiB
    assert [expert.float().std().item(), rows.std().item()] == pytest.approx([0.02, 0.02], rel=0.02)
    sizes = dict.fromkeys((stored.file for stored in checkpoint.tensors.values()), 0)
    for stored in checkpoint.tensors.values():
        sizes[stored.file] += 2 * math.prod(stored.shape)
    assert sum(sizes.values()) == pytest.approx(2 * 235.09e9, rel=1e-4)
    assert max(sizes.values()) <= 5e9
    assert {stored.dtype for stored in checkpoint.tensors.values()} == {"bfloat16"}


@pytest.mark.parametrize(
    ("name", "initialize"),
    [
        ("embed_tokens", lambda module: module.weight[:, 0].fill_(1)),
        ("embed_tokens", lambda module: module.weight.exp_()),
        ("norm", lambda module: module.weight.fill_(math.nan)),
    ],
)
def test_a_rule_that_cannot_be_followed_is_refused(tmp_path, monkeypatch, name, initialize):
    config = tiny.model_config("llama")
    config.save_pretrained(tmp_path)
    kind = type(tiny.from_config(config))
    hf_rule = kind.initialize_weights

    @torch.no_grad()
    def with_another_rule(model):
        hf_rule(model)
        initialize(getattr(model.model, name))

    model = ModelConfig.read(tmp_path, {})
    monkeypatch.setattr(kind, "initialize_weights", with_another_rule)
    with pytest.raises(UserError, match=f"cannot tell how transformers initializes model.{name}"):
        RandomInitCheckpoint.draw(tmp_path, model, 0)


def test_no_weights_are_downloaded(tmp_path, config_file, monkeypatch):
    tiny.model_config("llama").save_pretrained(tmp_path / "hub")
    tiny.tokenizer().save_pretrained(tmp_path / "hub")
    asked = []

    def download(name, allow_patterns):
        asked.extend(allow_patterns)
        return tmp_path / "hub"

    monkeypatch.setattr(hub, "snapshot_download", download)
    overrides = ["policy.model_name=someone/model", "policy.init=random", "grpo.seed=7"]
    checkpoint = read_generation_inputs(load_config(config_file, overrides))[0].base_model
    assert checkpoint.fingerprint == draw(tmp_path / "hub", seed=7).fingerprint
    assert "*.json" in asked and not any("safetensors" in pattern for pattern in asked)


def test_a_checkpoints_trained_weights_are_not_thrown_away(config_file):
    step_folder = ROOT / "tests/checkpoints/format_2/saved/step_2"
    config = load_config(config_file, [f"policy.model_name={step_folder}", "policy.init=random"])
    with pytest.raises(UserError, match=r"set policy\.init=pretrained"):
        read_generation_inputs(config)


@pytest.mark.slow
def test_a_run_from_before_mtp_heads_were_drawn_still_has_its_fingerprint(tmp_path):
    raw = {"model_type": "qwen3_5_text", "num_hidden_layers": 4, "mtp_num_hidden_layers": 1}
    checkpoint = RandomInitCheckpoint.draw(tmp_path, ModelConfig.of(raw, {}, "model"), seed=0)
    assert checkpoint.mtp_names and checkpoint.fingerprint.startswith("2a2d596480d59a68")
