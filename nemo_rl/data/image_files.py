"""This module reads an image that a row gives as a path or as bytes. No URL is ever fetched.

Do not move this module into `images/`, or rename `ImageFile`. Format-1 checkpoints recognize a row
by its pickled bytes, which contain the names of both the module and the class.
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

from nemo_rl.data.formats.base import RowLabel
from nemo_rl.data.formats.image_folders import is_image
from nemo_rl.errors import UserError
from nemo_rl.files import expanded

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
_URL = re.compile(r"\w+://")
# This matches base64 that begins as a JPEG, PNG, GIF or WebP file does.
_BARE_BASE64 = re.compile(r"(/9j/|iVBORw0KGgo|R0lGOD|UklGR)[A-Za-z0-9+/=\s]{32,}")
_URI_PREFIXES = ("data:", "file://", "http://", "https://", "s3://", "gs://", "hf://")
# A column of images may name these too, though in a data folder they do not count as images.
_OTHER_PICTURE_SUFFIXES = (".jxl", ".svg", ".dcm", ".pdf")


@dataclass(frozen=True, slots=True)
class ImageFile:
    """This is one image of a checked row: either the path of its file, or the file's bytes.

    A relative path is kept without the row's folder, so that a run can resume after its data has
    moved. The `file_name` columns of a `metadata` file arrive here as absolute paths.
    """

    path_or_bytes: str | bytes
    size_on_disk: int = 0
    """This is the size of the named file, or 0 if the row holds the bytes."""

    @classmethod
    def checked(cls, raw: Any, where: RowLabel) -> "ImageFile":
        """Return the image that `raw`, a field of a row, names or holds. Check only its header."""
        path_or_bytes = _path_or_bytes(raw, where)
        with cls(path_or_bytes)._opened(where) as stream:
            _open(stream)
            return cls(
                path_or_bytes, stream.seek(0, io.SEEK_END) if isinstance(path_or_bytes, str) else 0
            )

    @property
    def identity(self) -> bytes:
        """This is the path or the bytes. A validation split compares rows' images by it."""
        return (
            self.path_or_bytes.encode(errors="replace")
            if isinstance(self.path_or_bytes, str)
            else self.path_or_bytes
        )

    def read(self, where: RowLabel) -> tuple[bytes, tuple[int, int]]:
        """Check that the file decodes, and return its bytes and its upright (width, height)."""
        with self._opened(where) as stream:
            encoded = stream.read()
            return encoded, decode_image(encoded).size

    @contextmanager
    def _opened(self, where: RowLabel) -> Iterator[BinaryIO]:
        """Open the image, and turn any error, also in the `with` body, into a UserError."""
        name = "an image that it holds"
        try:
            if isinstance(self.path_or_bytes, bytes):
                yield io.BytesIO(self.path_or_bytes)
                return
            path = _resolve_path(self.path_or_bytes, where)
            name = f"the image {path}"
            if not path.is_file():
                raise FileNotFoundError("there is no such file")
            with path.open("rb") as stream:
                yield stream
        except PIL.UnidentifiedImageError as error:
            raise UserError(f"{where}: {name} is none of {', '.join(_FORMATS)}") from error
        except Exception as error:  # Each decoder fails in its own ways.
            raise UserError(f"{where}: cannot read {name}: {error}") from error


def names_an_image(text: str, where: RowLabel) -> bool:
    """Say whether a cell's text is meant as an image: a URL, base64, or a file's name.

    A name counts if it has a picture's suffix, or if the file exists. The image need not be
    readable, so that a row with a broken image is refused, rather than trained on without the
    image.
    """
    text = text.strip()
    lowered = text.lower()
    return (
        lowered.startswith(_URI_PREFIXES)
        or is_image(text)
        or lowered.endswith(_OTHER_PICTURE_SUFFIXES)
        or _BARE_BASE64.fullmatch(text) is not None
        or os.path.isfile(_resolve_path(text, where))
    )


def decode_image(encoded: bytes) -> PIL.Image.Image:
    """Decode an image file, and turn it upright and into RGB on a white background.

    Pillow's `convert` alone would clip 16-bit pixels, and reveal the colors of transparent ones.
    """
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


def _resolve_path(path: str, where: RowLabel) -> Path:
    return where.folder / expanded(path)


def _path_or_bytes(raw: Any, where: str) -> str | bytes:
    """Return the path or the bytes from any form in which a row may give an image."""
    if isinstance(raw, dict):
        raw = raw.get("bytes") or raw.get("path") or raw.get("url")
    if isinstance(raw, bytes):
        return raw
    if not (isinstance(raw, str) and raw.strip()):
        raise UserError(f"{where}: an image is a path, a data: URI or the bytes of a file")
    text = raw.strip()
    if text.startswith("data:") or _BARE_BASE64.fullmatch(text):
        try:
            return base64.b64decode(text.rpartition(",")[2])
        except ValueError as error:
            raise UserError(f"{where}: an image that it holds is not valid base64") from error
    if text.startswith("file://"):
        return unquote(text.removeprefix("file://"))
    if _URL.match(text):
        raise UserError(
            f"{where}: the image {text[:200]} is a URL, and none is fetched; download it, and "
            "give its path"
        )
    return text
