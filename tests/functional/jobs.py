"""These helpers write the configs, rows and environments that several test modules train on."""

import os
import random

import torch
import yaml
from transformers import AutoTokenizer

from fixtures import tiny

# A machine that cannot reach the hub names the folder of the quick start's model in this variable.
_MODEL_FOLDER = os.environ.get("QUICK_START_MODEL")
QUICK_START_MODEL = [f"policy.model_name={_MODEL_FOLDER}"] if _MODEL_FOLDER else []

# The trainer and the generator have a device each.
APART = (
    "cluster.gpus_per_node=2",
    "policy.generation.colocated={enabled: false, resources: {gpus_per_node: 1}}",
    "loss_fn.use_importance_sampling_correction=true",
    "grpo.num_prompts_per_step=4",
)


def overlapping(age, in_flight=False):
    """Return the overrides for asynchronous rollouts that are at most `age` steps old."""
    keys = f"max_trajectory_age_steps: {age}, in_flight_weight_updates: {in_flight}"
    return (*APART, f"grpo.async_grpo={{enabled: true, {keys}}}")


# The very first turn is not scored until some conversation has had its second. So a run times out
# if conversations wait for each other between turns.
_TWO_TURNS = """import time
from pathlib import Path
from nemo_rl.environments import End, Observation

async def said(messages):
    return {"reward": 1, "messages": len(messages)}

class Twice:
    def __init__(self, prompt, answer, folder):
        self.folder, self.turns = Path(folder), 0

    def step(self, reply):
        self.turns += 1
        reward = sum(map(str.isdigit, reply)) / max(len(reply), 1) / 2
        if self.turns == 2:
            (self.folder / "second").touch()
            return End(reward)
        try:
            (self.folder / "first").touch(exist_ok=False)
        except FileExistsError:
            pass
        else:
            while not (self.folder / "second").exists():
                time.sleep(0.01)
        return Observation("again", reward)
"""
CONVERSATION_STEPS = 24


def write_two_turn_environment(folder):
    """Return the overrides that mix an environment of two turns with the run's own reward."""
    (folder / "twice.py").write_text(_TWO_TURNS)
    rows = [{"input": f"two {number}", "output": "-"} for number in range(24)]
    path = tiny.write_rows(folder / "twice.jsonl", rows)
    return (
        f"data.train=[{{data_path: {folder}/train.jsonl}}, {{data_path: {path}, env_name: twice}}]",
        f"env.twice={{class_path: '{folder}/twice.py:Twice', kwargs: {{folder: {folder}}}}}",
        f"env.twice.rewards=[{{path: '{folder}/twice.py:said', weight: 0}}]",
        "env.twice={num_workers: 2, timeout_seconds: 30}",
        "grpo.max_rollout_turns=3",
        "policy.max_total_sequence_length=48",
    )


_FIRST_LETTER_REWARD = """def digits(prompt, response, answer):
    return response.count(answer[0]) / 4
"""


def write_image_prompts(folder, family, **changes):
    """Return the config file and the overrides of a GRPO run on prompts with images.

    Only a prompt's image tells which of three letters is right, so a blind policy gets 1/3.
    """
    model = tiny.save_model(folder / "model", family, images=True, **changes)
    if family == "gemma3":  # vLLM looks these tokens up, since the real tokenizer has them.
        tokenizer = AutoTokenizer.from_pretrained(model)
        tokenizer.add_tokens(["\n" * count for count in (2, 3, 4)])
        tokenizer.save_pretrained(model)
    config = tiny.write_config(folder, model)
    (folder / "reward.py").write_text(_FIRST_LETTER_REWARD)
    # Every fourth row has no image, and only the first of those is kept.
    rows = tiny.image_rows(folder, 48)
    kept = [row for number, row in enumerate(rows) if number % 4 < 3 or number < 4]
    tiny.write_rows(folder / "train.jsonl", kept)
    return (
        config,
        "grpo={num_prompts_per_step: 6, num_generations_per_prompt: 16}",
        "loss_fn.reference_policy_kl_penalty=0",
        "policy={train_global_batch_size: 96, max_total_sequence_length: 64}",
        "policy={train_micro_batch_size: 48, optimizer: {kwargs: {lr: 1e-3}}}",
        "policy.generation.max_new_tokens=4",
    )


SFT_ROWS = [[4 + (start + i) % 40 for i in range(12 + 3 * start)] for start in range(16)]


# The chosen reply goes on with the alphabet, and the rejected one goes back.
DPO_ROWS = [
    {"prompt": "from " + "abcdefghijklmnop"[: 3 + start], "chosen": after, "rejected": before}
    for start, (after, before) in enumerate(
        ("qrstuvwxyz"[: 2 + number % 5], "ponmlkji"[: 1 + number % 7]) for number in range(12)
    )
]


def write_dpo_config(folder, model):
    """Write a DPO run of six steps on the first eight of `DPO_ROWS`. The others validate."""
    train = tiny.write_rows(folder / "train.jsonl", DPO_ROWS[:8])
    validation = tiny.write_rows(folder / "val.jsonl", DPO_ROWS[8:])
    config = {
        "dpo": {
            "max_num_steps": 6,
            "max_num_epochs": 9,
            "val_period": 3,
            "val_global_batch_size": 3,
            "reference_policy_kl_penalty": 0.2,
            "sft_loss_weight": 0.01,
        },
        "policy": {
            "model_name": str(model),
            "train_global_batch_size": 4,
            "train_micro_batch_size": 1,
            "max_total_sequence_length": 64,
            "precision": "float32",
            "optimizer": {"kwargs": {"lr": 1e-3}},
        },
        "data": {
            "shuffle": False,
            "train": {"data_path": str(train)},
            "validation": {"data_path": str(validation)},
        },
        "cluster": {"device": "cpu"},
    }
    (folder / "dpo.yaml").write_text(yaml.safe_dump(config))
    return folder / "dpo.yaml"


def write_distillation_config(folder, student, teacher):
    """Write a distillation run of six steps, on rows that have only a prompt."""
    rows = [{"input": f"say {number}"} for number in range(0, 260, 13)]
    config = {
        "distillation": {
            "num_prompts_per_step": 8,
            "num_generations_per_prompt": 2,
            "topk_logits_k": 16,
            "max_num_steps": 6,
            "max_num_epochs": 9,
            "val_period": 3,
            "val_at_start": True,
            "val_num_generations_per_prompt": 6,
        },
        "teacher": {"model_name": str(teacher)},
        "policy": {
            "model_name": str(student),
            "train_global_batch_size": 16,
            "max_total_sequence_length": 32,
            "precision": "float32",
            "optimizer": {"kwargs": {"lr": 3e-3}},
            "generation": {"max_new_tokens": 6},
        },
        "data": {
            "train": {"data_path": str(tiny.write_rows(folder / "train.jsonl", rows[:16]))},
            "validation": {"data_path": str(tiny.write_rows(folder / "val.jsonl", rows[16:]))},
        },
        "cluster": {"device": "cpu"},
    }
    (folder / "distillation.yaml").write_text(yaml.safe_dump(config))
    return folder / "distillation.yaml"


def write_sft_config(folder, model):
    """Write an SFT run of six steps on `SFT_ROWS`, whose first five tokens carry no loss."""
    rows = [{"input_ids": ids, "labels": [-100] * 5 + ids[5:]} for ids in SFT_ROWS]
    config = {
        "sft": {
            "max_num_steps": 6,
            "max_num_epochs": 9,
            "val_period": 3,
            "val_global_batch_size": 4,
        },
        "policy": {
            "model_name": str(model),
            "train_global_batch_size": 8,
            "max_total_sequence_length": 64,
            "precision": "float32",
            "optimizer": {"kwargs": {"lr": 3e-3}},
        },
        "data": {
            "shuffle": False,
            "train": {"data_path": str(tiny.write_rows(folder / "train.jsonl", rows))},
            "validation": {"data_path": str(tiny.write_rows(folder / "val.jsonl", rows[-5:]))},
        },
        "cluster": {"device": "cpu"},
    }
    return _write_sft_yaml(folder, config)


def hf_sft_loss(model, rows):
    """Return a Hugging Face model's mean loss for each target token of some of `SFT_ROWS`."""
    losses = []
    for row in rows:
        ids = torch.tensor([row])
        losses.append(model(ids, labels=ids.where(torch.arange(len(row)) >= 5, -100)).loss)
    counts = torch.tensor([len(row) - 5.0 for row in rows])
    return torch.stack(losses) @ counts / counts.sum()


# A smaller eps would blow up the rounding in a zero gradient.
IMAGE_OPTIMIZER = {"lr": 3e-3, "eps": 1e-4}


def write_image_sft_config(folder, model, rows, frozen):
    """Write an SFT run that takes all `rows` in each step. Their images are in `folder/data`."""
    path = str(tiny.write_rows(folder / "data/train.jsonl", rows))
    config = {
        "sft": {"max_num_steps": 4, "max_num_epochs": 9, "val_period": 2},
        "policy": {
            "model_name": str(model),
            "freeze_vision_tower": frozen,
            "train_global_batch_size": len(rows),
            "max_total_sequence_length": 64,
            "precision": "float32",
            "optimizer": {"kwargs": IMAGE_OPTIMIZER},
        },
        "data": {"add_eos": False, "train": {"data_path": path}, "validation": {"data_path": path}},
        "cluster": {"device": "cpu"},
    }
    return _write_sft_yaml(folder, config)


PRETRAINING_BATCH, PRETRAINING_LENGTH, PRETRAINING_STEPS = 4, 32, 8


def save_without_weights(folder, family):
    tiny.model_config(family).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def write_pretraining_config(folder, family):
    """Write a run from random weights, on documents of many lengths that repeat seven letters."""
    draw = random.Random(0)
    rows = [
        {"text": ("abcdefg" * 20)[draw.randrange(7) : draw.randrange(8, 99)]} for _ in range(40)
    ]
    path = tiny.write_rows(folder / "text.jsonl", rows)
    config = {
        "sft": {"max_num_steps": PRETRAINING_STEPS, "val_period": PRETRAINING_STEPS},
        "policy": {
            "model_name": str(save_without_weights(folder / "model", family)),
            "init": "random",
            "train_global_batch_size": PRETRAINING_BATCH,
            "max_total_sequence_length": PRETRAINING_LENGTH,
            "precision": "float32",
            "router_aux_loss_coef": 0.01 if family in tiny.WITH_EXPERTS else 0.0,
            "optimizer": {"kwargs": {"lr": 3e-3}},
        },
        "data": {"train": {"data_path": str(path), "split_validation_size": 0.1}},
        "checkpointing": {"save_period": 3, "keep_top_k": None},
        "cluster": {"device": "cpu"},
    }
    return _write_sft_yaml(folder, config)


def _write_sft_yaml(folder, config):
    (folder / "sft.yaml").write_text(yaml.safe_dump(config))
    return folder / "sft.yaml"
