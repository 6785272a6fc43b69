"""Rows with images are read, cut and packed correctly, and a vision tower counts in a plan."""

import asyncio
import base64
import gc
import json
import os
import re
import shutil
import socket
import tracemalloc

import datasets
import numpy as np
import PIL.Image
import pytest
import torch
from pyarrow import parquet
from torch.utils.flop_counter import FlopCounterMode

from fixtures import tiny
from fixtures.configs import SFT_EXAMPLE
from nemo_rl.algorithms.sft import read_examples
from nemo_rl.batch.images import Image
from nemo_rl.batch.packing import pack
from nemo_rl.batch.prefixes import PrefixTrie
from nemo_rl.cli import main
from nemo_rl.config.data import DataConfig
from nemo_rl.config.load import load_config
from nemo_rl.config.policy import PolicyConfig, TokenizerConfig
from nemo_rl.data.image_files import decode_image
from nemo_rl.data.prompts import PromptLimits, load_prompts
from nemo_rl.data.sft import to_batch
from nemo_rl.errors import UserError
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.hf.pretrained import HfCheckpoint
from nemo_rl.plan.planning import make_plan
from nemo_rl.plan.shapes import count_rank_parameters
from nemo_rl.policy.memory_estimate import persistent_bytes
from nemo_rl.run import preflight
from tests.episodes import CLASS, start
from tests.functional.command import ROOT
from tests.image_batches import asked, chat_of, examples_of, says
from tests.oracle import hf_inputs

RECIPE = ROOT / "configs/recipes/llm/sft-qwen3.5-35ba3b-1n8g-fsdp2ep8cp2.yaml"
YES = says("assistant", "yes")


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("qwen"), "qwen3_5", images=True)


@pytest.fixture
def picture(tmp_path):
    """2 rows of 3 tokens."""
    return tiny.write_image(tmp_path / "a.png", 24, 16)


@pytest.fixture
def read(qwen, tmp_path, picture):
    def examples(*rows, model=qwen, **options):
        path = tiny.write_rows(tmp_path / "rows.jsonl", rows)
        return list(examples_of(model, path, **options)[0])

    return examples


def user(*content):
    return {"messages": [{"role": "user", "content": [*content]}, YES]}


def assert_matches_hf(example, model, folder, row):
    (expected,) = hf_inputs(model, folder, [row])
    assert example.tokens.tolist() == expected["input_ids"][0].tolist()
    assert torch.equal(
        torch.cat([image.pixels() for image in example.images]), expected["pixel_values"]
    )


def test_each_way_to_give_an_image_gives_the_hf_processors_input(read, qwen, picture):
    text = {"type": "text", "text": "what"}
    uri = "data:image/png;base64," + base64.b64encode(picture.read_bytes()).decode()
    spaced, bare = (shutil.copy(picture, picture.with_name(name)) for name in ("a b.png", "0001"))
    rows = [
        asked("a.png", "what"),
        user({"type": "image", "path": str(picture)}, text),
        user({"type": "image", "url": spaced.as_uri()}, text),
        user({"type": "image_url", "image_url": {"url": uri}}, text),
        user({"type": "image"}, text) | {"images": ["a.png"]},
        asked("<image>what") | {"Images": [{"path": "a.png"}]},
        *(
            asked("what") | {"image": image}
            for image in ("a.png", "a.png ", bare.name, uri.split(",")[1])
        ),
        {"input": "what", "output": "yes", "images": "a.png"},
    ]
    examples = read(*rows)
    assert len(examples) == len(rows)
    for example in examples:
        assert_matches_hf(example, qwen, picture.parent, rows[0])


def test_gemmas_processor_overrules_its_image_processor_as_in_transformers(read, tmp_path):
    """The processor's own defaults turn off the cropping that the saved settings ask for."""
    model = tiny.save_model(tmp_path / "gemma", "gemma3", images=True)
    path = model / "processor_config.json"
    saved = json.loads(path.read_text())
    saved["image_processor"] |= {
        "do_pan_and_scan": True,
        "pan_and_scan_min_crop_size": 4,
        "pan_and_scan_max_num_crops": 4,
        "pan_and_scan_min_ratio_to_activate": 1.2,
    }
    path.write_text(json.dumps(saved))
    row = user({"type": "image", "image": "a.png"})
    (example,) = read(row, model=model)
    assert_matches_hf(example, model, tmp_path, row)


def test_a_columns_images_go_to_their_tags_in_order(read, qwen, tmp_path):
    tiny.write_image(tmp_path / "b.png", 8, 32)
    (example,) = read(asked("is <image> like <image>") | {"images": ["b.png", "a.png"]})
    assert_matches_hf(example, qwen, tmp_path, asked("is ", "b.png", " like ", "a.png"))
    assert [(image.start, image.grid) for image in example.images] == [(7, (4, 1)), (19, (2, 3))]


@pytest.mark.parametrize("typed", [True, False], ids=["image feature", "plain bytes"])
@pytest.mark.parametrize("path", ["data/train.parquet", "data"])
def test_parquet_holds_images_as_bytes(qwen, tmp_path, picture, typed, path):
    row = user({"type": "image", "text": None}, {"type": "text", "text": "what"})
    row["messages"][1] = {"role": "assistant", "content": [{"type": "text", "text": "yes"}]}
    table = datasets.Dataset.from_list([row | {"images": [picture.read_bytes()]}])
    if typed:
        table = table.cast_column("images", datasets.List(datasets.Image()))
    (tmp_path / "data").mkdir()
    table.to_parquet(tmp_path / "data/train.parquet")
    (example,) = examples_of(qwen, tmp_path / path)[0]
    assert_matches_hf(example, qwen, tmp_path, asked("a.png", "what"))


def test_a_relative_path_starts_at_the_folder_of_its_own_data_file(qwen, tmp_path):
    """The folders' names look like parts of a row's label, or are not UTF-8."""
    widths = {"a, line 2": 8, "b (train)": 16, os.fsdecode(b"caf\xe9"): 24}
    for name, width in widths.items():
        folder = tmp_path / "data" / name
        folder.mkdir(parents=True)
        tiny.write_image(folder / "a.png", width, 16)
        tiny.write_rows(folder / "rows.jsonl", [asked("a.png")] * 2)
    examples, _ = examples_of(qwen, tmp_path / "data")
    assert [example.images[0].grid[1] for example in examples] == [1, 1, 2, 2, 3, 3]


def test_a_photograph_is_turned_upright_and_made_rgb(read, tmp_path):
    turned = PIL.Image.Exif()
    turned[0x0112] = 6
    PIL.Image.new("L", (24, 16)).save(tmp_path / "photo.jpg", exif=turned)
    (example,) = read(asked("what") | {"image": "photo.jpg"})
    assert example.images[0].grid == (3, 2) and example.images[0].pixels().shape == (24, 96)


GREYS = np.array([[0, 64, 255]], np.uint8)
INK = np.dstack([0 * GREYS] * 3 + [255 - GREYS])


@pytest.mark.parametrize(
    ("name", "pixels", "mode", "options"),
    [
        ("palette.gif", GREYS, "P", {}),
        ("print.tiff", GREYS, "CMYK", {}),
        ("deep.png", GREYS.astype(np.uint16) * 257, None, {}),
        ("deep.tiff", (GREYS.astype(np.uint16) * 256).astype(">u2"), None, {}),
        ("ink.png", INK, "RGBA", {}),
        ("ink.png", INK, "LA", {}),
        ("keyed.png", np.array([[0, 64, 9]], np.uint8), "P", {"transparency": 9}),
    ],
)
def test_an_image_is_read_as_it_looks_on_a_white_page(tmp_path, name, pixels, mode, options):
    image = PIL.Image.fromarray(pixels)
    (image.convert(mode) if mode else image).save(tmp_path / name, **options)
    assert np.array_equal(decode_image((tmp_path / name).read_bytes()), np.dstack([GREYS] * 3))


def test_tags_that_get_no_image_are_counted(read, caplog):
    rows = [asked("<image>what") | {key: "a.png"} for key in ("image", "image_path")]
    examples = read(*rows, asked("<video>what") | {"videos": ["a.mp4"]})
    assert [len(example.images) for example in examples] == [1, 0, 0]
    assert "2 of 3 rows keep an <image> or <video> tag as text" in caplog.text


def test_images_beside_a_messages_content_are_refused(read):
    with pytest.raises(UserError, match="line 1: a message names images beside its content"):
        read({"messages": [{"role": "user", "content": "what", "images": ["a.png"]}, YES]})


def test_a_column_that_only_shares_the_name_is_no_image(read, model_folder):
    (example,) = read(asked("what") | {"image": "python:3.12", "images": []}, model=model_folder)
    assert not example.images and to_batch([example]).images is None


def as_text(example):
    words = tiny.processor("qwen3_5").tokenizer.convert_ids_to_tokens(example.tokens)
    brief = dict(zip(tiny.IMAGE_MARKS["qwen3_5"], "(#)", strict=True))
    pairs = zip((brief.get(word, word) for word in words), example.loss_mask, strict=True)
    return "".join(f"[{word}]" if loss else word for word, loss in pairs).replace("][", "")


def test_only_replies_carry_loss_and_never_an_image_token(read):
    row = {"messages": [says("user", "a.png", "x"), says("assistant", "y", "a.png", "z")]}
    assert as_text(*read(row)) == "<s>u:(######)x\n[a:y(]######[)z\n]"


def test_with_no_chat_template_an_image_is_still_written_out(read, qwen, tmp_path):
    bare = shutil.copytree(qwen, tmp_path / "bare")
    (bare / "chat_template.jinja").unlink()
    assert as_text(*read(asked("a.png", "x"), model=bare)) == "<s>(######)x[\nyes]"


@pytest.mark.parametrize(
    ("length", "tail", "images"),
    [(15, "(", 0), (16, "(", 0), (20, "(", 0), (21, "(", 0), (22, "(######)", 1)],
)
def test_truncation_keeps_an_image_whole_or_not_at_all(read, length, tail, images):
    row = {"messages": [*asked("abc", reply="yz")["messages"], *asked("a.png")["messages"]]}
    (example,) = read(row, length=length)
    assert as_text(example) == f"<s>u:abc\n[a:yz\n]u:{tail}" and len(example.images) == images


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (asked("gone.png"), r"cannot read the image .*gone\.png: there is no such file"),
        (asked("text.png"), r"text\.png is none of JPEG, PNG"),
        (asked("half.png"), r"cannot read the image .*half\.png: .*truncated"),
        (asked("x") | {"image": "depth.tiff"}, r"depth\.tiff: its pixels are signed or of 32"),
        (asked("x") | {"image": "phone.HEIC"}, r"phone\.HEIC: there is no such file"),
        (asked("x") | {"image": "https://example.invalid/a.jpg?w=9"}, "is a URL, and none is"),
        (asked("thread.png"), "the processor refuses an image: .*aspect ratio"),
        (asked("x") | {"images": [7]}, "an image is a path"),
        (asked("x") | {"images": ["data:image/png;base64,a"]}, "not valid base64"),
        (user({"type": "image"}), r"room for 1 image\(s\), and the images column has 0"),
        (asked("<image>") | {"images": ["a.png"] * 2}, "room for 1 .* has 2"),
        (user({"type": "video", "video": "a.mp4"}), "has the type video"),
        (asked("a.png", "<|image_pad|>"), r"1 image\(s\), and its text 2 of"),
        ({"text": "x", "images": ["a.png"]}, "images go with messages"),
    ],
)
def test_a_bad_image_is_named_with_its_file_and_row(read, tmp_path, picture, row, cause):
    (tmp_path / "text.png").write_text("no picture")
    (tmp_path / "half.png").write_bytes(picture.read_bytes()[:400])
    PIL.Image.new("F", (8, 8), 0.5).save(tmp_path / "depth.tiff")
    tiny.write_image(tmp_path / "thread.png", 900, 4)
    with pytest.raises(UserError, match=rf"rows\.jsonl, line 2.*{cause}"):
        read(asked("a.png"), row)


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.parquet"])
def test_a_url_is_refused_and_never_fetched(qwen, tmp_path, name):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.png"
        tiny.write_rows(tmp_path / "rows.jsonl", [asked(url)])
        table = datasets.Dataset.from_list([asked("what") | {"image": url}])
        table = table.cast_column("image", datasets.Image())
        parquet.write_table(table.data.table, tmp_path / "rows.parquet")
        with pytest.raises(UserError, match=r"(line|row) 1: .* is a URL, and none is fetched"):
            examples_of(qwen, tmp_path / name)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_model_or_template_that_cannot_take_images_is_refused(read, qwen, model_folder, tmp_path):
    with pytest.raises(UserError, match="line 1 has images, and the model has no vision tower"):
        read(asked("a.png"), model=model_folder)
    with pytest.raises(UserError, match="its text 0 of"):
        read(asked("a.png"), template=tiny.TEMPLATE)
    other = shutil.copytree(qwen, tmp_path / "other")
    settings = other / "processor_config.json"
    settings.write_text(settings.read_text().replace('"patch_size": 4', '"patch_size": 2'))
    with pytest.raises(UserError, match="which its vision_config does not take"):
        read(asked("a.png"), model=other)
    settings.unlink()
    with pytest.raises(UserError, match="no image processor can be loaded"):
        read(asked("a.png"), model=other)
    assert read(asked("text alone"), model=other)


def test_a_prompt_with_images_is_what_the_processor_makes_of_it(qwen, tmp_path, picture):
    row = asked("a.png", "what")
    path = tiny.write_rows(tmp_path / "rows.jsonl", [row])
    data, chat = DataConfig(train={"data_path": str(path)}), chat_of(qwen, TokenizerConfig())
    (prompt,), _ = load_prompts(data, chat, PromptLimits(99, tiny.VOCAB))
    (whole,), (image,) = hf_inputs(qwen, tmp_path, [row]), prompt.images
    assert prompt.tokens.tolist() == whole["input_ids"][0, : len(prompt.tokens)].tolist()
    assert (prompt.tokens == tiny.IMAGE_TOKEN).nonzero()[0].tolist() == [
        *range(image.start, image.stop)
    ]
    assert torch.equal(image.pixels(), whole["pixel_values"])
    assert prompt.text == "<image>what"


def test_a_branch_of_a_conversation_keeps_its_prompts_images(qwen, tmp_path, picture):
    """A system message moves the image, as a list of tools would."""
    chat, row = chat_of(qwen, TokenizerConfig()), asked("a.png", "what")
    longer = row | {"messages": [says("system", "be brief"), *row["messages"]]}
    data = DataConfig(
        train={"data_path": str(tiny.write_rows(tmp_path / "a.jsonl", [row, longer]))}
    )
    (prompt, expected), _ = load_prompts(data, chat, PromptLimits(99, tiny.VOCAB))
    episode, policy = start(None, ["a"], CLASS, prompt, chat=chat)
    asyncio.run(episode.reply(expected.messages))
    ((request, _),) = policy.sampled
    assert request.prompt.tolist() == expected.tokens.tolist()
    assert request.images == list(expected.images) != list(prompt.images)


def test_one_question_about_several_images_is_several_problems(qwen, tmp_path):
    for number in range(4):
        tiny.write_image(tmp_path / f"{number}.png", seed=number)
    rows = [asked(f"{number // 2}.png", "what") for number in range(8)]
    path = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    train, held_out = examples_of(qwen, path, split_validation_size=0.25)
    assert len(train) == 6 and held_out[0].images not in [example.images for example in train]


def test_images_are_not_all_held_in_memory(read, qwen, tmp_path):
    """40 rows, each of 200 kB on disk."""
    PIL.Image.new("RGB", (256, 256)).save(tmp_path / "a.bmp")
    path = tiny.write_rows(tmp_path / "many.jsonl", [asked("x") | {"image": "a.bmp"}] * 40)
    read(asked("a.png"))  # For the imports.
    gc.collect()
    tracemalloc.start()
    train = examples_of(qwen, path)[0]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(train) == 40 and peak < 4e6


def test_a_prompt_is_shared_only_with_its_images_and_never_cuts_one():
    def image(digest, start=1):
        return [Image(start, (2, 2), digest, torch.empty)]

    samples, masks = [torch.arange(10)] * 3, [torch.arange(10) >= 7] * 3
    images = [image(b"a"), image(b"a"), image(b"b")]
    for given, lengths in (images, [0, 6, 0]), ([image(b"a", start=3)] * 3, [0, 0, 0]):
        prefixes = PrefixTrie(samples, masks, images=given).shared_among(range(3))
        assert [prefix.length for prefix in prefixes] == lengths
    row = pack(samples, masks, torch.device("cpu"), images=images)
    assert [(placed.image.digest, placed.start) for placed in row.placed_images()] == [
        (b"a", 1),
        (b"b", 13),
    ]


def test_a_plan_counts_a_trained_tower(capsys):
    """27 blocks of 15,239,504, and 35,104,640 in the embeddings and the merger, on 8 ranks."""
    # The tower is whole, and the text model is cut short so that it is quick to build.
    layers = "{num_hidden_layers: 2, layer_types: [linear_attention, full_attention]}"
    text_only = ["cluster.gpu_type=H200", f"policy.hf_config_overrides={{text_config: {layers}}}"]
    settings = [*text_only, "policy.freeze_vision_tower=false"]
    without = make_plan(load_config(RECIPE, text_only))
    trained = make_plan(load_config(RECIPE, settings))
    weights = 4 * (27 * 15_239_504 + 35_104_640) / 8
    more = [after - before for before, after in zip(without.state, trained.state, strict=True)]
    assert more == pytest.approx([weights, weights, 2 * weights, 0, 0])
    layout = trained.config.policy.layout
    kept = [plan.model.costs.activations(layout, True)[0] for plan in (without, trained)]
    assert kept[1] > kept[0]
    assert main(["plan", "--config", str(RECIPE), *settings]) == 0
    assert re.search(r"Vision: +0.45B more, in a trained tower", capsys.readouterr().out)


def test_a_frozen_tower_costs_its_weights_and_a_forward_pass(qwen):
    policy, text = PolicyConfig(model_name=str(qwen)), ModelConfig.read(qwen, {})
    frozen, tower = text.with_tower(True, has_images=True), tiny.hf_model(qwen).model.visual
    before, after = (
        persistent_bytes(count_rank_parameters(model, policy.layout, 1)[0], policy, False)
        for model in (text, frozen)
    )
    assert after == before._replace(weights=before.weights + 4 * tower.num_parameters())
    with FlopCounterMode(display=False) as counter:
        tower(torch.zeros(24, 96), torch.tensor([[1, 4, 6]]))
    counts = counter.get_flop_counts().items()
    in_blocks = sum(
        sum(flops.values()) for name, flops in counts if re.search(r"blocks\.\d+$", name)
    )
    assert frozen.costs.tower.flops(6) == in_blocks
    assert frozen.costs.tower.flops(6, with_backward=False) == in_blocks
    trained = frozen.costs.tower._replace(is_trained=True)
    assert (trained.flops(6), trained.flops(6, with_backward=False)) == (3 * in_blocks, in_blocks)


def inputs_of(model, folder, row, device, *overrides):
    path = tiny.write_rows(folder / "rows.jsonl", [row] * 32)
    settings = [f"policy.model_name={model}", "policy.tokenizer.chat_template=null", *overrides]
    settings.append("policy.max_total_sequence_length=64")
    for split in ("train", "validation"):
        settings.append(f"data.{split}={{_override_: true, data_path: {path}}}")
    return preflight.read_inputs(load_config(SFT_EXAMPLE, settings), device, read_examples)


@pytest.mark.parametrize("content", ["a.png", "what"])
def test_training_a_tower_on_no_image_is_warned_of(qwen, tmp_path, picture, caplog, content):
    inputs_of(qwen, tmp_path, asked(content), "cpu", "policy.freeze_vision_tower=false")
    assert ("no row has an image" in caplog.text) == (content == "what")


def test_a_run_checks_its_memory_with_a_frozen_tower(qwen, tmp_path, picture, monkeypatch):
    checked = []

    def check_memory(config, _, counts):
        checked.append(counts[0].frozen)
        return config

    monkeypatch.setattr(preflight, "check_memory", check_memory)
    read = inputs_of(qwen, tmp_path, asked("a.png"), "cuda")
    assert (
        checked[-1]
        == read.parameter_counts[0].frozen
        == tiny.hf_model(qwen).model.visual.num_parameters()
    )


def test_a_tower_that_is_not_there_cannot_be_trained(model_folder):
    settings = [f"policy.model_name={model_folder}", "policy.freeze_vision_tower=false"]
    with pytest.raises(UserError, match="a llama model has no vision tower to train"):
        make_plan(load_config(RECIPE, settings))


@pytest.mark.parametrize("legacy", [True, False])
def test_gemmas_tower_is_sent_under_vllms_names_however_it_was_saved(tmp_path, legacy):
    folder = tiny.save_model(tmp_path, "gemma3", legacy=legacy, images=True)
    source = HfCheckpoint.open(folder, ModelConfig.read(folder, {}).with_tower(frozen=False))
    tower = [
        name for name, place in source.engine_names.items() if place.weight.startswith("tower.")
    ]
    assert len(tower) == sum(map(tiny.is_tower, source.tensors))
    assert all(
        name.startswith(("vision_tower.vision_model.", "multi_modal_projector.")) for name in tower
    )
