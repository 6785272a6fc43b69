"""Keeping secrets out of whatever a run writes. docs/guides/faults.md states the rules.

A value of the config is hidden where it stands because of its name, its place or its origin. A
value that is long enough to be recognized is also hidden in any other text.
"""

import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, NamedTuple, TextIO, cast

from nemo_rl.secret_names import is_secret, is_switch, is_tuning_variable

HIDDEN = "<hidden>"

Key = tuple[str, ...]

_SHORTEST = 8  # To hide a shorter value wherever it occurs would garble ordinary text.
# Nor is a number, a plain word or a value with one of the node's `$NAME`s hidden in other text,
# unless its name says that it is a secret.
_ORDINARY_VALUE = re.compile(r"^([-+.\de]+|[a-z]{1,10})$|(^|[/:= ])\$\{?[A-Z_]")
_WORKING_FOLDERS = ("PWD", "OLDPWD")  # The shell's. Anywhere else, `pwd` is a password.
_SCHEME = r"(://|\b(?:https?|s?ftp|s3):/)"  # A Path folds // into /.
# Each pattern's first group is kept, and the rest is hidden.
_CREDENTIALS_IN_TEXT = (
    # A URL's password with a `/` in it. A colon and digits before a `/` are a port.
    re.compile(_SCHEME + r"[\w.%+-]+:(?!\d+[/?#])[^\s'\"@/]{0,200}/[^\s'\"@]{0,200}(?=@)"),
    re.compile(_SCHEME + r"[^/\s]+(?=@)"),
    # A parameter of a URL or of a connection string.
    re.compile(
        r"(?i)([?&;](?:[\w-]*(?:token|key|signature|credential|secret|password)|sig|pwd|auth)=)"
        r"[^&\s'\"]+"
    ),
    # An option of a command line, or a password among settings that spaces part.
    re.compile(
        r"(?i)((?<![\w-])--[\w-]{0,40}(?:token|api-?key|secret|password)[= ]"
        r"|(?<![\w.-])(?:password|passwd|pwd)=)(?!<hidden>)[^\s'\"]+"
    ),
    re.compile(r"\b(Bearer )[\w.~+/=-]{20,}"),
    # Tokens of Hugging Face, OpenAI, Anthropic, GitHub, GitLab, NVIDIA, Slack and AWS.
    re.compile(
        r"\b()(?:(?:hf_|sk-|gh[pousr]_)[A-Za-z0-9]{32,}|AKIA[A-Z0-9]{16}\b"
        r"|(?:sk-proj-|sk-ant-|github_pat_|glpat-|nvapi-|xox[abp]-)[\w-]{20,})"
    ),
)
_ASSIGNMENT = re.compile(r"(?<![\w.-])([\w.-]+)['\"]?[ \t]*[=:][ \t]*")

_from_configs: set[str] = set()
"""The values to hide in any text."""
_derived: set[tuple[Key, str]] = set()
"""The key, without list indices, and the text of each value that is hidden for its origin."""


class Source(NamedTuple):
    """Something that a `${...}` read: a key of the config, or an environment variable."""

    key: Key
    value: Any
    is_variable: bool

    @property
    def is_private(self) -> bool:
        if not self.is_variable:
            return is_hidden(self.key, self.value)
        name = str(self.key[0])
        return is_secret(name, self.value) or not is_tuning_variable(name)


def entries(tree: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Each value in nested maps and lists, with its key."""
    if isinstance(tree, dict | list):
        for name, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from entries(value, (*key, str(name)))
    else:
        yield key, tree


def is_free_form(key: Key) -> bool:
    """Whether `key` lies in a map whose keys the user chooses, such as an environment's kwargs."""
    return bool(_free_form_names(key))


def _free_form_names(key: Key) -> Key:
    """The end of `key`, from the name of the free-form map that it lies in."""
    for index, name in enumerate(key):
        if name == "hf_config_overrides":
            break  # Its keys are the model's, and a resume must see their values.
        if name == "env_vars" or name.endswith("kwargs") or key[: index + 1] == ("logger", "wandb"):
            return key[index:]
    return ()


def _names(key: Key) -> Key:
    return tuple(part for part in key if not part.isdecimal())


def _is_named_secret(key: Key, value: Any) -> bool:
    """In a free-form map, a name such as `credentials` covers everything below it."""
    names = _names(_free_form_names(key) or key)
    return any(is_secret(name, value) for name in (names if is_free_form(key) else names[-1:]))


def is_hidden(key: Key, value: Any) -> bool:
    """Whether the whole of a config's value is hidden."""
    if value is None:
        return False
    if "env_vars" in key and not is_tuning_variable(key[-1]):
        return True
    return _is_named_secret(key, value) or (_names(key), str(value)) in _derived


def remember_secrets(tree: Any) -> None:
    """Hide the values with secrets' names from now on, wherever they turn up."""
    for key, value in entries(tree):
        # Only a value's own name counts: the `user` in a map of credentials is in many paths.
        if key and is_secret("".join(_names(key)[-1:]), value):
            _from_configs.add(str(value))
    for key, name, value in _named_by_neighbor(tree):
        if is_free_form(key) and is_secret(name, value):
            _derived.add((_names(key), str(value)))
            _from_configs.add(str(value))


def _named_by_neighbor(tree: Any, key: Key = ()) -> Iterator[tuple[Key, Any, Any]]:
    """The key, name and value of each `[--name, value]`, `[[name, value]]` or `{name, value}`."""
    if isinstance(tree, dict):
        if "value" in tree:
            yield (*key, "value"), tree.get("name") or tree.get("key"), tree["value"]
        for name, value in tree.items():
            yield from _named_by_neighbor(value, (*key, str(name)))
    elif isinstance(tree, list):
        is_pair = len(tree) == 2 and bool(key) and key[-1].isdecimal()
        for index, value in enumerate(tree):
            if index and (is_pair or re.fullmatch(r"--[\w-]+", str(tree[index - 1]))):
                yield (*key, str(index)), tree[index - 1], value
            yield from _named_by_neighbor(value, (*key, str(index)))


def remember_resolved(tree: Any, sources: Mapping[Key, list[Source]]) -> None:
    """Do the same for a resolved config, and add what is hidden for its place or its origin."""
    remember_secrets(tree)
    private, readable = list[Any](), list[str]()
    for key, value in entries(tree):
        taken = [source for source in sources.get(key, []) if source.is_private]
        if is_tuning_variable(key[-1]):  # It stays readable unless it takes a named secret.
            taken = [source for source in taken if _is_named_secret(source.key, source.value)]
        if taken and is_free_form(key):
            _derived.add((_names(key), str(value)))
            if "env_vars" in key:  # An actor's variables are judged as a map of their own.
                _derived.add((key[-1:], str(value)))
        copies_hidden_value = any(not source.is_variable for source in taken)
        # The model's settings are hidden only by value, as a resume compares them without a key.
        if is_hidden(key, value) or (taken and "hf_config_overrides" in key):
            private += [value, *(source.value for source in taken)]
        elif is_tuning_variable(key[-1]) or not (is_free_form(key) or copies_hidden_value):
            readable += [*key, str(value)]
    # A variable often repeats a setting, such as a folder or the model's name, which must stay.
    settings = "\n".join(readable)
    for value in private:
        if isinstance(value, str) and not _ORDINARY_VALUE.search(value) and value not in settings:
            _from_configs.add(value)


def _known_secrets() -> list[str]:
    """The texts to hide wherever they occur, longest first, also as a traceback would show them."""
    variables = ((name, os.getenv(name, "")) for name in os.environ)  # Other threads remove some.
    values = _from_configs | {
        value
        for name, value in variables
        if name not in _WORKING_FOLDERS and is_secret(name, value)
    }
    forms = {form for value in values for form in (value, repr(value)[1:-1], *value.splitlines())}
    return sorted((form for form in forms if len(form) >= _SHORTEST), key=len, reverse=True)


def _replaced(text: str, secrets: Iterable[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, HIDDEN)
    return text


def _without_credentials(text: str) -> str:
    for pattern in _CREDENTIALS_IN_TEXT:
        text = pattern.sub(rf"\1{HIDDEN}", text)
    return text


def redact(text: str) -> str:
    """`text` without the secrets of the config and the environment, or anything shaped like one."""
    return _without_credentials(_replaced(text, _known_secrets()))


def redact_assignments(text: str) -> str:
    """For text that quotes an unparsed config: a line is cut short after a hidden value's name."""

    def cut(line: str) -> str:
        for found in _ASSIGNMENT.finditer(line):
            start = found.end()
            if _assigns_secret(tuple(found[1].split(".")), line[start : start + _SHORTEST]):
                return line[:start] + HIDDEN
        return line

    return "\n".join(map(cut, redact(text).split("\n")))


def _assigns_secret(key: Key, beginning: str) -> bool:
    """The beginning of a value is enough to tell a switch or an empty map, which hide nothing."""
    return is_hidden(key, beginning) and not is_switch(beginning) and beginning[:2] != "{}"


def without_secrets(tree: Any, key: Key = ()) -> Any:
    """A copy of a config, or of its part at `key`, that is safe to show and to save."""
    secrets = _known_secrets()

    def shown(place: Key, value: Any) -> Any:
        if is_hidden(place, value):
            return HIDDEN
        return _without_credentials(_replaced(value, secrets)) if isinstance(value, str) else value

    return _mapped(tree, key, shown)


def without_known_secrets(data: Any) -> Any:
    """A copy of data, such as samples, in which only the run's own secrets are hidden.

    Names and shapes do not count here, since a prompt may well be about passwords or URLs.
    """
    secrets = _known_secrets()
    if not secrets:
        return data
    return _mapped(
        data, (), lambda _, value: _replaced(value, secrets) if isinstance(value, str) else value
    )


def _mapped(tree: Any, key: Key, change: Callable[[Key, Any], Any]) -> Any:
    if isinstance(tree, dict):
        return {name: _mapped(value, (*key, str(name)), change) for name, value in tree.items()}
    if isinstance(tree, list):
        return [_mapped(value, (*key, str(index)), change) for index, value in enumerate(tree)]
    return change(key, tree)


class _RedactingStream:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(redact(text) if isinstance(text, str) else text)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def redacted_output() -> Iterator[None]:
    """Redact everything that is printed, including what Ray relays from its actors.

    On exit, the secrets that were learned inside are forgotten, so that one command's secrets do
    not blank out text in the next.
    """
    from_configs, derived = set(_from_configs), set(_derived)
    out = cast(TextIO, _RedactingStream(sys.stdout))
    err = cast(TextIO, _RedactingStream(sys.stderr))
    try:
        with redirect_stdout(out), redirect_stderr(err):
            yield
    finally:
        _from_configs.intersection_update(from_configs)
        _derived.intersection_update(derived)
