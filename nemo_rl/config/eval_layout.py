"""This module turns a training config, or NeMo RL's eval.yaml, into the keys of an `EvalRun`."""

from collections.abc import Collection

from nemo_rl.config.algorithms import ALGORITHMS
from nemo_rl.config.data import DataConfig, SourceConfig
from nemo_rl.config.grpo_sections import GRPOConfig
from nemo_rl.config.merge import MergedConfig, Tree, over, value_at
from nemo_rl.config.pairs import PairSourceConfig
from nemo_rl.config.policy import PolicyConfig
from nemo_rl.config.sft_run import SFTDataConfig
from nemo_rl.redaction import Key

_POLICY_KEYS = {
    "model_name",
    "init",
    "hf_config_overrides",
    "max_total_sequence_length",
    "precision",
    "tokenizer",
    "generation",
}
_GRPO_KEYS = {"max_rollout_turns", "val_num_generations_per_prompt"}
# This maps a section to those of its keys that only training reads. Unknown keys are still refused.
_FOR_TRAINING: dict[Key, Collection[str]] = {
    (): (
        "loss_fn",
        "sft",
        "dpo",
        "rm",
        "distillation",
        "teacher",
        "ppo",
        "value",
        "value_loss_fn",
        "checkpointing",
        "logger",
    ),
    ("grpo",): GRPOConfig.model_fields.keys() - _GRPO_KEYS,
    ("policy",): PolicyConfig.model_fields.keys() - _POLICY_KEYS,
    ("policy", "generation"): ("colocated",),
    # With a draft, a seed's sample depends on how its steps were scheduled. A resumed evaluation
    # would then draw its unfinished replies anew, and so favor short ones.
    ("policy", "generation", "vllm_kwargs"): ("speculative_config",),
    ("data",): SFTDataConfig.model_fields.keys() - DataConfig.model_fields.keys(),
}
_FOR_PAIRS = PairSourceConfig.model_fields.keys() - SourceConfig.model_fields.keys()
# This maps each key of NeMo RL's eval.yaml to its place in a training config.
_MOVES: dict[Key, Key] = {
    ("generation", "model_name"): ("policy", "model_name"),
    ("generation",): ("policy", "generation"),
    ("tokenizer",): ("policy", "tokenizer"),
    **{("data", name): ("data", "default", name) for name in SourceConfig.model_fields},
}


def is_only_for_evaluation(tree: Tree) -> bool:
    """Say whether a config has validation rows or NeMo RL's layout, and no training rows."""
    has_rows = "generation" in tree or value_at(tree, ("data", "validation"))
    trains = ALGORITHMS.keys() & tree.keys() or value_at(tree, ("data", "train"))
    return bool(has_rows) and not trains


def for_evaluation(tree: Tree, merged: MergedConfig) -> Tree:
    """Rearrange `tree` in place, and return it. It holds the resolved values of `merged`.

    `merged` learns where keys have moved, so that an error still names the file that set one.
    """
    if isinstance(tree.get("generation"), dict):
        _fill_in_from_generation(tree)
        for old, new in _MOVES.items():
            _move(tree, old, new, merged)
        if value_at(tree, ("data", "default")):
            tree["data"].setdefault("validation", {})  # This source has only the default's keys.
    for name in _GRPO_KEYS:
        for section in ("distillation", "ppo"):
            _move(tree, (section, name), ("grpo", name), merged)
    for key, names in _FOR_TRAINING.items():
        if isinstance(section := value_at(tree, key), dict):
            for name in names:
                section.pop(name, None)
    for side in ("train", "validation", "default"):
        sources = value_at(tree, ("data", side))
        for source in sources if isinstance(sources, list) else [sources]:
            for name in _FOR_PAIRS if isinstance(source, dict) else ():
                source.pop(name, None)
    return tree


def _fill_in_from_generation(tree: Tree) -> None:
    """Derive what NeMo RL's eval.yaml leaves to its top-level `generation` section."""
    generation = tree["generation"]
    if value_at(tree, ("tokenizer", "name")) == generation.get("model_name") is not None:
        del tree["tokenizer"]["name"]  # Each model then uses its own.
    if generation.get("temperature") == 0:  # Here, only validation may be greedy.
        del generation["temperature"]
        generation["val_temperature"] = generation.get("val_temperature") or 0
    derived = {"precision": "auto"}
    if length := value_at(generation, ("vllm_cfg", "max_model_len")):
        derived["max_total_sequence_length"] = length
    if (precision := value_at(generation, ("vllm_cfg", "precision"))) in ("bfloat16", "float32"):
        derived["precision"] = precision
        del generation["vllm_cfg"]["precision"]
    tree["policy"] = over(derived, tree.get("policy", {}))


def _move(tree: Tree, old: Key, new: Key, merged: MergedConfig) -> None:
    """Move the value at `old`, if there is one, to `new`. What is already at `new` prevails."""
    parent = value_at(tree, old[:-1])
    if not (isinstance(parent, dict) and old[-1] in parent):
        return
    value = parent.pop(old[-1])
    for name in reversed(new):
        value = {name: value}
    tree.update(over(value, tree))
    for key, origin in list(merged.origins.items()):
        if key[: len(old)] == old:
            merged.origins.setdefault(new + key[len(old) :], origin)
