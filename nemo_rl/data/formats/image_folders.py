"""This module reads the hub's image folders, in which a `metadata` file names each row's image.

`datasets` reads this layout too, but would turn an answer such as "007" into a number.
"""

import os
import re
from pathlib import Path
from typing import Any

from nemo_rl.data.formats.base import Rows

# Pillow's own list lacks HEIC, and has formats that hold tables or video, such as HDF5 and MPEG.
_IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff"),
    *(".avif", ".heic", ".heif", ".jp2", ".pbm", ".pgm", ".ppm"),
)
_FILE_NAME_KEY = re.compile(r"(?:(.+)_)?file_name(s?)")


def is_image(file: Path | str) -> bool:
    """Return whether `file` has an image extension, ignoring case."""
    return str(file).lower().endswith(_IMAGE_SUFFIXES)


def with_images(rows: Rows, folder: Path) -> Rows:
    """Turn a `metadata` file's `file_name` columns into images, where they name image files.

    `file_name` becomes `image`, `file_names` becomes `images`, and `x_file_name` becomes `x`. The
    paths start at `folder`, and white space around a name is dropped.
    """
    for where, row in rows:
        yield where, _with_images(row, folder)


def _with_images(value: Any, folder: Path) -> Any:
    if isinstance(value, list):
        return [_with_images(entry, folder) for entry in value]
    if not isinstance(value, dict):
        return value
    fields = {}
    for key, field in value.items():
        match = _FILE_NAME_KEY.fullmatch(key)
        names = field if isinstance(field, list) else [field]
        if match and any(isinstance(name, str) and is_image(name.strip()) for name in names):
            images = [_image(str(name).strip(), folder) for name in names]
            prefix, plural = match.groups()
            fields[prefix or f"image{plural}"] = images if isinstance(field, list) else images[0]
        else:
            fields.setdefault(key, _with_images(field, folder))
    return fields


def _image(name: str, folder: Path) -> dict[str, Any]:
    """Return an image file's absolute path, in the form that `datasets` gives an image."""
    relative = os.path.normpath(name).replace("\\", "/")
    return {"bytes": None, "path": os.path.join(folder.absolute(), relative)}
