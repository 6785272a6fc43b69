"""This module turns the bytes of a file into text, in the encoding that chardet detects.

UTF-8, UTF-16, UTF-32 and Windows-1252 are supported. A file in any other encoding is usually
refused, but detection is a guess: a similar code page may be misread as Windows-1252.
"""

import codecs
import io
import logging
import re
from collections.abc import Iterator
from functools import cache, partial
from itertools import chain
from typing import IO, Any, TextIO

import chardet

from nemo_rl.errors import UserError

log = logging.getLogger(__name__)

_BLOCK_BYTES = 2**17
_UTF_16_AND_32 = ("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
_UTF_8 = ("utf-8", "utf-8-sig")
# These are candidates only so that a file in one of them is refused, not read as Windows-1252.
_OTHER_SCRIPTS = (
    *("cp1251", "cp1253", "cp1255", "cp1256", "cp874"),
    *("gb18030", "big5", "cp932", "cp949"),
)
_OTHER_LATIN = ("cp1250", "cp1254", "cp1257", "mac-roman", "cp850")
# With few accents to go by, chardet 7.8 may score another Latin code page this much too high.
_CONFIDENCE_MARGIN = 0.025
_START_BYTES = 32
_WORD = re.compile(rb"[@-\xff]+")  # A Chinese or Japanese character may end in any of these bytes.


def text_stream(stream: IO[bytes], name: str, context: int) -> TextIO:
    """Return the text of `stream`, without a leading BOM and with every line end as a newline.

    An error calls the file `name`. If it quotes bytes that cannot be decoded, it shows `context`
    more bytes on each side.
    """
    blocks = _BlockStream(_utf8_blocks(stream, name, context))
    return io.TextIOWrapper(io.BufferedReader(blocks, _BLOCK_BYTES), encoding="utf-8-sig")


class _BlockStream(io.RawIOBase):
    """This wraps an iterator of byte blocks as a file, so that `io` can split it into lines."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = filter(None, blocks)  # An empty block would look like the end of the file.
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._blocks, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size] = self._rest[:size]
        self._rest = self._rest[size:]
        return size


def _utf8_blocks(stream: IO[bytes], name: str, context: int) -> Iterator[bytes]:
    """Yield the file as UTF-8.

    ASCII says nothing about the encoding, and a large file's first accent may be far down. So
    blocks of ASCII are passed on as they are, and chardet is asked at the first block that is not
    ASCII or that may start a UTF-16 or UTF-32 file.
    """
    blocks = iter(partial(stream.read, _BLOCK_BYTES), b"")
    line = 1
    for first in blocks:
        if not first.isascii() or (line == 1 and _may_be_utf_16_or_32(first)):
            break
        line += first.count(b"\n")
        yield first
    else:
        return
    sample = first + next(blocks, b"")
    encoding = _detect_encoding(sample)
    if encoding == "cp1252":
        _announce_windows_1252(name)
    decoder = codecs.getincrementaldecoder(encoding)()
    for block in chain([sample], blocks, [b""]):
        # Windows-1252 has a letter for nearly any byte, so it would garble the rest with no error.
        if encoding == "cp1252" and (b"\0" in block or not block.decode(errors="ignore").isascii()):
            raise UserError(
                f"{name} is not UTF-8 text throughout: it mixes encodings, as when two files are "
                "joined or one is damaged; save it as UTF-8"
            )
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(encoding, "ignore").count("\n")
            near = error.object[max(error.start - context, 0) : error.end + context]
            raise UserError(
                f"{name}, line {line} is not {encoding.upper()} text near {near!r}, and its "
                "encoding is not certain; save it as UTF-8"
            ) from None
        utf8 = block if encoding == "utf-8" else text.encode()
        line += utf8.count(b"\n")
        yield utf8


def _may_be_utf_16_or_32(block: bytes) -> bool:
    """Say whether a block has a BOM of UTF-16 or UTF-32, or a zero among its first four bytes."""
    return b"\0" in block[:4] or b"\xfe" in block[:2]


@cache
def _announce_windows_1252(name: str) -> None:
    log.warning("%s is not UTF-8, and is read as Windows-1252", name)


def _detect_encoding(sample: bytes) -> str:
    """Return UTF-16, UTF-32 or Windows-1252 if chardet finds one of them, and otherwise UTF-8.

    With few accents to go by, chardet can mistake Windows-1252 for another Latin code page. So if
    its best guess is one of `_OTHER_LATIN`, the sample's words are decoded with every guess that
    scores within `_CONFIDENCE_MARGIN` of the best. If Windows-1252 gives the same text as any of
    those guesses, the result is Windows-1252.
    """
    evidence = sample if _may_be_utf_16_or_32(sample) else _distinct_words(sample)
    guesses = chardet.detect_all(
        evidence,
        ignore_threshold=True,
        include_encodings=(*_UTF_8, *_UTF_16_AND_32, "cp1252", *_OTHER_LATIN, *_OTHER_SCRIPTS),
        compat_names=False,
    )
    best = guesses[0]["encoding"]
    if best not in ("cp1252", *_OTHER_LATIN):
        return best if best and best in _UTF_16_AND_32 else "utf-8"
    # Windows-1252 is accepted if it gives the same text as any guess that is close to the best.
    threshold = guesses[0]["confidence"] - _CONFIDENCE_MARGIN
    close = [guess for guess in guesses if guess["confidence"] >= threshold]
    readings = {evidence.decode(guess["encoding"] or "cp1252", "replace") for guess in close}
    return "cp1252" if evidence.decode("cp1252", "replace") in readings else "utf-8"


def _distinct_words(sample: bytes) -> bytes:
    """Return the distinct words of the sample's first bytes and of its lines that are not ASCII.

    chardet scores all the text that it is given. Lines of pure ASCII are left out because they
    would drown the few bytes that reveal the encoding. Each word is kept once so that a symbol
    which is repeated in every line cannot decide the result. The ASCII words of the other lines
    stay, because the non-ASCII words alone would be too little to go by.
    """
    start = sample[:_START_BYTES].decode("ascii", "ignore").encode()
    if len(sample) >= 2 * _BLOCK_BYTES:  # The file goes on, so the last character may be cut.
        sample = sample.rstrip(bytes(range(128, 256)))
    lines = [start, *(line for line in sample.splitlines() if not line.isascii())]
    words = dict.fromkeys(word for line in lines for word in _WORD.findall(line))
    # Without the full stop, a final accent would pass for the start of a UTF-8 character.
    return b",".join(words) + b"."
