"""The hub's layout for a folder of images: a `metadata` file names each row's in `file_name`.

`datasets` reads this layout too, but would turn an answer such as "007" into a number.
"""

import os
import re
from pathlib import Path
from typing import Any

from nemo_rl.data.formats.base import Rows

_IMAGE_SUFFIX = re.compile(r"(?i)\.(jpe?g|jfif|png|webp|gif|bmp|tiff?|avif|hei[cf]|jp2|p[bgp]m)$")
_FILE_NAME_KEY = re.compile(r"(?:(.+)_)?file_name(s?)")


def is_image(file: Path | str) -> bool:
    return bool(_IMAGE_SUFFIX.search(str(file)))


def with_images(rows: Rows, folder: Path) -> Rows:
    """Turn `file_name` into `image`, `file_names` into `images` and `x_file_name` into `x`."""
    for where, row in rows:
        yield where, _with_images(row, folder)


def _with_images(value: Any, folder: Path) -> Any:
    if isinstance(value, list):
        return [_with_images(entry, folder) for entry in value]
    if not isinstance(value, dict):
        return value
    fields = {}
    for key, stated in value.items():
        match = _FILE_NAME_KEY.fullmatch(key)
        names = stated if isinstance(stated, list) else [stated]
        if match and any(isinstance(name, str) and is_image(name) for name in names):
            images = [_image(str(name), folder) for name in names]
            fields[match[1] or f"image{match[2]}"] = images if names is stated else images[0]
        else:
            fields.setdefault(key, _with_images(stated, folder))
    return fields


def _image(name: str, folder: Path) -> dict[str, Any]:
    relative = os.path.normpath(name).replace("\\", "/")
    return {"bytes": None, "path": os.path.join(folder.absolute(), relative)}
