"""What makes a run one experiment and not another: its rows, its reward and its seed.

Checkpoints record a hash of each, so that a second experiment cannot take over the first's folder.
No hash depends on where a file is.
"""

import ast
import hashlib
import json
from collections.abc import Callable, Iterable
from itertools import groupby
from pathlib import PurePath
from typing import Any

from nemo_rl.algorithms.inputs import Inputs
from nemo_rl.config.secrets import without_secrets
from nemo_rl.data.selection import Selection
from nemo_rl.files import expanded

TRAINING_ROWS = "training rows"
_VALIDATION_ROWS, _REWARD, _SEED = "validation rows", "reward or environment", "seed"
_ROWS_TOKENIZED = 8
_SOURCE_PATHS = ("data_path", "prompt_file", "system_prompt_file")


def identify_experiment(inputs: Inputs[Any, Any]) -> dict[str, str]:
    """A hash of each part, under the name that an error gives it."""
    config, data = inputs.config.model_dump(mode="json"), inputs.config.data
    config["data"]["train"] = [source.model_dump() for source in data.train_sources]
    config["data"]["validation"] = [source.model_dump() for source in data.validation_sources]
    return {
        TRAINING_ROWS: _hash(_training_rows(inputs.train_rows)),
        _VALIDATION_ROWS: _hash(map(_as_seen, inputs.validation_rows)),
        _REWARD: _hash(_rewards(config, _code_of)),
        _SEED: str(inputs.config.schedule.seed),
    }


def changes_since_format_1(
    before: dict[str, Any], after: dict[str, Any], has_same_rows: bool
) -> list[str]:
    """The parts that differ, as far as two configs tell. Format 1 hashes only the training rows."""

    def parts(config: dict[str, Any]) -> dict[str, Any]:
        return {
            TRAINING_ROWS: _source_settings(config, "train", _SOURCE_PATHS[1:]),
            _VALIDATION_ROWS: _source_settings(config, "validation", _SOURCE_PATHS),
            _REWARD: _rewards(config, lambda target: PurePath(target).name),
            _SEED: config["grpo" if "grpo" in config else "sft"]["seed"],
        }

    old, new = parts(before), parts(after)
    changed = [part for part in old if old[part] != new[part]]
    return changed if has_same_rows or TRAINING_ROWS in changed else [TRAINING_ROWS, *changed]


def _hash(entries: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for entry in entries:
        digest.update(json.dumps(entry, sort_keys=True, default=str).encode())
    return digest.hexdigest()


def _training_rows(rows: Selection[Any]) -> list[Any]:
    """Every row as it was read, and which are used.

    A few rows are also tokenized, which covers every setting that changes what the model sees.
    """
    entries: list[Any] = [hashlib.sha256(rows.numbers.astype("<i8").data).hexdigest()]
    for source in rows.sources:
        first = source.tokenise(source.numbers[:_ROWS_TOKENIZED].tolist())
        entries += [source.digest.hexdigest(), *(_as_seen(row) for row in first if row)]
    return entries


def _as_seen(row: Any) -> list[Any]:
    """A prompt with its answer, or a supervised row with its mask."""
    target = row.loss_mask.tolist() if hasattr(row, "loss_mask") else row.answer
    return [row.tokens.tolist(), target, [image.digest.hex() for image in row.images]]


def _sources(config: dict[str, Any], side: str) -> list[dict[str, Any]]:
    sources = config["data"].get(side) or []
    return sources if isinstance(sources, list) else [sources]


def _source_settings(config: dict[str, Any], side: str, paths: Iterable[str]) -> list[Any]:
    """Each source's split, and the names of its files without their folders."""
    return [
        [source.get("split"), *(PurePath(source.get(key) or "").name for key in paths)]
        for source in _sources(config, side)
    ]


def _rewards(config: dict[str, Any], identify: Callable[[str], Any]) -> list[Any]:
    """The settings that decide a reply's reward. Time limits and secrets may change."""
    if "grpo" not in config:
        return []

    def reward_of(source: dict[str, Any]) -> Any:
        name = source.get("env_name") or "math"
        settings = config["env"].get(name, {})
        if target := settings.get("reward") or settings.get("class_path"):
            return [identify(target), without_secrets(settings.get("kwargs"))]
        return [name, settings.get("math_verify_impl")]

    sources = _sources(config, "train") + _sources(config, "validation")
    # One more source with the same reward changes the rows, and not the reward.
    rewards = [reward for reward, _ in groupby(map(reward_of, sources))]
    shaping = (config["grpo"][key] for key in ("reward_shaping", "reward_scaling"))
    return [*rewards, *(settings for settings in shaping if settings["enabled"])]


def _code_of(target: str) -> list[str]:
    """The code of a user's `file.py:name` or `module:name`, without comments or layout.

    A module that is not under the current folder counts by its name. Finding it would import its
    package, and the controller runs none of the user's code.
    """
    place, _, name = target.rpartition(":")
    module = place.replace(".", "/")
    candidates = [place] if place.endswith(".py") else [f"{module}.py", f"{module}/__init__.py"]
    for file in map(expanded, candidates):
        try:
            return [ast.unparse(ast.parse(file.read_bytes())), name]
        except (OSError, SyntaxError, ValueError):
            continue  # If it is broken, loading it will say how.
    return [place, name]
