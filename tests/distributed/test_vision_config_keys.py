"""Every key of a vision config is followed as transformers follows it, or is refused by name.

So is every key of the outer config. A release of transformers that adds one fails here, until the
key is put into one of these tables.
"""

import pytest
import torch
import transformers

from fixtures import tiny
from nemo_rl.errors import UserError
from nemo_rl.hf import stock
from nemo_rl.hf.model_config import ModelConfig
from tests.distributed import image_gradients
from tests.distributed.cases import axes
from tests.image_batches import ROWS, batch_of_rows, write_images
from tests.oracle import hf_gradients, hf_inputs

pytestmark = pytest.mark.slow

FOLLOWED = {
    "hidden_size": 48,
    "intermediate_size": 24,
    "depth": 3,
    "num_hidden_layers": 3,
    "num_heads": 4,
    "num_attention_heads": 4,
    "hidden_act": "relu",
    "layer_norm_eps": 0.01,
    "patch_size": 2,
    "spatial_merge_size": 4,
    "temporal_patch_size": 1,
    "num_position_embeddings": 25,
    "rope_parameters": {"rope_type": "axial", "rope_theta": 3.0},
    "window_size": 24,
    "fullatt_block_indexes": [0],
    "deepstack_visual_indexes": [1],
    "image_size": 24,
    "mm_tokens_per_image": 16,
}
# The test shows that these change nothing in transformers, for rows of text and images.
WITHOUT_EFFECT = {
    "attention_dropout": 0.5,
    "vision_use_head": True,
    "tokens_per_second": 7,
    **dict.fromkeys(("video_token_id", "vision_start_token_id", "vision_end_token_id"), 52),
    **dict.fromkeys(("boi_token_index", "eoi_token_index"), 52),
}
CHECKED_ELSEWHERE = {
    "the tiny models set it": "image_token_id image_token_index out_hidden_size",
    "the test of the text config's keys changes it": "tie_word_embeddings text_config",
    "it is for initialization": "initializer_range",
    "a test below changes it": "in_channels num_channels",
}


def with_changes(family, changes):
    raw = tiny.model_config(family, images=True).to_dict()
    for key, value in changes.items():
        (raw if key in raw else raw["vision_config"])[key] = value
    return transformers.CONFIG_MAPPING[family].from_dict(raw)


def save(folder, config):
    """Save a random model of `config`, with a processor that fits its tower."""
    torch.manual_seed(0)
    stock.revealing_model(config).save_pretrained(folder)
    processor, vision = tiny.processor(config.model_type), config.vision_config
    images = processor.image_processor
    if config.model_type == "gemma3":
        images.size = {"height": vision.image_size, "width": vision.image_size}
        processor.image_seq_length = config.mm_tokens_per_image
    else:
        images.patch_size, images.merge_size = vision.patch_size, vision.spatial_merge_size
        images.temporal_patch_size = vision.temporal_patch_size
    processor.save_pretrained(folder)
    return folder


def logits_in_transformers(folder, data, weights_of=None):
    """Return the logits of a row with three images. The weights may be another folder's."""
    model = tiny.hf_model(folder)
    if weights_of:
        model.load_state_dict(tiny.hf_model(weights_of).state_dict(), strict=False)
    (inputs,) = hf_inputs(folder, data, [ROWS[5]])
    return model(**inputs, use_cache=False).logits.tolist()


def gradients_that_exist(*arguments, **options):
    """`vision_use_head` adds a head to SigLIP that Gemma3 does not use, so it gets no gradient."""
    loss, gradients = hf_gradients(*arguments, **options)
    return loss, {name: it for name, it in gradients.items() if it is not None}


@pytest.mark.parametrize("family", tiny.IMAGE_MARKS)
def test_every_key_is_followed_or_has_no_effect(family, tmp_path, monkeypatch):
    data, plain = write_images(tmp_path / "data"), with_changes(family, {})
    keys = {*type(plain)().to_dict(), *type(plain.vision_config)().to_dict()} - {"vision_config"}
    keys -= transformers.PreTrainedConfig().to_dict().keys()
    keys -= set(" ".join(CHECKED_ELSEWHERE.values()).split())
    assert not keys - FOLLOWED.keys() - WITHOUT_EFFECT.keys(), "no table says what these keys do"

    unchanged = logits_in_transformers(save(tmp_path / "plain", plain), data)
    idle = {key: value for key, value in WITHOUT_EFFECT.items() if key in keys}
    folder = save(tmp_path / "idle", with_changes(family, idle))
    assert logits_in_transformers(folder, data, weights_of=tmp_path / "plain") == unchanged

    followed = {key: value for key, value in FOLLOWED.items() if key in keys}
    for key, value in followed.items():
        folder = save(tmp_path / key, with_changes(family, {key: value}))
        assert logits_in_transformers(folder, data) != unchanged, f"{key} changes nothing"
    folder = save(tmp_path / family, with_changes(family, followed | idle))
    monkeypatch.setattr(image_gradients, "hf_gradients", gradients_that_exist)
    image_gradients.assert_equal_to_hf(folder, data, 2, axes(tp=2))


@pytest.mark.parametrize(
    ("family", "key"), [("gemma3", "num_channels"), ("qwen3_5", "in_channels")]
)
def test_a_tower_for_other_channels_than_the_processors_is_refused(family, key, tmp_path):
    folder = save(tmp_path / "model", with_changes(family, {key: 1}))
    with pytest.raises(UserError, match="which its vision_config does not take"):
        batch_of_rows(folder, write_images(tmp_path / "data"), ROWS)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_deepstack_is_refused_in_a_tower_that_has_none(family):
    raw = with_changes(family, {"deepstack_visual_indexes": [0]}).to_dict()
    text_only = ModelConfig.of(raw, {}, "model")
    with pytest.raises(UserError, match=r"vision_config.deepstack_visual_indexes=\[\]$"):
        text_only.with_tower(frozen=True, has_images=True)
    overrides = {"vision_config": {"deepstack_visual_indexes": []}}
    assert ModelConfig.of(raw, overrides, "model").with_tower(frozen=False).tower == "trained"
