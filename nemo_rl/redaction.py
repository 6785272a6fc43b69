"""This module hides secrets in a run's printed output, saved config and logged samples.

Where a config is shown or saved, a value is replaced by `<hidden>` if its name marks it as a
secret, as `api_key` does. A value can also be hidden because it is in `env_vars`, or because of
what its `${...}` read. Most hidden values of 8 or more characters are also replaced wherever else
they appear, such as in a traceback. So is a credential inside a value, such as a URL's password.
docs/guides/faults.md has the rules.
"""

import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, NamedTuple, TextIO, cast
from urllib.parse import unquote

from nemo_rl.secret_names import is_secret, is_switch, is_tuning_variable

_FREE_FORM_MAPS = ("env_vars", "mcp_servers", "headers", "settings")
HIDDEN = "<hidden>"

Key = tuple[str, ...]
"""A key is the path to a value in a config, such as `("policy", "scheduler", "0", "name")`."""

_SHORTEST = 8  # A shorter value is not hidden in other text, since that would garble it.
# A number, a plain word, or a value with a `$NAME` in it is not hidden in other text either, unless
# its name says that it is a secret.
_ORDINARY_VALUE = re.compile(r"^([-+.\de]+|[a-z]{1,10})$|(^|[/:= ])\$\{?[A-Z_]")
_WORKING_FOLDERS = ("PWD", "OLDPWD")  # The shell sets these. Elsewhere, `pwd` means a password.
_SCHEME = r"(://|\b(?:https?|s?ftp|s3):/)"  # A `Path` turns a URL's // into /.
# Each pattern's first group is kept, and the rest is hidden.
_CREDENTIALS_IN_TEXT = (
    # These two match a URL's user and password. The first allows a `/` in the password, but takes
    # a colon and digits before a `/` for a port.
    re.compile(_SCHEME + r"[\w.%+-]+:(?!\d+[/?#])[^\s'\"@/]{0,200}/[^\s'\"@]{0,200}(?=@)"),
    re.compile(_SCHEME + r"[^/\s]+(?=@)"),
    # This matches a parameter of a URL or of a connection string.
    re.compile(
        r"(?i)([?&;](?:[\w-]*(?:token|key|signature|credential|secret|password)|sig|pwd|auth)=)"
        r"[^&\s'\"]+"
    ),
    # This matches a command-line option, or a password among settings separated by spaces.
    re.compile(
        r"(?i)((?<![\w-])--[\w-]{0,40}(?:token|api-?key|secret|password)[= ]"
        r"|(?<![\w.-])(?:password|passwd|pwd)=)(?!<hidden>)[^\s'\"]+"
    ),
    re.compile(r"\b(Bearer )[\w.~+/=-]{20,}"),
    # These are tokens of Hugging Face, OpenAI, Anthropic, GitHub, GitLab, NVIDIA, Slack and AWS.
    re.compile(
        r"\b()(?:(?:hf_|sk-|gh[pousr]_)[A-Za-z0-9]{32,}|AKIA[A-Z0-9]{16}\b"
        r"|(?:sk-proj-|sk-ant-|github_pat_|glpat-|nvapi-|xox[abp]-)[\w-]{20,})"
    ),
)
_ASSIGNMENT = re.compile(r"(?<![\w.-])([\w.-]+)['\"]?[ \t]*[=:][ \t]*")

_hidden_anywhere: set[str] = set()
"""These values, from the configs that were loaded, are hidden in any text."""
_hidden_at_key: set[tuple[Key, str]] = set()
"""These config values are hidden although their own names do not mark them as secrets.

Either a value's `${...}` read something private, or the entry beside it gives it a secret's name,
as in `[--api-key, value]`. Each member of the set is a key without its list indices, and the value
as text. This set hides the value only at that key.
"""


class Source(NamedTuple):
    """This is something that a `${...}` read: a key of the config, or an environment variable."""

    key: Key
    value: Any
    is_variable: bool

    @property
    def is_private(self) -> bool:
        """It is true if this source may hold a secret, which a `${...}` would copy elsewhere.

        A config key is private if its value is hidden. An environment variable is private unless it
        is a tuning variable, such as `NCCL_DEBUG`, and holds no secret.
        """
        if not self.is_variable:
            return is_hidden(self.key, self.value)
        name = str(self.key[0])
        return is_secret(name, self.value) or not is_tuning_variable(name)


def entries(tree: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Yield the key and the value of each leaf in nested maps and lists."""
    if isinstance(tree, dict | list):
        for name, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from entries(value, (*key, str(name)))
    else:
        yield key, tree


def is_free_form(key: Key) -> bool:
    """Say whether `key` lies in a map whose keys the user chooses.

    Those maps are `_FREE_FORM_MAPS`, `logger.wandb`, and any whose name ends in `kwargs`.
    `hf_config_overrides` is not one.
    """
    return bool(_free_form_names(key))


def _free_form_names(key: Key) -> Key:
    """Return the part of `key` that starts at its free-form map, or `()` if it is in none.

    For `policy.optimizer.kwargs.lr`, that is `("kwargs", "lr")`.
    """
    for index, name in enumerate(key):
        if name == "hf_config_overrides":
            break  # These keys are the model's own, and a resume must compare their values.
        is_wandb = key[: index + 1] == ("logger", "wandb")
        if name in _FREE_FORM_MAPS or name.endswith("kwargs") or is_wandb:
            return key[index:]
    return ()


def _without_indices(key: Key) -> Key:
    return tuple(part for part in key if not part.isdecimal())


def _is_named_secret(key: Key, value: Any) -> bool:
    """Say whether the value's name marks it as a secret.

    In a free-form map, a name such as `credentials` also covers everything below it.
    """
    names = _without_indices(_free_form_names(key) or key)
    return any(is_secret(name, value) for name in (names if is_free_form(key) else names[-1:]))


def is_hidden(key: Key, value: Any) -> bool:
    """Say whether the config value at `key` is hidden as a whole.

    A value other than None is hidden if its name marks it as a secret, or if it was recorded in
    `_hidden_at_key` when its config was loaded. In `env_vars`, every variable is hidden whatever
    its name, except for tuning variables such as `NCCL_DEBUG`. Those are hidden only by the rules
    for any other value.
    """
    if value is None:
        return False
    if "env_vars" in key and not is_tuning_variable(key[-1]):
        return True
    return _is_named_secret(key, value) or (_without_indices(key), str(value)) in _hidden_at_key


def remember_secrets(tree: Any) -> None:
    """From now on, hide each value of `tree` that has a secret's name, wherever it turns up.

    In a free-form map, the name may also be a neighbor's, as in `[--api-key, value]`. A value
    shorter than `_SHORTEST` is not hidden in other text.
    """
    for key, value in entries(tree):
        # Only a value's own name counts: the `user` in a map of credentials is in many paths.
        if key and is_secret("".join(_without_indices(key)[-1:]), value):
            _hidden_anywhere.add(str(value))
    for key, name, value in _named_by_neighbor(tree):
        if is_free_form(key) and is_secret(name, value):
            _hidden_at_key.add((_without_indices(key), str(value)))
            _hidden_anywhere.add(str(value))


def _named_by_neighbor(tree: Any, key: Key = ()) -> Iterator[tuple[Key, Any, Any]]:
    """Yield the key, the name and the value of each value that a neighbor names.

    The forms are `[--name, value]`, `[[name, value]]` and `{name: ..., value: ...}`.
    """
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
    """Remember the secrets of a config whose `${...}` are resolved.

    `sources` lists what each key's `${...}` read. Beyond what `remember_secrets` finds, this hides
    a value in a free-form map that was made from a private `Source`. If the value is that of a
    tuning variable, such as `NCCL_DEBUG`, the source must also have a secret's name.

    Hidden strings of at least `_SHORTEST` characters are then searched for in other text too, and
    so are the credentials inside any value. But a string whose name does not mark it as a secret is
    left visible in other text if it looks ordinary, as a number does, or if it also occurs in a
    setting that is not hidden.
    """
    remember_secrets(tree)
    private: list[Any] = []
    readable: list[str] = []
    for key, value in entries(tree):
        private_inputs = [source for source in sources.get(key, []) if source.is_private]
        if is_tuning_variable(key[-1]):
            # A tuning variable stays readable, unless it reads a value with a secret's name.
            private_inputs = [
                source for source in private_inputs if _is_named_secret(source.key, source.value)
            ]
        if private_inputs and is_free_form(key):
            _hidden_at_key.add((_without_indices(key), str(value)))
            if "env_vars" in key:  # An actor redacts its variables as a map of their own.
                _hidden_at_key.add((key[-1:], str(value)))
        copies_hidden_value = any(not source.is_variable for source in private_inputs)
        # The model's settings can be hidden only by value: a resume compares them without keys.
        if is_hidden(key, value) or (private_inputs and "hf_config_overrides" in key):
            private += [value, *(source.value for source in private_inputs)]
        elif is_tuning_variable(key[-1]) or not (is_free_form(key) or copies_hidden_value):
            readable += [*key, _without_credentials(str(value))]
        for name, credential in _credentials_in(str(value)):
            forms = [credential, unquote(credential)]  # A URL writes an `@` as `%40`.
            if is_secret(name, credential):
                _hidden_anywhere.update(forms)
            else:
                private += forms
    # A hidden variable often repeats an ordinary setting, such as a folder or the model's name.
    # Such a value is not hidden in other text, so that the setting stays readable.
    settings = "\n".join(readable)
    for value in private:
        if isinstance(value, str) and not _ORDINARY_VALUE.search(value) and value not in settings:
            _hidden_anywhere.add(value)


def _credentials_in(text: str) -> Iterator[tuple[str, str]]:
    """Yield a pair (name, credential) for each credential of a known format in `text`.

    The name is the text that introduces the credential, such as `Bearer `, and may be empty.

    A password is also yielded on its own, because an error may quote it without its surroundings.
    """
    for pattern in _CREDENTIALS_IN_TEXT:
        for found in pattern.finditer(text):
            prefix, credential = found[1], text[found.end(1) : found.end()]
            yield prefix, credential
            if re.fullmatch(_SCHEME, prefix):
                yield "password", credential.partition(":")[2]
            else:
                yield prefix, credential.partition(";")[0]  # A connection string goes on after `;`.


def _known_secrets() -> list[str]:
    """Return the texts to hide anywhere, longest first.

    They are the secrets of the loaded configs and of the environment. Each is listed in three
    forms: unchanged, escaped as a traceback would show it, and split into its lines. Texts shorter
    than `_SHORTEST` are left out.
    """
    # Another thread may remove a variable between the listing and the look-up.
    variables = ((name, os.getenv(name, "")) for name in os.environ)
    values = _hidden_anywhere | {
        value
        for name, value in variables
        if name not in _WORKING_FOLDERS and is_secret(name, value)
    }
    forms: set[str] = set()
    for value in values:
        forms |= {value, repr(value)[1:-1], *value.splitlines()}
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
    """Hide the config's and the environment's secrets in `text`, and credentials in known formats.

    A known secret that is shorter than `_SHORTEST` is not searched for. `_CREDENTIALS_IN_TEXT`
    lists the formats.
    """
    return _without_credentials(_replaced(text, _known_secrets()))


def redact_assignments(text: str) -> str:
    """Redact `text`, and also cut each line short after a `name=` or `name:` that names a secret.

    This is for text that no config has been loaded from, such as a command line.
    """

    def cut(line: str) -> str:
        for found in _ASSIGNMENT.finditer(line):
            start = found.end()
            if _assigns_secret(tuple(found[1].split(".")), line[start : start + _SHORTEST]):
                return line[:start] + HIDDEN
        return line

    return "\n".join(map(cut, redact(text).split("\n")))


def _assigns_secret(key: Key, beginning: str) -> bool:
    """Say whether the value that is assigned to `key` is a secret, from its first characters.

    `beginning` holds those characters. An empty or on/off value is no secret, and nor is `{}`.
    """
    return is_hidden(key, beginning) and not is_switch(beginning) and beginning[:2] != "{}"


def without_secrets(tree: Any, key: Key = ()) -> Any:
    """Return a copy of a config, or of its part at `key`, for showing and saving.

    A value is replaced as a whole if `is_hidden` says so, and the other strings are redacted. A
    secret that no rule recognizes stays readable.
    """
    secrets = _known_secrets()

    def shown(value_key: Key, value: Any) -> Any:
        if is_hidden(value_key, value):
            return HIDDEN
        return _without_credentials(_replaced(value, secrets)) if isinstance(value, str) else value

    return _mapped(tree, key, shown)


def without_known_secrets(data: Any) -> Any:
    """Return data, such as samples, with only the run's own secrets hidden. `data` is not changed.

    Nothing is hidden for its key's name or for looking like a credential, since a prompt may well
    be about passwords or URLs. A secret that is shorter than `_SHORTEST` is not searched for.
    """
    secrets = _known_secrets()
    if not secrets:
        return data
    return _mapped(
        data, (), lambda _, value: _replaced(value, secrets) if isinstance(value, str) else value
    )


def _mapped(tree: Any, key: Key, change: Callable[[Key, Any], Any]) -> Any:
    """Return a copy of `tree` in which `change` has replaced each leaf."""
    if isinstance(tree, dict):
        return {name: _mapped(value, (*key, str(name)), change) for name, value in tree.items()}
    if isinstance(tree, list):
        return [_mapped(value, (*key, str(index)), change) for index, value in enumerate(tree)]
    return change(key, tree)


class _RedactingStream:
    """This wraps a text stream, and redacts whatever is written to it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(redact(text) if isinstance(text, str) else text)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def redacted_output() -> Iterator[None]:
    """Redact the text that is written through `sys.stdout.write` and `sys.stderr.write`.

    That covers `print`, and what Ray relays from its actors. It does not cover writes straight to
    the file descriptors, such as those of a C library or a child process. Each write is redacted on
    its own, so a secret that is split over two writes is missed.

    On exit, the secrets that were learned inside the `with` statement are forgotten, so that one
    command's secrets do not blank out text in the next.
    """
    hidden_anywhere, hidden_at_key = set(_hidden_anywhere), set(_hidden_at_key)
    out = cast(TextIO, _RedactingStream(sys.stdout))
    err = cast(TextIO, _RedactingStream(sys.stderr))
    try:
        with redirect_stdout(out), redirect_stderr(err):
            yield
    finally:
        _hidden_anywhere.intersection_update(hidden_anywhere)
        _hidden_at_key.intersection_update(hidden_at_key)
