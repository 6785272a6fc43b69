"""Rows with images as a batch, by way of the data path of a supervised run."""

import torch

from fixtures import tiny
from nemo_rl.config.sft import SFTRun
from nemo_rl.data.chat.tokenizer import ChatTokenizer
from nemo_rl.data.images.processor import Processor
from nemo_rl.data.sft import load_examples, to_batch
from nemo_rl.hf.model_config import ModelConfig
from tests.oracle import with_advantages


def says(role, *parts):
    """A part that ends in .png is an image."""
    kinds = ["image" if it.endswith(".png") else "text" for it in parts]
    content = [{"type": kind, kind: it} for kind, it in zip(kinds, parts, strict=True)]
    return {"role": role, "content": content if "image" in kinds else "".join(parts)}


def asked(*parts, reply="yes"):
    return {"messages": [says("user", *parts), says("assistant", reply)]}


def chat_of(model_folder, tokenizer):
    processor = Processor(model_folder, ModelConfig.read(model_folder, {}).parsed)
    return ChatTokenizer(model_folder, tokenizer, processor)


def examples_of(model_folder, data_path, length=512, template=None, **source):
    """For training, and for validation."""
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
    """With what `weighted_likelihood` needs."""
    path = tiny.write_rows(data_folder / "rows.jsonl", rows)
    batch = to_batch(list(examples_of(model_folder, path)[0]))
    advantages = torch.randn(len(batch), generator=torch.Generator().manual_seed(0))
    batch = with_advantages(batch, advantages)
    return batch.with_columns("target", generation_logprobs=torch.zeros(batch.num_targets))
