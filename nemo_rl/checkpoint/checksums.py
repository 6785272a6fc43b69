"""This module checksums a checkpoint's files, so that damage is found before they are used.

A folder's `checksums.json` maps relative paths to XXH3-128 hashes. Each folder of shards has its
own `checksums.json`, whose hashes the ranks compute and check in parallel.
"""

import hashlib
import io
import json
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import xxhash
from torch.distributed.checkpoint import FileSystemReader

from nemo_rl.errors import UserError
from nemo_rl.files import read_json

CHECKSUMS_FILE = "checksums.json"
_THREADS = 8


def checksums_of(folder: Path, files: Iterable[Path]) -> dict[str, str]:
    """Return the checksum of each of `files`, under its path relative to `folder`."""
    return {file.relative_to(folder).as_posix(): _checksum(file) for file in sorted(files)}


def write_checksums(folder: Path, checksums: Mapping[str, str]) -> None:
    (folder / CHECKSUMS_FILE).write_text(json.dumps(checksums, indent=2))


def damaged_files(folder: Path, rank: int = 0, world_size: int = 1) -> list[Path]:
    """Return the files listed in the folder's `checksums.json` that are missing or have changed.

    The files are divided among `world_size` ranks, and only those of `rank` are checked.
    """
    checks = {
        folder / name: partial(_has_checksum, checksum)
        for name, checksum in read_json(folder / CHECKSUMS_FILE).items()
    }
    return _failing(checks, rank, world_size)


def damaged_shards(folder: Path, rank: int = 0, world_size: int = 1) -> list[Path]:
    """Return the `damaged_files` of a folder that torch.distributed.checkpoint wrote.

    Checkpoints of format version 1 have no `checksums.json`. There we use the fact that each tensor
    in a shard is a zip archive with a CRC, which torch writes but does not check. If such a
    folder's `.metadata` cannot be read, the result on every rank is just `.metadata`, since the
    shards cannot be checked without it.
    """
    if (folder / CHECKSUMS_FILE).exists():
        return damaged_files(folder, rank, world_size)

    archives = defaultdict(list)
    try:
        for archive in FileSystemReader(folder).read_metadata().storage_data.values():
            archives[folder / archive.relative_path].append(archive)
    except Exception:  # A damaged pickle may fail in any way.
        return [folder / ".metadata"]
    checks = {file: partial(_has_intact_archives, inside) for file, inside in archives.items()}
    return _failing(checks, rank, world_size)


def refuse_damaged(files: list[Path]) -> None:
    """Raise a UserError that names the first of the damaged `files`, if there are any."""
    if files:
        others = f" (and {len(files) - 1} more)" if len(files) > 1 else ""
        raise UserError(
            f"cannot use {files[0].parent}, which may be damaged: {files[0].name}{others} is "
            "missing, or does not match the checksum that was saved with it. Restore it from a "
            "copy, or move this checkpoint away to use an earlier one"
        )


def _failing(
    checks: Mapping[Path, Callable[[Path], bool]], rank: int, world_size: int
) -> list[Path]:
    """Run this rank's part of `checks`, and return the files that are missing or fail."""

    def passes(file: Path) -> bool:
        try:
            return file.is_file() and checks[file](file)
        except OSError as error:
            raise UserError(f"cannot read {file}: {error.strerror}") from error

    files = sorted(checks)[rank::world_size]
    with ThreadPoolExecutor(_THREADS) as pool:
        return [file for file, ok in zip(files, pool.map(passes, files), strict=True) if not ok]


def _checksum(file: Path) -> str:
    algorithm: Any = xxhash.xxh3_128
    with file.open("rb") as stream:
        return str(hashlib.file_digest(stream, algorithm).hexdigest())


def _has_checksum(checksum: str, file: Path) -> bool:
    return _checksum(file) == checksum


def _has_intact_archives(archives: list[Any], file: Path) -> bool:
    with file.open("rb") as stream:
        for archive in archives:
            stream.seek(archive.offset)
            content = io.BytesIO(stream.read(archive.length))
            try:
                if zipfile.ZipFile(content).testzip():
                    return False
            except Exception:  # A damaged header may fail in any way.
                return False
    return True
