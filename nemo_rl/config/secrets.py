"""Telling secrets from settings, and keeping them out of whatever a run writes."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO, cast

HIDDEN = "<hidden>"

_SECRET_NAME = re.compile(
    r"(^|_)(secret|password|passwd|passphrase|credentials?|authorization)(_|$)"
    r"|(token|apikey|password|(^|_)(key|auth|pat|pass|creds?))_?\d*$"
)
_ORDINARY_NAME = re.compile(
    r"(^|_)((bos|eos|pad|unk|sep|cls|mask|start|end|stop|image|per)_token|(input|output)_key)$"
)
_SWITCHES = ("", "0", "1", "true", "false")
_SHORTEST = 8  # To hide a shorter value wherever it occurs would garble ordinary text.
_URL_USER = re.compile(r"(://|\b(?:https?|s?ftp|s3):/)[^/\s]+(?=@)")  # A Path folds // into /.
_URL_QUERY = re.compile(r"(?i)([?&](?:[\w-]*(?:token|key|signature|credential)|sig)=)[^&\s'\"]+")
_ASSIGNMENT = re.compile(r"(?<![\w-])([\w-]+)['\"]?[ \t]*[=:][ \t]*")

_from_configs: set[str] = set()


def is_secret(name: object, value: object) -> bool:
    """Whether a key or an environment variable holds a secret, by its name."""
    words = str(name).strip().lower().replace("-", "_")
    named = _SECRET_NAME.search(words) and not _ORDINARY_NAME.search(words)
    return bool(named) and isinstance(value, str) and value.lower() not in _SWITCHES


def entries(tree: Any, key: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each value in nested maps and lists, with its key."""
    if isinstance(tree, dict | list):
        for name, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from entries(value, (*key, str(name)))
    else:
        yield key, tree


def remember_secrets(tree: Any) -> None:
    """Hide the secrets of a config from now on, under whatever name they turn up."""
    for key, value in entries(tree):
        name = next((part for part in reversed(key) if not part.isdecimal()), "")
        if is_secret(name, value):
            _from_configs.add(value)


def hide(text: str) -> str:
    """`text` without the secrets of the config and the environment, or a URL's credentials."""
    variables = ((name, os.getenv(name, "")) for name in os.environ)  # Other threads remove some.
    known = _from_configs | {value for name, value in variables if is_secret(name, value)}
    for secret in sorted(known, key=len, reverse=True):
        if len(secret) >= _SHORTEST:
            text = text.replace(secret, HIDDEN)
    return _URL_QUERY.sub(rf"\1{HIDDEN}", _URL_USER.sub(rf"\1{HIDDEN}", text))


def hide_assignments(text: str) -> str:
    """For text that quotes an unparsed config: a line is cut short after a secret's name."""

    def cut(line: str) -> str:
        for found in _ASSIGNMENT.finditer(line):
            start = found.end()
            if is_secret(found[1], line[start : start + _SHORTEST]):  # Enough to tell a switch.
                return line[:start] + HIDDEN
        return line

    return "\n".join(map(cut, hide(text).split("\n")))


def holds_secret(text: str) -> bool:
    """Whether unparsed config text does. A complaint about it must then quote no part of it."""
    joined = re.sub(r":\s+", ": ", text)  # A value may stand below its name.
    return hide_assignments(joined) != joined


def ends_in_secret(word: str) -> bool:
    """Whether the next word of a command line may be a secret, or the rest of one."""
    return holds_secret(f"{word}..." if word.endswith("=") else word)


def without_secrets(tree: Any, name: object = "") -> Any:
    if isinstance(tree, dict):
        return {key: without_secrets(value, key) for key, value in tree.items()}
    if isinstance(tree, list):
        return [without_secrets(value, name) for value in tree]
    if is_secret(name, tree):
        return HIDDEN
    return hide(tree) if isinstance(tree, str) else tree


class _Discreet:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(hide(text) if isinstance(text, str) else text)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def discreet_output() -> Iterator[None]:
    """Hide secrets in all that is printed, which includes what Ray relays from its actors."""
    out, err = (cast(TextIO, _Discreet(stream)) for stream in (sys.stdout, sys.stderr))
    with redirect_stdout(out), redirect_stderr(err):
        yield
