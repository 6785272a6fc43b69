"""A source's rows are read from a file, a glob, a folder or a hub data set, or are generated."""

import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
from datasets.exceptions import DatasetGenerationError
from huggingface_hub import DatasetCard, HfFileSystem, hf_hub_download
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id
from yaml import YAMLError

from nemo_rl.config.data import SourceConfig
from nemo_rl.data.formats.arrow_tables import data_set_rows
from nemo_rl.data.formats.base import LabelledRows, check_width, in_folder
from nemo_rl.data.formats.copies import without_copies
from nemo_rl.data.formats.folders import announce_unread_splits, folder_splits, glob_files
from nemo_rl.data.formats.headers import ExpectedColumns, folded
from nemo_rl.data.formats.readers import file_rows, format_of, is_metadata, unknown_format
from nemo_rl.data.sources.choices import with_choices
from nemo_rl.data.sources.larger_number import larger_number_rows
from nemo_rl.errors import UserError
from nemo_rl.files import expanded

log = logging.getLogger(__name__)


def read_rows(source: SourceConfig) -> LabelledRows:
    """Yield the label and the content of each row of a source.

    An expected column such as `Prompt` is renamed to its standard spelling, `prompt`, unless the
    row has that column too. The fields inside a nested column are not renamed.
    """
    expected = ExpectedColumns.of(source)

    @lru_cache
    def renamed(names: tuple[str, ...]) -> dict[str, str]:
        """Map each name such as `Prompt` to its standard spelling, unless the row has both."""
        standard = {name: expected.spellings.get(folded(name), name) for name in names}
        return {name: spelling for name, spelling in standard.items() if spelling not in standard}

    for where, row in _rows_as_saved(source, expected):
        if isinstance(row, dict):
            check_width(len(row), where)
            for name, standard in renamed(tuple(row)).items():
                if standard in row:
                    raise UserError(f"{where} has more than one column named {standard}")
                row[standard] = row.pop(name)
            if source.named.distractor_keys:
                row = with_choices(row, source, where)
        yield where, row


def _rows_as_saved(source: SourceConfig, expected: ExpectedColumns) -> LabelledRows:
    if source.dataset_name == "larger_number":
        if source.data_path:
            raise UserError(
                f"larger_number is generated; to read {source.data_path}, also set "
                "dataset_name=ResponseDataset"
            )
        return in_folder(larger_number_rows(source.split or "train"), Path())
    name = source.data_path or source.named.hub_name
    if name is None:
        raise UserError(f"a {source.dataset_name or 'data'} source needs a data_path")
    path = expanded(name)
    if os.path.isdir(path):
        return _folder_rows(name, source, expected)
    if os.path.isfile(path):
        what, files = "one file", [path]
    elif set(name) & set("*?["):
        what, files = "a glob", glob_files(str(path), expected)
    elif format_of(path):
        raise UserError(f"there is no data file {name}")
    else:
        return _data_set_rows(name, source, expected)
    if source.subset or source.split not in (None, "train", source.named.split):
        raise UserError(f"{name} is {what}, with no subsets or splits; set those keys to null")
    return _rows_of_files(files, expected)


def _rows_of_files(files: list[Path], expected: ExpectedColumns) -> LabelledRows:
    files = without_copies(files, expected)
    if len(files) > 1:
        log.info("Reading %d files, from %s to %s", len(files), files[0], files[-1])
    for file in files:
        yield from file_rows(file, expected)


def _folder_rows(name: str, source: SourceConfig, expected: ExpectedColumns) -> LabelledRows:
    folder = expanded(name)
    with _loading(name):
        splits = None
        if not _lists_its_files(folder):
            subset = _chosen_subset(folder, source) or ""
            if not (folder / subset).is_dir() and subset != "default":
                raise UserError(f"{name} has no folder {subset}; set subset to another, or to null")
            root = folder / subset if (folder / subset).is_dir() else folder
            splits = folder_splits(root.resolve(), expected)
        if splits is None:
            yield from _data_set_rows(name, source, expected)
            return
        readers = {key: partial(_rows_of_files, files, expected) for key, files in splits.items()}
        split = _chosen_split(splits, source)
        announce_unread_splits(splits, [split, *_split_names(split)])
        yield from _sliced_rows(readers, split)


def _lists_its_files(folder: Path) -> bool:
    """Say whether a folder configures its own splits, so that `datasets` must find its files.

    It does if its README has `configs`, or if it has a .huggingface.yaml.
    """
    readme = folder / "README.md"
    has_configs = readme.is_file() and DatasetCard.load(readme).data.get("configs")
    return bool(has_configs) or (folder / ".huggingface.yaml").is_file()


def _data_set_rows(name: str, source: SourceConfig, expected: ExpectedColumns) -> LabelledRows:
    """Read a hub data set, or a folder whose files `datasets` must find."""
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # Counting would call a non-hub server.
    folder = expanded(name)
    is_local = os.path.isdir(folder)
    subset = _chosen_subset(folder, source)
    with _loading(name):
        if not is_local:
            validate_repo_id(name)
        builder = datasets.load_dataset_builder(str(folder), subset)
        splits = {str(key): files for key, files in (builder.config.data_files or {}).items()}
        if is_local and builder.name == "imagefolder":  # Its rows are in the metadata files.
            splits = {
                key: [file for file in files if is_metadata(Path(file))] or files
                for key, files in splits.items()
            }
        split = _chosen_split(splits, source)
        files = [file for key in splits if key in _split_names(split) for file in splits[key]]
        if is_local:
            _check_letter_case(files)
            announce_unread_splits(splits, _split_names(split))
        # The hub's Parquet goes through the cache of `datasets`, which also serves offline. Plain
        # text goes there too, since the README may say how to divide it into rows.
        library_formats = {None, ".arrow", ".txt"}
        if not is_local:
            library_formats.add(".parquet")
        library_files = [file for file in files if format_of(Path(file)) in library_formats]
        if files and not library_files:
            readers = {key: partial(_downloaded_rows, splits[key], expected) for key in splits}
            yield from _sliced_rows(readers, split)
            return
        if library_files and builder.name in ("csv", "json"):  # `datasets` would read 007 as 7.
            raise unknown_format(library_files[0])
        datasets.enable_progress_bars()
        table = datasets.load_dataset(str(folder), subset, split=split)
    yield from in_folder(data_set_rows(table, f"{name} ({split})", expected), folder)


def _check_letter_case(files: list[str]) -> None:
    """Refuse a data file beside `files` that `datasets` skipped for the case of its suffix.

    `datasets` knows only suffixes in lower case.
    """
    listed = set(map(Path, files))
    for folder in {file.parent for file in listed if format_of(file)}:
        for file in sorted(set(folder.iterdir()) - listed):
            if (suffix := format_of(file)) and suffix not in file.name:
                raise UserError(f"{file} would be left out; write its suffix as {suffix}")


@contextmanager
def _loading(name: str) -> Iterator[None]:
    """Turn the errors of `datasets` and the hub into a UserError that names the data set."""
    try:
        yield
    except HFValidationError as error:
        raise UserError(f"there is no data file or folder {name}") from error
    except (DatasetGenerationError, OSError, ValueError, RuntimeError, YAMLError) as error:
        raise UserError(f"cannot load the data set {name}: {error.__cause__ or error}") from error


def _chosen_subset(folder: Path, source: SourceConfig) -> str | None:
    """Return the source's `subset`, or else the named set's default subset.

    For a local folder that has no subfolder named after that default, the default is None.
    """
    named = source.named.subset
    is_plain_copy = os.path.isdir(folder) and not os.path.isdir(folder / (named or ""))
    return source.subset or (None if is_plain_copy else named)


def _chosen_split(splits: Mapping[str, Any], source: SourceConfig) -> str:
    """Return the configured split, or the named set's default if the data has it, or `train`.

    The split `all` stands for every split of the data, joined with `+`.
    """
    default = source.named.split
    if splits and default not in splits:
        default = "train"
    split = source.split or default
    return "+".join(splits) if splits and split == "all" else split


def _split_names(split: str) -> list[str]:
    """Return the words of an expression such as `train[:10%]+test`.

    They include the names of its splits, and also numbers such as 10.
    """
    return re.findall(r"[\w.]+", split)


def _sliced_rows(readers: Mapping[str, Callable[[], LabelledRows]], split: str) -> LabelledRows:
    """Yield the rows of `split`, which is a name or a `datasets` slice like `train[:10%]+test`."""
    if split in readers:
        yield from readers[split]()
        return
    counts = {
        name: sum(1 for _ in read()) if name in _split_names(split) else 0
        for name, read in readers.items()
    }
    for part in datasets.ReadInstruction.from_spec(split).to_absolute(counts):
        yield from islice(readers[part.splitname](), part.from_, part.to)


def _downloaded_rows(locations: Iterable[str], expected: ExpectedColumns) -> LabelledRows:
    for location in locations:
        yield from file_rows(_downloaded(location), expected)


def _downloaded(location: str) -> Path:
    """Return a file's local path, downloading it first if it is on the hub."""
    if not location.startswith("hf://"):
        return Path(location)
    file: Any = HfFileSystem().resolve_path(location)

    return Path(
        hf_hub_download(
            file.repo_id, file.path_in_repo, repo_type="dataset", revision=file.revision
        )
    )
