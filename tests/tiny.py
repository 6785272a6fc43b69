"""Tiny random models, a tokenizer of single characters, and a run that uses them."""

import json
import string

import torch
import transformers
import yaml
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors

PAD, BOS, EOS = 0, 1, 2
CHARACTERS = string.digits + string.ascii_lowercase + " :\n"
# Prime, and larger than the tokenizer's, as real models' vocabularies are.
VOCAB = 53
TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}\n{% endfor %}a:"

_SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "pad_token_id": PAD,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": {
        "head_dim": 16,
        "use_sliding_window": True,
        "sliding_window": 5,
        "max_window_layers": 1,
    },
    "qwen3": {},
}


def tokenizer(adds_bos=True, template=TEMPLATE):
    words = ["<pad>", "<s>", "</s>", "<unk>", *CHARACTERS]
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    core.decoder = decoders.Fuse()
    if adds_bos:
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        chat_template=template,
    )


def save_model(folder, family="llama", dtype=torch.float32, seed=0, shard_size="1GB", **changes):
    """Every tensor is random: norms and biases left at 1 and 0 would hide faults."""
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **(_SHAPE | FAMILIES[family] | changes))
    model = transformers.AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    tokenizer().save_pretrained(folder)
    return folder


def stock_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_config(folder, model_folder):
    """A run whose reward is the share of the reply's characters that are digits."""
    rows = [{"input": f"say {number}", "output": str(number)} for number in range(0, 156, 13)]
    (folder / "reward.py").write_text(
        "def digits(prompt, response, answer):\n"
        "    return sum(map(str.isdigit, response)) / max(len(response), 1)\n"
    )
    config = {
        "grpo": {
            "num_prompts_per_step": 4,
            "num_generations_per_prompt": 4,
            "max_num_steps": 2,
            "max_num_epochs": 100,
            "val_period": 0,
        },
        "policy": {
            "model_name": str(model_folder),
            "train_global_batch_size": 16,
            "max_total_sequence_length": 32,
            "train_micro_batch_size": 2,
            "precision": "float32",
            "optimizer": {"kwargs": {"lr": 3e-3}},
            "generation": {"max_new_tokens": 6},
        },
        "data": {
            "train": {"data_path": str(write_rows(folder / "train.jsonl", rows))},
            "default": {"env_name": "python"},
        },
        "env": {"python": {"reward": f"{folder}/reward.py:digits", "num_workers": 1}},
        "checkpointing": {"checkpoint_dir": str(folder / "results")},
        "logger": {"log_dir": str(folder / "logs")},
        "cluster": {"device": "cpu"},
    }
    (folder / "run.yaml").write_text(yaml.safe_dump(config))
    return folder / "run.yaml"
