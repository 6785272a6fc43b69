"""Rows with images: every gradient against stock transformers and its processor."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch._dynamo.utils import counters

from fixtures import tiny
from nemo_rl.batch.images import Image
from nemo_rl.batch.prefixes import PrefixTrie
from nemo_rl.errors import RunStopped, UserError
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.hf.pretrained import HfCheckpoint
from nemo_rl.sampling import Sampling
from tests.distributed.cases import SAVING, axes, case
from tests.distributed.image_gradients import assert_equal_to_hf, trainer_of
from tests.distributed.ranks import (
    as_on_a_gpu,
    own_micro_batches,
    run_on_ranks,
    spoil,
    update,
)
from tests.distributed.syncing import synced_weights
from tests.image_batches import FAMILIES, ROWS, asked, batch_of_rows, open_with_tower, write_images
from tests.oracle import (
    hf_inputs,
    hf_logprobs,
    weighted_likelihood,
)

LAYOUTS = {
    "one rank": (1, axes()),
    "fsdp3": (3, axes()),
    "hsdp2x2": (4, axes(replicas=2)),
    "tp2": (2, axes(tp=2)),
    "tp2 sp": (2, axes(tp=2, sp=True)),
    "cp4": (4, axes(cp=4)),
    "fsdp2 ep2 saving": (2, axes(ep=2, **SAVING)),
    "tp2 cp2 ep2": (4, axes(tp=2, cp=2, ep=2)),
    "fsdp2 tp2 sp cp2 ep4": (8, axes(tp=2, sp=True, cp=2, ep=4)),
    "pp2 cp2": (4, axes(pp=2, cp=2)),
}
QUICK = ("gemma3", "tp2 sp")
ONE_QUICK = [FAMILIES[0], case(FAMILIES[1])]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Gemma3's window is narrower than an image."""

    class Models(dict):
        def __missing__(self, family):
            changes = {"sliding_window": 3} if family == "gemma3" else {}
            folder = tmp_path_factory.mktemp(family)
            return self.setdefault(family, tiny.save_model(folder, family, images=True, **changes))

    return Models()


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("data"))


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        case(family, layout, quick=(family, layout) == QUICK)
        for family in tiny.IMAGE_MARKS
        for layout in LAYOUTS
    ],
)
def test_no_layout_changes_a_gradient_of_tower_or_text_model(models, data, family, layout):
    assert_equal_to_hf(models[family], data, *LAYOUTS[layout])


@pytest.mark.parametrize("family", [case("gemma3"), case("qwen3_5"), case("qwen3_vl")])
def test_part_of_a_prompt_is_shared_with_its_images(models, data, family):
    """Prompts part at an image or after it, and some images lie across the edge of a block."""
    start = "x" * 20, "tall.png", "y" * 70
    rows = [
        asked(*start, "a.png", "z" * 60 + "1"),
        asked(*start, "b.png", "z" * 60),
        asked(*start, "a.png", "z" * 60 + "2", "large.png"),
        *(asked("w" * n, "large.png", "q" * 80 + end) for n in (45, 55) for end in "ab"),
    ]
    batch, together = batch_of_rows(models[family], data, rows), [*range(len(rows))]
    prefixes = PrefixTrie(*batch.samples(), images=batch.images).shared_among(together)
    assert sum(prefix.length > 0 and not prefix.is_whole for prefix in prefixes) >= 4
    assert_equal_to_hf(models[family], data, 2, axes(cp=2), plan=[[together]], rows=rows)


@pytest.mark.parametrize("frozen", [False, case(True)])
@pytest.mark.parametrize("family", [*ONE_QUICK, case("qwen3_vl"), case("qwen2_5_vl")])
def test_ranks_with_no_image_or_no_sample_keep_in_step(models, data, family, frozen):
    """A frozen tower gets no gradient."""
    plan = [[[0, 1, 2, 3], [5, 6, 7], []], [[], [], [4]]]
    settings = axes(cp=2, ep=2, activation_checkpointing=True)
    assert_equal_to_hf(models[family], data, 4, settings, frozen, plan)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("gemma3", "one rank"),
        ("gemma3", "tp2 cp2 ep2"),
        ("qwen3_5_moe", "one rank"),
        ("qwen3_vl", "tp2 sp"),
        ("qwen2_5_vl", "one rank"),
    ],
)
def test_gradients_equal_stock_in_compiled_blocks_and_flash_attention(models, data, family, layout):
    assert_equal_to_hf(models[family], data, *LAYOUTS[layout], first=as_on_a_gpu)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "qwen3_5", "qwen3_vl", "qwen2_5_vl"])
def test_bfloat16_stays_near(models, data, family):
    assert_equal_to_hf(models[family], data, 2, axes(cp=2), precision="bfloat16")


def _graphs_after_each_row(folder, batch):
    as_on_a_gpu()
    trainer, graphs = trainer_of(folder, precision="bfloat16"), []
    for samples in ([0, 4, 7], [4], [5], [0, 1, 2, 3], range(8), [4, 4, 4]):
        trainer.update([batch.select(samples)], Sampling(), weighted_likelihood)
        graphs.append(counters["stats"]["unique_graphs"])
    return graphs


@pytest.mark.slow
@pytest.mark.parametrize("family", [*FAMILIES, "qwen3_vl"])
def test_blocks_compile_for_a_row_with_images_and_one_without_and_never_again(models, data, family):
    batch = batch_of_rows(models[family], data, ROWS)
    graphs = run_on_ranks(1, _graphs_after_each_row, models[family], batch)[0]
    assert 0 < graphs[1] == graphs[-1]


def _saved_by_the_tower(folder):
    """Return the bytes for a token, kept and estimated. Two sizes tell activations from weights."""
    as_on_a_gpu()
    trainer, kept = trainer_of(folder, precision="bfloat16"), []
    model = trainer.policy.model
    blank, (rows, columns) = model.tower.blank()
    for count in (8, 16):
        storages = {}

        def keep(tensor, storages=storages):
            storages[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            model.tower([Image(0, (rows, columns), b"", lambda: blank)] * count).sum().backward()
        kept.append(sum(storages.values()))
    estimate = model.costs.tower.saved(trainer.config.layout)
    return (kept[1] - kept[0]) / (8 * rows * columns), 2 * estimate


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_vl", "qwen2_5_vl", "qwen3_5", "gemma3"])
def test_the_estimate_of_a_towers_activations_is_within_a_tenth(tmp_path, family):
    config = tiny.model_config(family)
    depth = "num_hidden_layers" if family == "gemma3" else "depth"
    config.vision_config.update({depth: 12, "hidden_size": 128, "intermediate_size": 384})
    tiny.from_config(config).save_pretrained(tmp_path)
    kept, estimate = run_on_ranks(1, _saved_by_the_tower, tmp_path)[0]
    assert 0.9 * kept < estimate < 1.1 * kept


def _with_a_bad_tower(folder, batch):
    messages = {}
    for phase in ("forward", "backward"):
        trainer = trainer_of(folder)
        trainer.policy.model.tower.blocks[1].mlp.register_forward_hook(partial(spoil, phase))
        assert not any(update(trainer, batch).applied for _ in range(2))
        with pytest.raises(RunStopped) as stop:
            update(trainer, batch)
        messages[phase] = str(stop.value)
    return messages


@pytest.mark.parametrize("family", ONE_QUICK)
def test_a_block_of_the_tower_that_goes_bad_is_named(models, data, family):
    batch = batch_of_rows(models[family], data, ROWS[:1])
    block = "tower.vision_tower.encoder.layers.1" if family == "gemma3" else "tower.visual.blocks.1"
    for phase, message in run_on_ranks(1, _with_a_bad_tower, models[family], batch)[0].items():
        assert f"{block}, in the {phase} pass, and the first bad parameter is {block}." in message


def _logprobs_and_sync(folder, batch):
    trainer = trainer_of(folder, frozen_models=["reference"])
    trainer.update(own_micro_batches(trainer, batch, 200), Sampling(), weighted_likelihood)
    reference = trainer.logprobs([batch], Sampling(), model="reference").sampled
    return reference, list(synced_weights(trainer).items())


@pytest.mark.parametrize(
    "prefix",
    [
        "vision_tower.vision_model.",
        *(case(prefix) for prefix in ("vision_tower.", "model.vision_tower.")),
    ],
)
def test_a_tower_is_read_under_any_of_its_names_and_sent_under_vllms(tmp_path, data, prefix):
    """The first is that of the hub's Gemma3. The reference keeps the starting tower."""
    folder = tiny.save_model(tmp_path, "gemma3", images=True)
    batch, inputs = batch_of_rows(folder, data, ROWS), hf_inputs(folder, data, ROWS)
    expected = hf_logprobs(tiny.hf_model(folder), batch, inputs).detach()
    stored = {
        name.replace("vision_model.", "").replace("vision_tower.", prefix): tensor
        for name, tensor in load_file(folder / "model.safetensors").items()
    }
    save_file(stored, folder / "model.safetensors")

    reference, sent = run_on_ranks(1, _logprobs_and_sync, folder, batch)[0]
    torch.testing.assert_close(reference, expected)
    stored = {
        name.replace(prefix, "vision_tower.vision_model."): tensor
        for name, tensor in stored.items()
    }
    assert sorted(name for name, _ in sent) == sorted(stored)
    name = "vision_tower.vision_model.encoder.layers.1.mlp.fc1.weight"
    assert 0 < (dict(sent)[name] - stored[name]).abs().max() < 1e-4


def _sent_at_first_and_later(folder):
    trainer = trainer_of(folder, frozen=True)
    return set(synced_weights(trainer)), set(synced_weights(trainer, with_frozen=False))


def test_a_frozen_tower_is_left_out_of_later_syncs(models):
    first, later = run_on_ranks(1, _sent_at_first_and_later, models["gemma3"])[0]
    assert first - later == set(filter(tiny.is_tower, first)) != set()


def test_a_tower_must_be_whole_only_if_it_is_used(tmp_path):
    folder = tiny.save_model(tmp_path, "qwen3_5", images=True)
    stored = load_file(folder / "model.safetensors")
    del stored["model.visual.merger.norm.bias"]
    save_file(stored, folder / "model.safetensors")
    assert HfCheckpoint.open(folder, ModelConfig.read(folder, {}).with_tower(frozen=True)).towers
    with pytest.raises(UserError, match=r"lacks 1 .* such as model\.visual\.merger\.norm\.bias"):
        open_with_tower(folder, frozen=True)
