"""Tiny random models, a tokenizer of single characters, and a run that uses them."""

import copy
import json
import string

import numpy as np
import PIL.Image
import torch
import transformers
import yaml
from safetensors.torch import load_file, save_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors

from nemo_rl.models.meta_init import without_fla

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
_GEMMA = {
    "sliding_window": 4,
    "layer_types": ["sliding_attention", "full_attention"],
    "query_pre_attn_scalar": 24,
}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_QWEN3_5 = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [4, 2, 2],
        "mrope_interleaved": True,
    },
}
_QWEN3_5_MOE = _QWEN3_5 | _EXPERTS | {"num_experts": 8, "shared_expert_intermediate_size": 32}
FAMILIES = {
    "llama": {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    "qwen2": {
        "head_dim": 16,
        "use_sliding_window": True,
        "sliding_window": 5,
        "max_window_layers": 1,
    },
    "qwen3": {},
    "qwen3_moe": _EXPERTS | {"num_experts": 8, "mlp_only_layers": [0], "norm_topk_prob": True},
    "gemma3_text": _GEMMA,
    "gemma3": _GEMMA,
    "qwen3_5_text": _QWEN3_5 | {"tie_word_embeddings": True},
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5_MOE,
    "qwen3_5_moe": _QWEN3_5_MOE,
    "nemotron_h": _EXPERTS
    | {
        "num_hidden_layers": 5,
        "hybrid_override_pattern": "ME*-E",
        "mamba_num_heads": 4,
        "mamba_head_dim": 32,
        "n_groups": 2,
        "ssm_state_size": 16,
        "chunk_size": 16,
        "time_step_min": 1e-9,  # Stock transformers clamps the step here.
        "n_routed_experts": 8,
        "moe_shared_expert_intermediate_size": 32,
        "routed_scaling_factor": 2.5,
    },
}
WITH_EXPERTS = ("qwen3_moe", "qwen3_5_moe_text", "qwen3_5_moe", "nemotron_h")
_TOWER = {"hidden_size": 16, "intermediate_size": 32, "patch_size": 4}
_QWEN_TOWER = _TOWER | {
    "depth": 1,
    "num_heads": 2,
    "out_hidden_size": 64,
    "num_position_embeddings": 16,
}
_TOWERS = {
    "gemma3": {
        "vision_config": _TOWER
        | {
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "image_size": 16,
            "vision_use_head": False,
        },
        "mm_tokens_per_image": 4,
    },
    "qwen3_5": {"vision_config": _QWEN_TOWER},
    "qwen3_5_moe": {"vision_config": _QWEN_TOWER},
}

# The tokens that open an image, fill it and close it. Their ids follow those of the characters.
_QWEN_MARKS = ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>")
IMAGE_MARKS = {
    "gemma3": ("<start_of_image>", "<image_soft_token>", "<end_of_image>"),
    "qwen3_5": _QWEN_MARKS,
    "qwen3_5_moe": _QWEN_MARKS,
}
IMAGE_TOKEN = 4 + len(CHARACTERS) + 1
_IMAGE_TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}{{ '\\n' }}{% endfor %}{{ 'a:' if add_generation_prompt }}"
)
COLOURS = {"red": (220, 30, 30), "green": (30, 220, 30), "blue": (30, 30, 220)}


def tokenizer(adds_bos=True, template=TEMPLATE, **special_tokens):
    words = ["<pad>", "<s>", "</s>", "<unk>", *CHARACTERS, *special_tokens.values()]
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
        **special_tokens,
    )


def processor(family):
    """The family's own class. Gemma3's images take 4 tokens, and Qwen3.5's one for 8 x 8 pixels."""
    marks = IMAGE_MARKS[family]
    if family == "gemma3":
        names, template = ("boi_token", "image_token", "eoi_token"), marks[0]
    else:
        names, template = ("vision_start_token", "image_token", "vision_end_token"), "".join(marks)
    template = _IMAGE_TEMPLATE.replace("IMAGE", template)
    words = tokenizer(template=template, **dict(zip(names, marks, strict=True)))
    if family == "gemma3":
        images = transformers.Gemma3ImageProcessor(size={"height": 16, "width": 16})
        return transformers.Gemma3Processor(images, words, template, image_seq_length=4)
    size = {"shortest_edge": 8 * 8, "longest_edge": 64 * 64}
    images = transformers.Qwen2VLImageProcessor(patch_size=4, size=size)
    return transformers.Qwen3VLProcessor(
        images, words, transformers.Qwen3VLVideoProcessor(), template
    )


def model_config(family, images=False, **changes):
    settings = copy.deepcopy(_SHAPE | FAMILIES.get(family, {}) | changes)
    if family in _TOWERS:
        settings = {"text_config": settings} | copy.deepcopy(_TOWERS[family])
    if images:
        is_gemma = family == "gemma3"
        settings["image_token_index" if is_gemma else "image_token_id"] = IMAGE_TOKEN
        settings["vision_config"]["num_hidden_layers" if is_gemma else "depth"] = 2
    return transformers.AutoConfig.for_model(family, **settings)


def save_model(
    folder, family="llama", dtype=torch.float32, seed=0, shard_size="1GB", legacy=True, **changes
):
    """Every tensor is random: norms and biases left at 1 and 0 would hide faults.

    `legacy` gives the names of the hub's checkpoints, and not those of transformers' modules.
    With `images=True`, a family of `IMAGE_MARKS` gets its processor, and takes `image_rows`.
    """
    torch.manual_seed(seed)
    model = from_config(model_config(family, **changes))
    for name, weight in [*model.named_parameters(), *_router_biases(model)]:
        if name.endswith(("A_log", "dt_bias")):
            weight.data.fill_(-3 if "A_log" in name else -1)  # A quick decay would hide a leak.
        weight.data += (0.3 if "conv1d" in name else 0.05) * torch.randn_like(weight)
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)
    model.save_pretrained(folder, max_shard_size=shard_size, save_original_format=legacy)
    (processor(family) if changes.get("images") else tokenizer()).save_pretrained(folder)
    return folder


def store_sensitive_weights_in_float32(folder):
    """As real bfloat16 checkpoints do, with values that bfloat16 cannot hold. Returns them."""
    tensors = load_file(folder / "model.safetensors")
    endings = (".A_log", ".dt_bias", ".D", ".linear_attn.norm.weight")
    exact = {name: it.float() + 1e-4 for name, it in tensors.items() if name.endswith(endings)}
    save_file(tensors | exact, folder / "model.safetensors", {"format": "pt"})
    return exact


def _router_biases(model):
    return [it for it in model.named_buffers() if it[0].endswith("correction_bias")]


def _auto_class(config):
    multimodal = config.model_type in _TOWERS
    return getattr(transformers, f"AutoModelFor{'ImageTextToText' if multimodal else 'CausalLM'}")


def from_config(config, **options):
    with without_fla():
        return _auto_class(config).from_config(config, **options)


def stock_model(folder, dtype=torch.float32):
    with without_fla():
        return _auto_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(
            folder, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
        )


def tower_tensors(named):
    """Those of a stock model's tower and projector, under the trainer's names."""
    return {name.replace("model.", "tower.", 1): it for name, it in named if is_tower(name)}


def text_tensors(named):
    """Those of a stock model's text model and head, under the trainer's names."""
    renamed = ((name.replace("model.language_model.", "model."), it) for name, it in named)
    return {name: tensor for name, tensor in renamed if not is_tower(name)}


def is_tower(name):
    return bool({"visual", "vision_tower", "multi_modal_projector"} & set(name.split(".")))


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_image(path, width=24, height=16, colour=(128, 128, 128), seed=0):
    """Noise about a colour."""
    noise = np.random.default_rng(seed).integers(-30, 30, (height, width, 3))
    path.parent.mkdir(parents=True, exist_ok=True)
    PIL.Image.fromarray((noise + colour).astype(np.uint8)).save(path)
    return path


def image_rows(folder, count):
    """For a data file in `folder`, where the images are written. Only a row's image tells its
    reply, which is a colour. Every fourth row has no image."""
    rows = []
    for number in range(count):
        colour, name = list(COLOURS)[number % 3], f"images/{number}.png"
        size = 8 * (1 + number % 5), 8 * (1 + number // 5 % 3)
        asked = [{"type": "image", "image": name}, {"type": "text", "text": "colour"}]
        if number % 4 == 3:
            asked = f"say {colour}"
        else:
            write_image(folder / name, *size, COLOURS[colour], number)
        turns = {"user": asked, "assistant": colour}
        rows.append({"messages": [{"role": role, "content": it} for role, it in turns.items()]})
    return rows


def write_reward(folder):
    """The share of the reply's characters that are digits, as env.python.reward names it."""
    (folder / "reward.py").write_text(
        "def digits(prompt, response, answer):\n"
        "    return sum(map(str.isdigit, response)) / max(len(response), 1)\n"
    )
    return f"{folder}/reward.py:digits"


def write_config(folder, model_folder):
    """A run that learns to reply in digits."""
    rows = [{"input": f"say {number}", "output": str(number)} for number in range(0, 156, 13)]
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
        "env": {"python": {"reward": write_reward(folder), "num_workers": 1}},
        "checkpointing": {"checkpoint_dir": str(folder / "results")},
        "logger": {"log_dir": str(folder / "logs")},
        "cluster": {"device": "cpu"},
    }
    (folder / "run.yaml").write_text(yaml.safe_dump(config))
    return folder / "run.yaml"
