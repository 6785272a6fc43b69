"""Layers' inputs are recorded, paired and judged, so that the first that differs is named."""

import pytest
import torch

from fixtures import tiny
from nemo_rl.batch.batch import Batch
from nemo_rl.diagnostics.first_layer import Difference, cut_after, differences, first_layer
from nemo_rl.models.layer_inputs import LayerRecorder


@torch.no_grad()
def recorded(model, *passes):
    recorder, cache = LayerRecorder(model.model, 64, 90), None
    for tokens in passes:
        cache = model(tokens[None], cache=cache, use_cache=True).cache
    return recorder.finish()


@pytest.mark.parametrize(
    ("changed", "named"),
    [
        ("embed_tokens", "the embedding, with any images"),
        ("layers.0.mlp.up_proj", "model.layers.0.mlp"),
        ("layers.1.self_attn.v_proj", "model.layers.1.self_attn"),
        ("layers.1.mlp.down_proj", "model.layers.1.mlp"),
    ],
)
def test_a_changed_layer_is_named_however_the_sample_is_cut_and_padded(changed, named):
    torch.manual_seed(0)
    model, tokens = tiny.from_config(tiny.model_config("qwen3")), torch.randint(3, 50, (96,))
    whole = recorded(model, tokens[:90])
    in_pieces = recorded(model, *tokens.split([10, 40, 46]))
    assert "No layer stands out" in first_layer([*differences(whole, in_pieces)], "float32")
    model.model.get_submodule(changed).weight.data[:, 0] += 0.1
    by_layer = [*differences(whole, recorded(model, tokens))]
    assert f"differs is {named}.\n" in first_layer(by_layer, "float32")


def test_a_block_that_the_engine_divides_otherwise_is_compared_whole():
    same, other = torch.ones(3, 4), torch.zeros(3, 4)
    ours = {0: {"attention": same, "router": same, "experts": same}, 1: {"lm_head": same}}
    theirs = {0: {"attention": same, "moe": other}, 1: {"lm_head": other}}
    assert [*differences(ours, theirs)][1:] == [("model.layers.0", 1.0)]


def test_rounding_that_adds_up_names_no_layer_but_a_jump_after_it_does():
    growing = [Difference(f"layer {number}", 0.004 * (number + 1)) for number in range(12)]
    assert "No layer stands out" in first_layer(growing, "bfloat16")
    assert "differs is faulty." in first_layer([*growing, Difference("faulty", 0.2)], "bfloat16")


def test_the_sample_ends_with_the_chosen_target():
    prompts, replies = torch.arange(5).split([2, 3]), torch.arange(10, 15).split([2, 3])
    sample = cut_after(Batch.of(prompts, replies), 3)
    assert sample.tokens.tolist() == [2, 3, 4, 12, 13]
    assert sample.loss_mask.tolist() == [False] * 4 + [True]
