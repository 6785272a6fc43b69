"""This module reads an image that a row gives as a path or as bytes. No URL is ever fetched.

It cannot move into `images/`. Format-1 checkpoints identify a row by its pickled bytes, which spell
out the module and the name of `ImageFile`.
"""

import base64
import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import unquote

import numpy as np
import PIL.Image
import PIL.ImageOps

from nemo_rl.data.formats.base import folder_of
from nemo_rl.errors import UserError
from nemo_rl.files import expanded

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
_URL = re.compile(r"\w+://")
# It begins as a JPEG, PNG, GIF or WebP file does.
_BARE_BASE64 = re.compile(r"(/9j/|iVBORw0KGgo|R0lGOD|UklGR)[A-Za-z0-9+/=\s]{32,}")
_LIKE_AN_IMAGE = re.compile(
    r"^(data:|(file|https?|s3|gs|hf)://)"
    r"|\.(jpe?g|jfif|png|webp|gif|bmp|tiff?|avif|hei[cf]|jp2|jxl|p[bgp]m|svg|dcm|pdf)$",
    re.IGNORECASE,
)


@dataclass(frozen=True, slots=True)
class ImageFile:
    """It holds no folder, so that a run can resume once its data has moved."""

    source: str | bytes
    size_on_disk: int = 0

    @classmethod
    def checked(cls, stated: Any, where: str) -> "ImageFile":
        """Quickly: only the header is read."""
        source = _source(stated, where)
        with cls(source)._opened(where) as stream:
            _open(stream)
            return cls(source, stream.seek(0, io.SEEK_END) if isinstance(source, str) else 0)

    @property
    def identity(self) -> bytes:
        return self.source.encode(errors="replace") if isinstance(self.source, str) else self.source

    def read(self, where: str) -> tuple[bytes, tuple[int, int]]:
        """The file, which is known to decode, and the width and height of its picture."""
        with self._opened(where) as stream:
            encoded = stream.read()
            return encoded, decoded(encoded).size

    @contextmanager
    def _opened(self, where: str) -> Iterator[BinaryIO]:
        name = "an image that it holds"
        try:
            if isinstance(self.source, bytes):
                yield io.BytesIO(self.source)
                return
            path = _path(self.source, where)
            name = f"the image {path}"
            if not path.is_file():
                raise FileNotFoundError("there is no such file")
            with path.open("rb") as stream:
                yield stream
        except PIL.UnidentifiedImageError as error:
            raise UserError(f"{where}: {name} is none of {', '.join(_FORMATS)}") from error
        except Exception as error:  # Each decoder fails in its own ways.
            raise UserError(f"{where}: cannot read {name}: {error}") from error


def names_an_image(text: str, where: str) -> bool:
    """Also one that cannot be read, so that its row is refused and not learnt without it."""
    text = text.strip()
    is_plain = _LIKE_AN_IMAGE.search(text) or _BARE_BASE64.fullmatch(text)
    return bool(is_plain) or os.path.isfile(_path(text, where))


def decoded(encoded: bytes) -> PIL.Image.Image:
    """Upright and in RGB. `convert` alone would clip 16 bits, and show what is transparent."""
    image = PIL.ImageOps.exif_transpose(_open(io.BytesIO(encoded)))
    if image.mode.startswith("I;16"):
        image = PIL.Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        white = PIL.Image.new("RGBA", image.size, "white")
        image = PIL.Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def _open(stream: BinaryIO) -> PIL.Image.Image:
    image = PIL.Image.open(stream, formats=_FORMATS)
    if image.mode in ("I", "F"):
        raise ValueError("its pixels are signed or of 32 bits; save it with 8 or 16, unsigned")
    return image


def _path(stated: str, where: str) -> Path:
    return expanded(folder_of(where)) / expanded(stated)


def _source(stated: Any, where: str) -> str | bytes:
    if isinstance(stated, dict):
        stated = stated.get("bytes") or stated.get("path") or stated.get("url")
    if isinstance(stated, bytes):
        return stated
    if not (isinstance(stated, str) and (stated := stated.strip())):
        raise UserError(f"{where}: an image is a path, a data: URI or the bytes of a file")
    if stated.startswith("data:") or _BARE_BASE64.fullmatch(stated):
        try:
            return base64.b64decode(stated.rpartition(",")[2])
        except ValueError as error:
            raise UserError(f"{where}: an image that it holds is not valid base64") from error
    if stated.startswith("file://"):
        return unquote(stated.removeprefix("file://"))
    if _URL.match(stated):
        raise UserError(
            f"{where}: the image {stated[:200]} is a URL, and none is fetched; download it, and "
            "give its path"
        )
    return stated
