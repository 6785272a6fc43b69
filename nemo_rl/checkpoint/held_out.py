"""Checkpoints and exports record which prompts their run held out, for `nemo-rl eval` to score.

The split cannot safely be made again from a config. Another fraction, seed, length limit or chat
template, or one more row, gives a split that holds out rows on which the model was trained.
"""

from collections.abc import Collection
from pathlib import Path

from pydantic import BaseModel, ValidationError

from nemo_rl.checkpoint.store import CONFIG_FILE, read_saved_config, step_folder_of
from nemo_rl.errors import UserError
from nemo_rl.files import read_json

_FILE = "held_out.json"


class HeldOut(BaseModel):
    """This is what is known of a run's split. It is empty for a model from elsewhere."""

    problems: dict[str, list[int]] = {}
    """This maps each training source's digest to the hashes of the prompts that it held out."""
    max_prompt_length: int | None = None
    """A GRPO checkpoint with no `problems` dropped longer prompts before it made its split."""

    def of_source(self, digest: str, problems: Collection[int]) -> list[int] | None:
        """Return those of a source's `problems` that were held out, or None if it is new.

        A source that has been edited is recognized if it still has most of its held-out prompts.
        """
        if digest in self.problems:
            return [problem for problem in self.problems[digest] if problem in problems]
        for held_out in self.problems.values():
            remaining = [problem for problem in held_out if problem in problems]
            if 2 * len(remaining) > len(held_out):
                return remaining
        return None

    def write(self, folder: Path) -> None:
        """Write this into a checkpoint's policy/ or into an export, unless it is empty."""
        if self != HeldOut():
            (folder / _FILE).write_text(self.model_dump_json(exclude_defaults=True))


def read_held_out(model_folder: Path) -> HeldOut:
    """Read the record of a Hugging Face folder, or of a checkpoint by way of its policy/model."""
    step_folder = step_folder_of(model_folder)
    path = (model_folder.parent if step_folder else model_folder) / _FILE
    if path.exists():
        try:
            return HeldOut.model_validate(read_json(path))
        except ValidationError as error:
            raise UserError(f"{path} is damaged: {error}") from error
    if step_folder and (step_folder / CONFIG_FILE).exists():
        saved = read_saved_config(step_folder)
        if "grpo" in saved:
            longest = saved["policy"]["max_total_sequence_length"] - 1
            longest = min(longest, saved["data"]["max_input_seq_length"] or longest)
            return HeldOut(max_prompt_length=longest)
    return HeldOut()
