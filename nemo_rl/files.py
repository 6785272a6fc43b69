"""Finding and reading the text files that users name."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from nemo_rl.errors import UserError

_PACKAGE = Path(__file__).parent
# A wheel carries configs/ and examples/prompts/ inside the package; a checkout has them beside it.
BUNDLED = _PACKAGE / "_bundled" if (_PACKAGE / "_bundled").is_dir() else _PACKAGE.parent


def expanded(name: str | Path) -> Path:
    """With a leading `~` resolved, if it names a user."""
    return Path(os.path.expanduser(name))


def locate(name: str | Path, folder: Path = Path()) -> Path:
    """`name` under `folder`, or else the config or prompt file of that name that ships with us."""
    path, bundled = folder / expanded(name), BUNDLED / name
    ships = Path(name).parts[:1] in (("configs",), ("examples",))
    return bundled if ships and not path.exists() and bundled.exists() else path


@contextmanager
def open_text(path: Path, context: int = 30) -> Iterator[TextIO]:
    """An error shows the bytes that are not UTF-8, with `context` more on each side."""
    try:
        with path.open(encoding="utf-8-sig") as stream:
            yield stream
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        near = error.object[max(error.start - context, 0) : error.end + context]
        raise UserError(f"{path} is not UTF-8 text near {near!r}; save it as UTF-8") from error


def read_text(path: Path) -> str:
    with open_text(path) as stream:
        return stream.read()


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold a JSON object")
    return content


def make_folder(path: Path, key: str) -> Path:
    """Create the folder that the config key `key` names, and return its absolute path."""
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
