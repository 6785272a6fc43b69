"""Finding a source's rows: in a file, a folder, a hub data set, or a generator."""

import os
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
from datasets.exceptions import DatasetGenerationError
from huggingface_hub import HfFileSystem, hf_hub_download
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from nemo_rl.config.data import SourceConfig
from nemo_rl.data.formats import READERS, Rows, data_set_rows
from nemo_rl.data.larger_number import larger_number_rows
from nemo_rl.errors import UserError
from nemo_rl.files import expanded

_COLUMNS = ("messages", "tools", "text", "input_ids", "labels", "images", "image")


def read_rows(source: SourceConfig) -> Rows:
    """Each row as (where it is, its content). A column may be named in any letter case."""
    named = source.named
    keys = [source.input_column, source.output_column]
    keys += [named.context_key] if named.context_key else []
    wanted = {it.casefold(): it for key in (*_COLUMNS, *keys) for it in (key, key.split(".")[0])}

    @lru_cache
    def renamed(names: tuple[str, ...]) -> dict[str, str]:
        meant = {name: wanted.get(name.strip().casefold(), name) for name in names}
        return {name: it for name, it in meant.items() if it not in names}

    for where, row in _rows_as_saved(source):
        if isinstance(row, dict):
            for name, meant in renamed(tuple(row)).items():
                if meant in row:
                    raise UserError(f"{where} has more than one column named {meant}")
                row[meant] = row.pop(name)
        yield where, row


def _rows_as_saved(source: SourceConfig) -> Rows:
    if source.dataset_name == "larger_number":
        if source.data_path:
            raise UserError(
                f"larger_number is generated; to read {source.data_path}, also set "
                "dataset_name=ResponseDataset"
            )
        return larger_number_rows(source.split or "train")
    name = source.data_path or source.named.hub_name
    if name is None:
        raise UserError(f"a {source.dataset_name or 'data'} source needs a data_path")
    path = expanded(name)
    is_file = os.path.isfile(path)
    if os.path.isdir(path) or not (is_file or path.suffix.lower() in READERS):
        return _split_rows(name, source)
    if not is_file:
        raise UserError(f"there is no data file {name}")
    if path.suffix.lower() not in READERS:
        raise UserError(f"{name}: a data file's name must end in {', '.join(READERS)}")
    if source.subset or source.split not in (None, "train", source.named.split):
        raise UserError(f"{name} is one file, with no subsets or splits; set those keys to null")
    return READERS[path.suffix.lower()](path)


def _split_rows(name: str, source: SourceConfig) -> Rows:
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # It would call a server that is not the hub.
    folder, named = expanded(name), source.named
    # A local copy of a named set need not be laid out as it is on the hub.
    is_local = os.path.isdir(folder)
    is_plain_copy = is_local and not os.path.isdir(folder / (named.subset or ""))
    subset = source.subset or (None if is_plain_copy else named.subset)
    try:
        if not is_local:
            validate_repo_id(name)
        builder = datasets.load_dataset_builder(str(folder), subset)
        splits = {str(it): files for it, files in (builder.config.data_files or {}).items()}
        split = source.split or ("train" if splits and named.split not in splits else named.split)
        split = "+".join(splits) if splits and split == "all" else split
        files = [file for it in splits if it in _words(split) for file in splits[it]]
        # The hub's Parquet goes through the cache of `datasets`, which also serves offline.
        ours = READERS.keys() if is_local else READERS.keys() - {".parquet"}
        others = [file for file in files if Path(file).suffix not in ours]
        if files and not others:
            yield from _sliced_rows(splits, split)
            return
        if others and builder.name in ("csv", "json"):  # It would read 007 as 7.
            raise UserError(
                f"{others[0]}: a data file's name must end in {', '.join(READERS)}; unpack or "
                "convert it"
            )
        datasets.enable_progress_bars()
        table = datasets.load_dataset(str(folder), subset, split=split)
    except HFValidationError as error:
        raise UserError(f"there is no data file or folder {name}") from error
    except (DatasetGenerationError, OSError, ValueError, RuntimeError) as error:
        raise UserError(f"cannot load the data set {name}: {error.__cause__ or error}") from error
    yield from data_set_rows(table, f"{name} ({split})")


def _words(split: str) -> list[str]:
    return re.findall(r"[\w.]+", split)


def _sliced_rows(splits: Mapping[str, Sequence[str]], split: str) -> Rows:
    """`split` is a name, or is written as for `datasets`: `train[:10%]+test`."""

    def rows(name: str) -> Rows:
        for file in map(_downloaded, splits[name]):
            yield from READERS[file.suffix](file)

    if split in splits:
        yield from rows(split)
        return
    counts = {name: sum(1 for _ in rows(name)) if name in _words(split) else 0 for name in splits}
    for part in datasets.ReadInstruction.from_spec(split).to_absolute(counts):
        yield from islice(rows(part.splitname), part.from_, part.to)


def _downloaded(location: str) -> Path:
    if not location.startswith("hf://"):
        return Path(location)
    file: Any = HfFileSystem().resolve_path(location)
    name, revision = file.path_in_repo, file.revision
    return Path(hf_hub_download(file.repo_id, name, repo_type="dataset", revision=revision))
