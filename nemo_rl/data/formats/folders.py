"""Finding the data files of a folder or a glob, and the split that each belongs to.

The names of splits are those of the Hugging Face hub. `datasets` would find the files too, but it
leaves out, without a word, those of another format or with a name that says no split.
"""

import glob
import json
import logging
import os
import re
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import islice, product
from pathlib import Path
from typing import Any

import numpy as np
from datasets.data_files import FILES_TO_IGNORE, NON_WORDS_CHARS, SPLIT_KEYWORDS

from nemo_rl.data.formats import base
from nemo_rl.data.formats.headers import ExpectedColumns, folded
from nemo_rl.data.formats.image_folders import is_image
from nemo_rl.data.formats.readers import READERS, file_rows, format_of, unknown_format
from nemo_rl.data.formats.text_files import holds_table
from nemo_rl.errors import UserError
from nemo_rl.files import COMPRESSIONS, read_json, read_text

log = logging.getLogger(__name__)

Splits = dict[str, list[Path]]

_TABLE_SUFFIXES = {*READERS, ".xls", ".xlsm", ".xlsb", ".ods", ".numbers", ".orc", ".avro", ".pq"}
_ARCHIVE_SUFFIXES = {*COMPRESSIONS, ".zip", ".tar", ".tgz", ".7z", ".rar", ".lz4", ".zstd"}
_OTHER_SUFFIXES = {".md", ".rst", ".py", ".pyc", ".ipynb", ".sh", ".yaml", ".yml", ".toml", ".lock"}
_SELDOM_DATA = re.compile(
    r"(readme|licen[cs]e|notice|changelog|citation|requirements)(\.txt)?|state\.json", re.IGNORECASE
)
_NOT_DATA = re.compile(
    r"cache-\w+\.arrow"  # `datasets` leaves these beside what it saves.
    r"|_success|_(common_)?metadata|thumbs\.db|desktop\.ini|~\$.*|\..*",
    re.IGNORECASE,
)
_MOST_FILES_NAMED = 10
_SHARD = re.compile(r"data/(\w+(?:\.\w+)*)-\d{5}-of-\d{5}[^/]*")
_GAP = f"[{NON_WORDS_CHARS}]"
# `datasets` reads the files of a split in the order of these patterns, and so do we.
_IN_FOLDER_NAME = ("{}", f"{{}}{_GAP}*", f"*{_GAP}{{}}", f"*{_GAP}{{}}{_GAP}*")
_IN_FILE_NAME = (f"{{}}{_GAP}*", f"*{_GAP}{{}}{_GAP}*")


def glob_files(pattern: str, expected: ExpectedColumns) -> list[Path]:
    """Return the data files that match, or lie in a folder that does. A suffix matches any case."""
    stem, dot, suffixes = re.split(r"(\.)(?=[\w.]+$)|$", pattern, maxsplit=1)
    any_case = "".join(f"[{letter.lower()}{letter.upper()}]" for letter in suffixes)
    found: set[Path] = set()
    skipped: set[Path] = set()
    for match in map(Path, glob.iglob(f"{stem}{dot or ''}{any_case}", recursive=True)):
        found.update(_walk(match, skipped) if match.is_dir() else [match])
    _announce_skipped(skipped - found)
    files = _data_files(sorted(found, key=str), expected)
    if not files:
        raise UserError(f"no data file matches {pattern}")
    return files


def folder_splits(folder: Path, expected: ExpectedColumns) -> Splits | None:
    """Return the files of each split, or None for a folder that `datasets` must read.

    That is one of formats that we have no reader for, or of images with a stray text file.
    """
    if (folder / "dataset_dict.json").is_file() or _is_saved_data_set(folder):
        return _saved_splits(folder)
    skipped: set[Path] = set()
    everything = sorted(_walk(folder, skipped), key=str)
    _announce_skipped(skipped)
    readable = [file for file in everything if format_of(file) and not _is_ignored(file, expected)]
    is_all_text = all(format_of(file) == ".txt" for file in readable)
    if not readable or (is_all_text and sum(map(is_image, everything)) > len(readable)):
        return None
    files = _data_files(everything, expected)
    splits = _named_splits(folder, files)
    if not splits:
        _check_one_image_split(folder, files, everything)
        return {"train": _without_text_notes(files, expected)}
    named = {file for split in splits.values() for file in split}
    example = min(named)
    for file in files:
        if file in named:
            continue
        if _holds_rows(file, expected) or format_of(file) == format_of(example) == ".txt":
            raise UserError(
                f"{file} has no split in its name, though {example.relative_to(folder)} beside "
                f"it does. To read every file, set data_path to '{folder}/**'. Otherwise put "
                "train, validation or test in its name, move it away, or name one file in data_path"
            )
        log.warning("Left out %s: its name says no split, and it has no expected column", file)
    return splits


def without_copies(files: list[Path], expected: ExpectedColumns) -> list[Path]:
    """Keep one of the files that hold the same rows in several formats, as a.csv and a.jsonl."""
    by_stem = defaultdict(list)
    for file in files:
        suffix = format_of(file)
        if suffix is None:
            raise unknown_format(file)
        by_stem[file.parent, file.name[: file.name.lower().rindex(suffix)]].append(file)
    copies = set()
    for group in by_stem.values():
        kept, *others = sorted(group, key=lambda file: list(READERS).index(format_of(file) or ""))
        for other in others:
            ours, theirs = (array("q", _row_hashes(file, expected)) for file in (kept, other))
            if ours == theirs:
                log.warning("Left out %s: it holds the same rows as %s", other, kept.name)
                copies.add(other)
            elif np.isin(ours, theirs).any():
                raise UserError(
                    f"{kept} and {other.name} share a name and some rows, so one may be an "
                    "outdated copy. Move it away, or rename it to read both"
                )
    return [file for file in files if file not in copies]


def _row_hashes(file: Path, expected: ExpectedColumns) -> Iterator[int]:
    """Hash what is read of each row, as text, since a CSV file holds nothing else."""
    for _, row in file_rows(file, expected):
        cells = row.items() if isinstance(row, dict) else ()
        read = [(folded(name), str(cell)) for name, cell in cells if cell not in (None, "")]
        yield hash(frozenset(pair for pair in read if pair[0] in expected.spellings))


def announce_unread_splits(splits: Mapping[str, Sequence[Any]], read: Collection[str]) -> None:
    """Name the files of the other splits, since a name such as dev_ops.csv says one by chance."""
    for split, files in splits.items():
        if split not in read:
            log.warning("This source does not read the split %s: %s", split, _listed(files))


def _announce_skipped(files: Collection[Path]) -> None:
    if files:
        log.warning("Left out, in a folder whose name starts with __: %s", _listed(sorted(files)))


def _listed(files: Sequence[Any]) -> str:
    named, more = ", ".join(map(str, files[:_MOST_FILES_NAMED])), len(files) - _MOST_FILES_NAMED
    return f"{named} and {more} more" if more > 0 else named


def _walk(folder: Path, skipped: set[Path]) -> Iterator[Path]:
    """Yield every file below a folder, through links, but for those in hidden and `__` folders.

    The data files in `__` folders are added to `skipped`.
    """

    def refuse(error: OSError) -> None:
        raise UserError(f"cannot read {error.filename}: {error.strerror}") from error

    seen = set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        for name in folders:
            for file in Path(parent, name).rglob("*") if name.startswith("__") else ():
                if format_of(file) and not _NOT_DATA.fullmatch(file.name):
                    skipped.add(file)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__")))
        yield from (Path(parent, name) for name in names)


def _is_ignored(file: Path, expected: ExpectedColumns) -> bool:
    """Whether a file's name says that it is no data, and its content does not say otherwise."""
    if file.name not in FILES_TO_IGNORE and not _SELDOM_DATA.fullmatch(file.name):
        return bool(_NOT_DATA.fullmatch(file.name))
    try:
        return not _holds_rows(file, expected)
    except UserError as error:
        log.warning("Left out %s: it is seldom data, and cannot be read. %s", file, error)
        return True


def _data_files(files: Iterable[Path], expected: ExpectedColumns) -> list[Path]:
    """Keep the files that may hold rows, including those that must be converted first."""
    kept, unknown = [], []
    for file in files:
        suffixes = [suffix.lower() for suffix in file.suffixes]
        if _is_ignored(file, expected) or is_image(file) or file.suffix.lower() in _OTHER_SUFFIXES:
            continue
        if _is_settings(file, expected):
            log.warning("Left out %s: it is one JSON object, with no expected column", file)
        elif (_TABLE_SUFFIXES | _ARCHIVE_SUFFIXES).intersection(suffixes):
            kept.append(file)
        else:
            unknown.append(file)
    if unknown:
        log.warning("Left out %d file(s) of no known format, such as %s", len(unknown), unknown[0])
    return kept


def _is_settings(file: Path, expected: ExpectedColumns) -> bool:
    """Whether this is a file such as stats.json, which holds neither a row nor a list of rows."""
    if file.suffix.lower() != ".json" or not file.is_file():
        return False
    try:
        content = file.stat().st_size < base.MAX_ROW_BYTES and json.loads(read_text(file))
    except (ValueError, RecursionError):
        return False
    return isinstance(content, dict) and not _has_columns(content, expected)


def _has_columns(content: Any, expected: ExpectedColumns) -> bool:
    """Whether a row, or the first row of a list in it, has an expected column."""
    if not isinstance(content, dict):
        return False
    inner = [value[0] for value in content.values() if isinstance(value, list) and value]
    return any(isinstance(row, dict) and expected.among(row) for row in (content, *inner))


def _holds_rows(file: Path, expected: ExpectedColumns) -> bool:
    if format_of(file) is None:  # An archive here is likely to be of images.
        return bool(_TABLE_SUFFIXES.intersection(suffix.lower() for suffix in file.suffixes))
    if format_of(file) == ".txt":
        return holds_table(file, expected)
    return any(_has_columns(row, expected) for _, row in islice(file_rows(file, expected), 1))


def _without_text_notes(files: list[Path], expected: ExpectedColumns) -> list[Path]:
    """Leave out plain text beside tables, such as a prompt file, unless most files are text."""
    notes = [
        file for file in files if format_of(file) == ".txt" and not holds_table(file, expected)
    ]
    if not notes or 2 * len(notes) > len(files):
        return files
    for file in notes:
        log.warning("Left out %s: it is plain text among tables; make it a source to read it", file)
    return sorted(set(files) - set(notes), key=str)


def _check_one_image_split(folder: Path, files: list[Path], everything: list[Path]) -> None:
    """Refuse one `metadata` file for the images of several splits, as all would be trained on."""
    if metadata := [file for file in files if file.stem == "metadata"]:
        parents = {file.parent.relative_to(folder) for file in everything if is_image(file)}
        splits = {split for parent in parents for split in _splits_in_name(parent / "image")[1]}
        if len(splits) > 1:
            raise UserError(
                f"{metadata[0]} serves the image folders of {' and '.join(sorted(splits))}. Give "
                "each folder a metadata file of its own, or name this one in data_path to read all"
            )


def _named_splits(folder: Path, files: list[Path]) -> Splits:
    """Sort files into splits by their names. Those whose names say none are left out."""
    ranked: dict[str, list[tuple[int, str]]] = defaultdict(list)
    ways: dict[str, tuple[str, Path]] = {}
    for file in files:
        way, found = _splits_in_name(file.relative_to(folder))
        if len(found) > 1:
            raise UserError(
                f"the name of {file} says more than one split: {' and '.join(found)}. Rename it, "
                f"or set data_path to '{folder}/**' to read every file"
            )
        for split, rank in found.items():
            ranked[split].append((rank, str(file)))
            first_way, first = ways.setdefault(split, (way, file))
            if way != first_way:  # As train.jsonl beside the shards that were made of it.
                raise UserError(
                    f"{first} and {file} are each laid out as the split {split}, so one may be a "
                    f"copy. Move it away, or set data_path to '{folder}/**' to read every file"
                )
    usual = [str(split) for split in SPLIT_KEYWORDS if str(split) in ranked]
    order = [*usual, *sorted(ranked.keys() - set(usual))]
    return {split: [Path(file) for _, file in sorted(ranked[split])] for split in order}


def _splits_in_name(path: Path) -> tuple[str, dict[str, int]]:
    """Return how a path names splits, and each split with the rank of the pattern that found it."""
    if shard := _SHARD.fullmatch(path.as_posix()):
        return "shard", {shard[1]: 0}
    *folders, name = (part.lower() for part in path.parts)
    ways = (("folder", folders, _IN_FOLDER_NAME), ("file", [name], _IN_FILE_NAME))
    for way, names, patterns in ways:
        found: dict[str, int] = {}
        for split, keywords in SPLIT_KEYWORDS.items():
            for rank, (keyword, pattern) in enumerate(product(keywords, patterns)):
                if any(fnmatchcase(part, pattern.format(keyword)) for part in names):
                    found.setdefault(str(split), rank)
        if found:
            return way, found
    return "", {}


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
