"""These filters tell a folder's data files from its READMEs, settings, code and notes."""

import json
import logging
import re
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

from datasets.data_files import FILES_TO_IGNORE

from nemo_rl.data.formats import base
from nemo_rl.data.formats.headers import ExpectedColumns
from nemo_rl.data.formats.image_folders import is_image
from nemo_rl.data.formats.readers import READERS, file_rows, format_of
from nemo_rl.data.formats.text_files import holds_table
from nemo_rl.errors import UserError
from nemo_rl.files import COMPRESSIONS, read_text

log = logging.getLogger(__name__)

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


def is_never_data(file: Path) -> bool:
    """Say whether a file's name marks it as hidden, or as a cache or marker of another program."""
    return bool(_NOT_DATA.fullmatch(file.name))


def is_ignored(file: Path, expected: ExpectedColumns) -> bool:
    """Say whether to skip a file because of its name.

    Hidden files, and the caches and markers of other programs, are skipped. A file with a name such
    as readme.txt or config.json is skipped unless `holds_rows` finds rows in it.
    """
    if file.name not in FILES_TO_IGNORE and not _SELDOM_DATA.fullmatch(file.name):
        return is_never_data(file)
    try:
        return not holds_rows(file, expected)
    except UserError as error:
        log.warning("Left out %s: it is seldom data, and cannot be read. %s", file, error)
        return True


def data_files_among(files: Iterable[Path], expected: ExpectedColumns) -> list[Path]:
    """Return the files that may hold rows.

    Tables and archives that have no reader here, such as .xls or .zip files, are included, so that
    they can be refused and are not silently skipped.
    """
    kept, unknown = [], []
    for file in files:
        suffixes = [suffix.lower() for suffix in file.suffixes]
        if is_ignored(file, expected) or is_image(file) or file.suffix.lower() in _OTHER_SUFFIXES:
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
    """Say whether a .json file is one object with no expected column, as stats.json is."""
    if file.suffix.lower() != ".json" or not file.is_file():
        return False
    try:
        if file.stat().st_size >= base.MAX_ROW_BYTES:
            return False
        content = json.loads(read_text(file))
    except (ValueError, RecursionError):
        return False
    return isinstance(content, dict) and not _has_columns(content, expected)


def _has_columns(content: Any, expected: ExpectedColumns) -> bool:
    """Say whether a JSON object, or the first entry of a list in it, has an expected column."""
    if not isinstance(content, dict):
        return False
    inner = [value[0] for value in content.values() if isinstance(value, list) and value]
    return any(isinstance(row, dict) and expected.among(row) for row in (content, *inner))


def holds_rows(file: Path, expected: ExpectedColumns) -> bool:
    """Say whether a file seems to hold rows, because its first row has an expected column.

    A table that has no reader here, such as an .xls file, is assumed to hold rows. A .txt file
    counts only if `holds_table` finds a header in it.
    """
    if format_of(file) is None:  # An archive does not count, since it likely holds images.
        return bool(_TABLE_SUFFIXES.intersection(suffix.lower() for suffix in file.suffixes))
    if format_of(file) == ".txt":
        return holds_table(file, expected)
    return any(_has_columns(row, expected) for _, row in islice(file_rows(file, expected), 1))


def without_text_notes(files: list[Path], expected: ExpectedColumns) -> list[Path]:
    """Leave out the .txt files that are not tables, such as prompt files.

    If those .txt files are more than half of `files`, they are taken to be the data, and every file
    is kept.
    """
    notes = [
        file for file in files if format_of(file) == ".txt" and not holds_table(file, expected)
    ]
    if not notes or 2 * len(notes) > len(files):
        return files
    for file in notes:
        log.warning("Left out %s: it is plain text among tables; make it a source to read it", file)
    return sorted(set(files) - set(notes), key=str)
