"""This module finds the data files of a folder or a glob, and sorts a folder's files into splits.

A split is a named part of a data set, such as `train` or `test`. A glob has no splits, so its files
are all read together.

`datasets` could search a folder too, but it silently leaves files out. It reads only one format,
and once some paths name a split, it skips those that name none.
"""

import glob
import logging
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from nemo_rl.data.formats.file_filters import (
    data_files_among,
    holds_rows,
    is_ignored,
    is_never_data,
    without_text_notes,
)
from nemo_rl.data.formats.headers import ExpectedColumns
from nemo_rl.data.formats.image_folders import is_image
from nemo_rl.data.formats.readers import format_of
from nemo_rl.data.formats.split_names import Splits, check_one_image_split, named_splits
from nemo_rl.errors import UserError
from nemo_rl.files import read_json

log = logging.getLogger(__name__)


_MOST_FILES_NAMED = 10


def glob_files(pattern: str, expected: ExpectedColumns) -> list[Path]:
    """Return the data files that match the glob, or that lie below a folder that matches it.

    The pattern's suffix, such as `.jsonl`, matches in any letter case. The search below a folder
    skips subfolders whose names start with `.` or `__`.
    """
    stem, dot, suffixes = re.split(r"(\.)(?=[\w.]+$)|$", pattern, maxsplit=1)
    any_case = "".join(f"[{letter.lower()}{letter.upper()}]" for letter in suffixes)
    found: set[Path] = set()
    skipped: set[Path] = set()
    for match in map(Path, glob.iglob(f"{stem}{dot or ''}{any_case}", recursive=True)):
        found.update(_walk(match, skipped) if match.is_dir() else [match])
    _announce_skipped(skipped - found)
    files = data_files_among(sorted(found, key=str), expected)
    if not files:
        raise UserError(f"no data file matches {pattern}")
    return files


def folder_splits(folder: Path, expected: ExpectedColumns) -> Splits | None:
    """Return the files of each split, or None for a folder that `datasets` must read.

    `datasets` must read a folder in which no data file has a reader here. It must also read one
    whose only readable files are .txt files, if it holds more images than .txt files.

    A folder that `save_to_disk` wrote lists its own files. In any other folder, a file's path names
    its split, as in test.jsonl or train/a.jsonl. If no path names a split, the only split is
    `train`. If only some paths do, each file whose path names none is left out with a warning. But
    such a file is refused if it seems to hold rows, or if it and the first file with a split are
    both .txt files.
    """
    if (folder / "dataset_dict.json").is_file() or _is_saved_data_set(folder):
        return _saved_splits(folder)
    skipped: set[Path] = set()
    everything = sorted(_walk(folder, skipped), key=str)
    _announce_skipped(skipped)
    readable = [file for file in everything if format_of(file) and not is_ignored(file, expected)]
    is_all_text = all(format_of(file) == ".txt" for file in readable)
    if not readable or (is_all_text and sum(map(is_image, everything)) > len(readable)):
        return None
    files = data_files_among(everything, expected)
    splits = named_splits(folder, files)
    if not splits:
        check_one_image_split(folder, files, everything)
        return {"train": without_text_notes(files, expected)}
    named = {file for split in splits.values() for file in split}
    example = min(named)
    for file in files:
        if file in named:
            continue
        if holds_rows(file, expected) or format_of(file) == format_of(example) == ".txt":
            raise UserError(
                f"{file} has no split in its name, though {example.relative_to(folder)} beside "
                f"it does. To read every file, set data_path to '{folder}/**'. Otherwise put "
                "train, validation or test in its name, move it away, or name one file in data_path"
            )
        log.warning("Left out %s: its name says no split, and it has no expected column", file)
    return splits


def announce_unread_splits(splits: Mapping[str, Sequence[Any]], read: Collection[str]) -> None:
    """Warn of the files in the splits that are not read.

    A file may be in a split by accident: the "dev" of dev_ops.csv puts it in `validation`.
    """
    for split, files in splits.items():
        if split not in read:
            log.warning("This source does not read the split %s: %s", split, _listed(files))


def _announce_skipped(files: Collection[Path]) -> None:
    if files:
        log.warning("Left out, in a folder whose name starts with __: %s", _listed(sorted(files)))


def _listed(files: Sequence[Any]) -> str:
    named = ", ".join(map(str, files[:_MOST_FILES_NAMED]))
    more = len(files) - _MOST_FILES_NAMED
    return f"{named} and {more} more" if more > 0 else named


def _walk(folder: Path, skipped: set[Path]) -> Iterator[Path]:
    """Yield every file below a folder, following links, except in hidden and `__` folders.

    The data files in `__` folders are added to `skipped`.
    """

    def refuse(error: OSError) -> None:
        raise UserError(f"cannot read {error.filename}: {error.strerror}") from error

    seen = set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        real = os.path.realpath(parent)
        if real in seen:
            folders.clear()
            continue
        seen.add(real)
        for name in folders:
            if not name.startswith("__"):
                continue
            for file in Path(parent, name).rglob("*"):
                if format_of(file) and not is_never_data(file):
                    skipped.add(file)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__")))
        yield from (Path(parent, name) for name in names)


def _is_saved_data_set(folder: Path) -> bool:
    return (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()


def _saved_splits(folder: Path) -> Splits:
    """Return the files of a folder that `save_to_disk` wrote, without the caches beside them."""

    def files(saved: Path) -> list[Path]:
        return [saved / file["filename"] for file in read_json(saved / "state.json")["_data_files"]]

    try:
        if _is_saved_data_set(folder):
            return {"train": files(folder)}
        splits = read_json(folder / "dataset_dict.json")["splits"]
        return {split: files(folder / split) for split in splits}
    except (KeyError, TypeError) as error:
        raise UserError(f"{folder} is not as save_to_disk writes it: {error!r}") from error
