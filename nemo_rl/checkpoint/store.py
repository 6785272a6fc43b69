"""This module manages a run's folder of checkpoints: it locks, names, finds and prunes them."""

import json
import re
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import yaml
from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from nemo_rl.checkpoint.checksums import (
    CHECKSUMS_FILE,
    checksums_of,
    damaged_files,
    refuse_damaged,
    write_checksums,
)
from nemo_rl.checkpoint.disk import flush_to_disk
from nemo_rl.config.common_sections import CheckpointingConfig
from nemo_rl.errors import UserError
from nemo_rl.files import make_folder, read_text

FORMAT_VERSION = 2
# These two folders are inside a checkpoint's policy/.
MODEL_FOLDER = "model"
TOKENIZER_FOLDER = "tokenizer"
CONFIG_FILE = "config.yaml"
_INFO_FILE = "training_info.json"


class TrainingInfo(BaseModel):
    """This is what the controller needs in order to resume. It is saved as training_info.json."""

    format_version: int = FORMAT_VERSION
    step: int
    epoch: int
    prompts_drawn: int
    """This many data rows have been drawn so far in this epoch."""
    tokens_carried: int = 0
    """With packed text, this many tokens at the end of the drawn rows are not yet used."""
    model_fingerprint: str
    data_fingerprint: str
    tokens_that_fit: int | None
    """A micro-batch of this many tokens was estimated to fit in GPU memory. It is None on CPUs.

    Only a token budget of `auto` is derived from it.
    """
    run_id: str | None = None
    """A run keeps this id when it resumes. By default it is also the run's id in wandb."""
    metrics: dict[str, float]
    """These are the step's finite metrics. `metric_name` picks the one that ranks checkpoints."""
    experiment: dict[str, str] = {}
    """This has a hash of each part of the experiment, such as its reward. Format 1 has none."""
    inherited_steps: int = 0
    """Checkpoints up to this step are not ranked or pruned, as they may be another experiment's."""

    @classmethod
    def without_a_run(cls, model_fingerprint: str) -> Self:
        """Return the info for weights that are saved only in order to be exported."""
        return cls(
            step=0,
            epoch=0,
            prompts_drawn=0,
            model_fingerprint=model_fingerprint,
            data_fingerprint="",
            tokens_that_fit=None,
            metrics={},
        )


def is_step_folder(folder: Path) -> bool:
    return (folder / _INFO_FILE).is_file()


def step_folder_of(model_folder: Path) -> Path | None:
    """Return the step folder if `model_folder` is a checkpoint's policy/model, or else None."""
    step_folder = model_folder.parent.parent
    is_inside = model_folder == step_folder / "policy" / MODEL_FOLDER
    return step_folder if is_inside and is_step_folder(step_folder) else None


def read_training_info(step_folder: Path) -> TrainingInfo:
    """Read training_info.json, and refuse it if it is damaged or of an unknown format."""
    path = step_folder / _INFO_FILE
    if not path.is_file():
        raise UserError(f"{step_folder} has no {_INFO_FILE}; expected a checkpoint's step_N folder")
    try:
        raw = json.loads(read_text(path))
        version = raw.get("format_version")
        if version not in range(1, FORMAT_VERSION + 1):
            raise UserError(
                f"{path} has format_version {version}, and this release reads 1 to "
                f"{FORMAT_VERSION}; it was written by a later release or by another program"
            )
        return TrainingInfo.model_validate(raw)
    except (json.JSONDecodeError, AttributeError, ValidationError) as error:
        raise UserError(f"{path} is damaged: {error}") from error


def read_saved_config(step_folder: Path) -> dict[str, Any]:
    """Return a checkpoint's config unvalidated, since an earlier release may have other keys.

    This refuses only a file that cannot be read, is not YAML, or has no policy section.
    """
    path = step_folder / CONFIG_FILE
    try:
        config = yaml.safe_load(read_text(path))
    except yaml.YAMLError as error:
        raise UserError(f"{path} is damaged: it is not YAML") from error
    if not isinstance(config, dict) or "policy" not in config:
        raise UserError(f"{path} is damaged: it has no policy section")
    return config


def verify_step(step_folder: Path) -> TrainingInfo:
    """Refuse a checkpoint whose files do not match their checksums, and return its info.

    The shards of the weights and the optimizer are left to the code that reads them, and
    config.yaml has no checksum. In format version 1, which has no checksums, this only checks that
    training_info.json is valid.
    """
    info = read_training_info(step_folder)
    if info.format_version > 1 or (step_folder / CHECKSUMS_FILE).exists():
        refuse_damaged(damaged_files(step_folder))
    return info


def ranking_metric(config: CheckpointingConfig) -> str | None:
    """Return the name under which `metric_name` is logged, or None if it is not set.

    For example, val:accuracy is logged as validation/accuracy.
    """
    if config.metric_name is None:
        return None
    return re.sub("^val:", "validation:", config.metric_name).replace(":", "/", 1)


class CheckpointStore:
    """The store is the folder that holds one run's checkpoints.

    A checkpoint is written into tmp_step_N, and is renamed to step_N once it is complete.
    """

    def __init__(self, config: CheckpointingConfig) -> None:
        self._config = config
        self.folder = make_folder(config.checkpoint_dir, "checkpointing.checkpoint_dir")
        # One thread may publish while another discards. A half-deleted folder must not be renamed.
        self._renaming = threading.Lock()

    @contextmanager
    def locked(self) -> Iterator["CheckpointStore"]:
        """Lock the folder inside the `with` statement, or refuse at once if another run has it.

        Unfinished checkpoints are deleted on entry and on exit. The lock is released even if this
        process dies. But on a file system without flock, the lock is only a marker file, and no
        other machine can tell that its owner has died.
        """
        path = self.folder / ".lock"
        try:
            lock = FileLock(path).acquire(timeout=0)
        except Timeout as error:
            raise UserError(
                f"another run is using {self.folder}; wait for it, or set "
                "checkpointing.checkpoint_dir. If you are sure that there is no such run, a killed "
                f"one has left its lock on a file system without flock; delete {path}"
            ) from error
        with lock:
            self.discard_staging_dirs()
            try:
                yield self
            finally:
                self.discard_staging_dirs()

    def discard_staging_dirs(self) -> None:
        """Delete the checkpoints that were never finished."""
        with self._renaming:
            for unfinished in self._numbered("tmp_step_").values():
                shutil.rmtree(unfinished, ignore_errors=True)  # A dying worker may still write.

    def newest(self) -> Path | None:
        steps = self._numbered("step_")
        return steps[max(steps)] if steps else None

    def staging_dir(self, step: int) -> Path:
        """Create and return tmp_step_N, which `newest` ignores until `publish` renames it."""
        folder = self.folder / f"tmp_step_{step}"
        folder.mkdir()
        return folder

    def publish(self, step: int) -> None:
        """Flush the staged checkpoint to disk, give it its real name, and then prune.

        In that order, a power cut can neither leave half a checkpoint nor lose the last whole one.
        """
        staging_dir = self.folder / f"tmp_step_{step}"
        with self._renaming:
            flush_to_disk(*staging_dir.rglob("*"), staging_dir)
            staging_dir.rename(self.folder / f"step_{step}")
            flush_to_disk(self.folder)
            self._prune()

    def _numbered(self, prefix: str) -> dict[int, Path]:
        matches = (re.fullmatch(rf"{prefix}(\d+)", path.name) for path in self.folder.iterdir())
        return {int(match[1]): self.folder / match[0] for match in matches if match}

    def _prune(self) -> None:
        """Delete this experiment's checkpoints, except the best `keep_top_k` and the newest.

        Nothing is deleted if `keep_top_k` is None. Checkpoints that lack the ranking metric rank
        below all that have it. Of two that tie, or that both lack it, the newer is better.
        """
        if self._config.keep_top_k is None:
            return
        steps = self._numbered("step_")
        metric = ranking_metric(self._config)
        inherited = read_training_info(steps[max(steps)]).inherited_steps
        steps = {step: folder for step, folder in steps.items() if step > inherited}
        sign = 1 if self._config.keeps_highest else -1

        def merit(step: int) -> tuple[bool, float, int]:
            value = read_training_info(steps[step]).metrics.get(metric or "")
            return value is not None, sign * (value or 0), step

        for step in sorted(steps, key=merit, reverse=True)[self._config.keep_top_k :]:
            if step != max(steps):
                # The rename comes first, so a kill cannot leave half a checkpoint as step_N.
                shutil.rmtree(steps[step].rename(self.folder / f"tmp_step_{step}"))


def write_training_info(step_folder: Path, info: TrainingInfo) -> None:
    """Write training_info.json, and the checksums of that file and of most of the models'.

    Call this after the checkpoint's files are written, since a later file, such as an export in
    policy/consolidated, gets no checksum.

    The checksums leave out config.yaml, which users may edit, and the optimizer, which they may
    delete. The shards of the weights are not hashed again. Their hashes are in the weights folder's
    own checksums.json, and that file is hashed here.
    """
    (step_folder / _INFO_FILE).write_text(info.model_dump_json(indent=2))
    files = [step_folder / _INFO_FILE, *step_folder.glob(f"*/weights/{CHECKSUMS_FILE}")]
    for path in step_folder.glob("*/**/*"):
        if path.is_file() and path.relative_to(step_folder).parts[1] not in (
            "weights",
            "optimizer",
        ):
            files.append(path)
    write_checksums(step_folder, checksums_of(step_folder, files))
