"""These helpers turn rows with images into a batch, by the data path of a supervised run."""

import torch

from fixtures import tiny
from nemo_rl.config.sft_run import SFTRun
from nemo_rl.data.chat.tokenizer import ChatTokenizer
from nemo_rl.data.images.processor import Processor
from nemo_rl.data.sft import load_examples, to_batch
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.hf.pretrained import HfCheckpoint
from tests.oracle import with_advantages


def says(role, *parts):
    """A part that ends in .png is an image."""
    kinds = ["image" if part.endswith(".png") else "text" for part in parts]
    content = [{"type": kind, kind: part} for kind, part in zip(kinds, parts, strict=True)]
    return {"role": role, "content": content if "image" in kinds else "".join(parts)}


def asked(*parts, reply="yes"):
    return {"messages": [says("user", *parts), says("assistant", reply)]}


SIZES = {"a": (24, 16), "b": (24, 16), "tall": (16, 40), "large": (64, 48), "dot": (8, 8)}
ROWS = [
    asked("a.png", "what is it", reply="one"),
    asked("a.png", "what is it", reply="another"),  # It may share the prompt, and the next may not.
    asked("b.png", "what is it", reply="a third"),
    {"messages": [*asked("b.png", "what is it")["messages"], *asked("tall.png")["messages"]]},
    asked("no image here at all", reply="so it is text"),
    asked("x" * 26, "large.png", "and", "dot.png", "tall.png", reply="three of them"),
    {"messages": [says("user", "draw"), says("assistant", "so", "a.png", "done")]},
    asked("y" * 24, "b.png"),
]
FAMILIES = ["qwen3_5_moe", "gemma3"]


def write_images(folder):
    """Write the images that `ROWS` name."""
    for seed, (name, size) in enumerate(SIZES.items()):
        tiny.write_image(folder / f"{name}.png", *size, seed=seed)
    return folder


def open_with_tower(folder, frozen):
    config = ModelConfig.read(folder, {}).with_tower(frozen, has_images=True)
    return HfCheckpoint.open(folder, config)


def chat_of(model_folder, tokenizer):
    processor = Processor(model_folder, ModelConfig.read(model_folder, {}).parsed)
    return ChatTokenizer(model_folder, tokenizer, processor)


def examples_of(model_folder, data_path, length=512, template=None, **source):
    """Return the examples for training, and those for validation."""
    config = SFTRun(
        policy={
            "model_name": str(model_folder),
            "max_total_sequence_length": length,
            "tokenizer": {"chat_template": template},
        },
        data={"train": {"data_path": str(data_path), **source}, "add_eos": False},
        sft={"val_period": 0},
    )
    return load_examples(config, chat_of(model_folder, config.policy.tokenizer), tiny.VOCAB)


def batch_of_rows(model_folder, data_folder, rows):
    """Return `rows` as a batch that has the columns that `weighted_likelihood` needs."""
    path = tiny.write_rows(data_folder / "rows.jsonl", rows)
    batch = to_batch(list(examples_of(model_folder, path)[0]))
    advantages = torch.randn(len(batch), generator=torch.Generator().manual_seed(0))
    batch = with_advantages(batch, advantages)
    return batch.with_columns("target", generation_logprobs=torch.zeros(batch.num_targets))
