"""Gradients against stock transformers, where samples fall awkwardly on slices and experts."""

import pytest
from safetensors.torch import load_file, save_file

from fixtures import tiny
from tests.distributed.cases import axes, case
from tests.distributed.ranks import assert_equal_to_hf
from tests.oracle import batch_of, hf_gradients, random_batch


@pytest.mark.parametrize("family", ["qwen3_5_moe", "nemotron_h"])
@pytest.mark.parametrize(
    "inputs",
    [
        case([20, 44], id="inside a slice"),
        case([32, 32], id="on its edge"),
        case([30, 34], id="inside the halo", quick=True),
        case([33, 31], id="just past the edge"),
        case([1, 1], id="two tokens"),
    ],
)
def test_no_state_passes_from_one_sample_to_the_next(tmp_path, family, inputs):
    """The slices meet at token 32."""
    batch = batch_of([(1, length) for length in inputs])
    assert_equal_to_hf(tiny.save_model(tmp_path, family), batch, 2, 64, axes(cp=2))


def test_a_sliding_window_reaches_across_slices(tmp_path):
    """A sample of 16 tokens lies half in each slice, under a window of 4."""
    folder, batch = tiny.save_model(tmp_path, "gemma3_text"), batch_of([(1, 24), (1, 16)])
    assert_equal_to_hf(folder, batch, 2, 64, axes(cp=2))


def test_a_slice_with_no_target_still_passes_gradients_back(tmp_path):
    folder, batch = tiny.save_model(tmp_path, "qwen3_5_moe"), batch_of([(100, 20)])
    assert_equal_to_hf(folder, batch, 4, 128, axes(tp=2, sp=True, cp=2, ep=2))


def test_experts_with_no_token_and_a_rank_with_no_sample_finish(tmp_path):
    """The bias sends every token to the first rank's experts."""
    folder, batch = tiny.save_model(tmp_path, "nemotron_h"), batch_of([(5, 15)] * 3)
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if name.endswith("correction_bias"):
            tensor[:2] = 10
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    assert not hf_gradients(folder, batch)[1]["model.layers.1.mixer.experts.up_proj"][2:].any()
    assert_equal_to_hf(folder, batch, 4, 20, axes(ep=4))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("nemotron_h", axes(cp=8, ep=4, activation_checkpointing=True)),
        ("qwen3_5_moe", axes(cp=2, ep=8)),
        ("qwen3_5_moe", axes(tp=4, sp=True, cp=2, ep=2)),
        ("gemma3", axes(tp=8, sp=True)),
    ],
)
def test_wide_axes(tmp_path, family, settings):
    folder = tiny.save_model(tmp_path, family, num_attention_heads=8)
    assert_equal_to_hf(folder, random_batch(3, 2, longest=150), 8, 600, settings)


@pytest.mark.slow
def test_fewer_experts_than_shards(tmp_path):
    folder = tiny.save_model(tmp_path, "qwen3_moe", num_experts=6)
    assert_equal_to_hf(folder, random_batch(4, 2), 4, 64, axes(ep=2))


@pytest.mark.parametrize("family", ["phi3", case("starcoder2")])
def test_another_model_with_plain_attention_trains_under_fsdp(tmp_path, family):
    folder = tiny.save_model(tmp_path, family, sliding_window=5, head_dim=16)
    assert_equal_to_hf(folder, random_batch(4, 2), 2, 64, axes())
