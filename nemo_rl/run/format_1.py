"""This module tells whether a format-1 checkpoint is from this experiment.

Format 1 is the older checkpoint format, with `format_version` 1, which is still read but no longer
written. It hashes only the training rows. The validation rows, the reward and the seed are
therefore compared through the config that the checkpoint saved. So a validation, prompt or reward
file that was edited in place counts as unchanged.
"""

import filecmp
from typing import Any

from nemo_rl.errors import UserError
from nemo_rl.files import locate
from nemo_rl.redaction import without_secrets
from nemo_rl.run.experiment import (
    REWARD,
    SEED,
    TRAINING_ROWS,
    VALIDATION_ROWS,
    rewards_of,
    sources_of,
)
from nemo_rl.run.preflight import RunInputs

_PROMPT_FILES = ("prompt_file", "system_prompt_file")


def changed_parts(before: dict[str, Any], after: dict[str, Any], has_same_rows: bool) -> list[str]:
    """Name the parts of the experiment that differ between two configs in their saved form.

    `before` is the checkpoint's config, and `after` is this run's. `has_same_rows` says whether the
    checkpoint's hash of the training rows and their order matches this run's.
    """

    def same_sources(side: str, file_keys: tuple[str, ...]) -> bool:
        old, new = sources_of(before, side), sources_of(after, side)
        return len(old) == len(new) and all(
            first["split"] == second["split"]
            and all(_same_file(first[key], second[key]) for key in file_keys)
            for first, second in zip(old, new, strict=True)
        )

    def rewards(config: dict[str, Any]) -> tuple[list[Any], list[str]]:
        """Return the reward settings without the paths of the user's code, and those paths."""
        files = []

        def name_of(target: str) -> str:
            file, _, name = target.rpartition(":")
            files.append(file)
            return name

        return rewards_of(without_secrets(config), name_of), files

    (old_rewards, old_files), (new_rewards, new_files) = rewards(before), rewards(after)
    algorithm = "grpo" if "grpo" in before else "sft"
    is_same = {
        TRAINING_ROWS: has_same_rows and same_sources("train", _PROMPT_FILES),
        VALIDATION_ROWS: same_sources("validation", ("data_path", "dataset_name", *_PROMPT_FILES)),
        REWARD: old_rewards == new_rewards and all(map(_same_file, old_files, new_files)),
        SEED: before[algorithm]["seed"] == after[algorithm]["seed"],
    }
    return [part for part, same in is_same.items() if not same]


def check_same_bos(before: dict[str, Any], inputs: RunInputs[Any, Any]) -> None:
    """Refuse to resume an SFT run whose rows began with a BOS token, if they no longer would.

    `data.add_bos` was true by default when format-1 checkpoints were written. Only the first row of
    each source is examined. If the resuming run sets `data.add_bos`, to either value, it is not
    checked.
    """
    bos = inputs.chat.tokenizer.bos_token_id
    if not before["data"].get("add_bos") or inputs.config.data.add_bos is not None or bos is None:
        return
    for source in inputs.train_rows.sources:
        first = int(source.numbers[0])
        (row,) = source.tokenize([first])
        content = source.row_cache[first].content
        if row and content[0] != "input_ids" and row.tokens[0] != bos:
            raise UserError(
                "the checkpoint was trained with a BOS token before each row, which this tokenizer "
                "and template do not add; set data.add_bos=true to go on as it began"
            )


def _same_file(old: str | None, new: str | None) -> bool:
    """Return whether two paths name files with the same content.

    A file that is gone from its old path is taken to have moved to the new one.
    """
    if old == new or not (old and new):
        return old == new
    old_path, new_path = locate(old), locate(new)
    if old_path.is_file() and new_path.is_file():
        return filecmp.cmp(old_path, new_path, shallow=False)
    return new_path.exists() and not old_path.exists()
