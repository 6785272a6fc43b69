"""This module finds and reads the text files that users name, and creates output folders."""

import bz2
import gzip
import json
import lzma
import os
import resource
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from nemo_rl.decoding import text_stream
from nemo_rl.errors import UserError

_PACKAGE = Path(__file__).parent
# A wheel carries configs/ and examples/prompts/ inside the package; a checkout has them beside it.
BUNDLED = _PACKAGE / "_bundled" if (_PACKAGE / "_bundled").is_dir() else _PACKAGE.parent


def _open_zstandard(path: Path, mode: str) -> Any:
    import pyarrow  # It is slow to import, and every process imports this module.

    return pyarrow.CompressedInputStream(path.open(mode), "zstd")


COMPRESSIONS: dict[str, Callable[[Path, str], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstandard,
}
"""This maps the last suffix of a compressed file's name to the function that opens it."""


def expanded(name: str | Path) -> Path:
    """Replace a leading `~` or `~user` with the home folder. An unknown user is left as it is."""
    return Path(os.path.expanduser(name))


def locate(name: str | Path, folder: Path = Path()) -> Path:
    """Return `folder / name` or, if that does not exist, the package's bundled file `name`.

    Only names under `configs/` and `examples/` fall back to a bundled file. If there is no such
    file either, the result is `folder / name`.
    """
    path = folder / expanded(name)
    may_be_bundled = Path(name).parts[:1] in (("configs",), ("examples",))
    if may_be_bundled and not path.exists() and (BUNDLED / name).exists():
        return BUNDLED / name
    return path


@contextmanager
def open_text(path: Path, context: int = 30) -> Iterator[TextIO]:
    """Open a text file in any of the encodings that `nemo_rl.decoding` supports.

    The file is decompressed if its name ends in a suffix of `COMPRESSIONS`. If an error quotes
    bytes that cannot be decoded, it shows `context` more bytes on each side.
    """
    try:
        with COMPRESSIONS.get(path.suffix.lower(), open)(path, "rb") as stream:
            yield text_stream(stream, str(path), context)
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"cannot read {path}: {cause}") from error


def read_text(path: Path) -> str:
    """Return the text of a user's file, in whichever supported encoding it was saved."""
    with open_text(path) as stream:
        text = stream.read()
    if "\0" in text:
        raise UserError(f"{path} is not text, since it holds zero bytes; save it as UTF-8")
    return text


def read_json(path: Path) -> dict[str, Any]:
    """Read a model's or a checkpoint's JSON file. Programs write these, so only UTF-8 is read."""
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text: {error}; save it as UTF-8") from error
    except json.JSONDecodeError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold a JSON object")
    return content


def as_json_value(value: Any) -> Any:
    """Return a copy of `value` that holds only what JSON can, at any depth.

    A float that is not finite becomes None, and an object of an unknown type becomes its text.
    """
    return json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)


def as_json_text(value: Any, **options: Any) -> str:
    """Return `as_json_value(value)` as JSON. `options` are those of `json.dumps`."""
    try:
        return json.dumps(value, default=str, allow_nan=False, **options)
    except ValueError:  # Replacing NaN takes two more passes, and is seldom needed.
        return json.dumps(as_json_value(value), **options)


def make_folder(path: Path, key: str) -> Path:
    """Create the folder `path`, check that it is writable, and return its absolute path.

    An error names `key`, the config key that set the path.
    """
    folder = expanded(path).absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"{key}: cannot create the folder {folder}: {error.strerror}") from error
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(
            f"{key}: cannot write to the folder {folder}: {error.strerror}; name another"
        ) from error
    return folder


def allow_many_open_files() -> None:
    """Raise this process's limit on open files as far as it may. Often it starts at only 1,024."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS reports no limit, and then refuses that value.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
