"""This module tells a file's split from its path, by the hub's keywords such as train or dev."""

import re
from collections import defaultdict
from fnmatch import fnmatchcase
from itertools import product
from pathlib import Path

from datasets.data_files import NON_WORDS_CHARS, SPLIT_KEYWORDS

from nemo_rl.data.formats.image_folders import is_image
from nemo_rl.data.formats.readers import is_metadata
from nemo_rl.errors import UserError

Splits = dict[str, list[Path]]
"""This maps the name of a split to its files, in the order in which they are read."""

_SHARD = re.compile(r"data/(\w+(?:\.\w+)*)-\d{5}-of-\d{5}[^/]*")
_GAP = f"[{NON_WORDS_CHARS}]"
# `datasets` reads the files of a split in the order of these patterns, and so do we.
_IN_FOLDER_NAME = ("{}", f"{{}}{_GAP}*", f"*{_GAP}{{}}", f"*{_GAP}{{}}{_GAP}*")
_IN_FILE_NAME = (f"{{}}{_GAP}*", f"*{_GAP}{{}}{_GAP}*")


def named_splits(folder: Path, files: list[Path]) -> Splits:
    """Sort files into splits by their paths, leaving out those whose path names no split.

    Folder names outrank the file's name, so train/test.jsonl is in `train`. A file is refused if
    its folders name two splits, or if they name none and its own name names two, as
    train_test.jsonl does. A split is refused if its files use two naming schemes, as train.jsonl
    and train/a.jsonl do.
    """
    prioritized: dict[str, list[tuple[int, str]]] = defaultdict(list)
    schemes: dict[str, tuple[str, Path]] = {}
    for file in files:
        scheme, found = _splits_in_name(file.relative_to(folder))
        if len(found) > 1:
            raise UserError(
                f"the name of {file} says more than one split: {' and '.join(found)}. Rename it, "
                f"or set data_path to '{folder}/**' to read every file"
            )
        for split, priority in found.items():
            prioritized[split].append((priority, str(file)))
            first_scheme, first = schemes.setdefault(split, (scheme, file))
            if scheme != first_scheme:  # As train.jsonl beside the shards that were made of it.
                raise UserError(
                    f"{first} and {file} are each laid out as the split {split}, so one may be a "
                    f"copy. Move it away, or set data_path to '{folder}/**' to read every file"
                )
    usual = [str(split) for split in SPLIT_KEYWORDS if str(split) in prioritized]
    order = [*usual, *sorted(prioritized.keys() - set(usual))]
    return {split: [Path(file) for _, file in sorted(prioritized[split])] for split in order}


def _splits_in_name(path: Path) -> tuple[str, dict[str, int]]:
    """Return a path's naming scheme ("shard", "folder" or "file"), and the splits that it names.

    Examples of the three are data/train-00000-of-00002.parquet, train/a.jsonl and train.jsonl. The
    schemes are tried in that order, and only the first that names a split counts. If none does, the
    scheme is empty. Each split comes with the index of the first pattern that matched, which orders
    its files.
    """
    if shard := _SHARD.fullmatch(path.as_posix()):
        return "shard", {shard[1]: 0}
    *folders, name = (part.lower() for part in path.parts)
    schemes = (("folder", folders, _IN_FOLDER_NAME), ("file", [name], _IN_FILE_NAME))
    for scheme, names, patterns in schemes:
        found: dict[str, int] = {}
        for split, keywords in SPLIT_KEYWORDS.items():
            for priority, (keyword, pattern) in enumerate(product(keywords, patterns)):
                if any(fnmatchcase(part, pattern.format(keyword)) for part in names):
                    found.setdefault(str(split), priority)
        if found:
            return scheme, found
    return "", {}


def check_one_image_split(folder: Path, files: list[Path], everything: list[Path]) -> None:
    """Refuse a `metadata` file that is in no split, if the image folders name several splits.

    The images of every split would otherwise be trained on.
    """
    metadata = [file for file in files if is_metadata(file)]
    if not metadata:
        return
    splits: set[str] = set()
    for parent in {file.parent.relative_to(folder) for file in everything if is_image(file)}:
        _, found = _splits_in_name(parent / "image")
        splits.update(found)
    if len(splits) > 1:
        raise UserError(
            f"{metadata[0]} serves the image folders of {' and '.join(sorted(splits))}. Give "
            "each folder a metadata file of its own, or name this one in data_path to read all"
        )
