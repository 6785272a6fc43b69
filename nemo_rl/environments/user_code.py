"""This module reads the code of a user's reward, so that a resumed run can tell if it changed.

The controller runs none of the user's code, so it finds the imported files by parsing the `import`
statements.
"""

import ast
import dis
import inspect
import re
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from nemo_rl.environments.script_code import named_code
from nemo_rl.files import expanded


def code_of(target: str) -> list[str]:
    """Return the texts that identify the code of `target`, `file.py:name` or `module:name`.

    The first text is `name`. The others are the code of the file or module, and of the modules that
    it imports from beside the file or from under the current folder. Comments, formatting and file
    paths are left out. If `target` is in an installed module, the module's name stands in for its
    code. A function or a class of the calling script is described by `_parts_of` instead.
    """
    if script_code := named_code(target):
        return list(_parts_of(script_code.load(), set()))
    location, _, name = target.rpartition(":")
    roots = [Path.cwd()]
    if location.endswith(".py"):
        pending = [expanded(location).resolve()]
        roots.append(pending[0].parent)
    else:
        pending = list(_files_of(location, roots))
    code: dict[Path, str] = {}
    while pending:
        file = pending.pop()
        if file in code:
            continue
        try:
            tree = ast.parse(file.read_bytes())
        except (OSError, SyntaxError, ValueError):
            continue  # If it is broken, loading it will say how.
        code[file] = ast.unparse(tree)
        pending += _imported_files(tree, file, roots)
    return [name, *sorted(filter(None, code.values()))] if code else [name, location]


def _parts_of(value: Any, seen: set[int]) -> Iterator[str]:
    """Yield texts that identify a script's function or class, with the values that it uses.

    A pickle would not do, since it holds line numbers, paths and ids that differ in each process.
    Of an object that is neither plain data nor the script's own, only the type counts.
    """
    if isinstance(value, str | bytes | int | float | None):
        yield repr(value)
    elif isinstance(value, re.Pattern):
        yield repr((value.pattern, value.flags))
    elif isinstance(value, set | frozenset):
        yield from sorted(repr(list(_parts_of(entry, set(seen)))) for entry in value)
    elif isinstance(value, ModuleType):
        yield from code_of(f"{_location(value.__name__)}:")
    elif isinstance(value, FunctionType | type) and _is_importable(value):
        yield from code_of(f"{_location(value.__module__)}:{value.__qualname__}")
    elif id(value) not in seen:  # A function may call itself.
        yield type(value).__name__
        for part in _members(value):
            yield from _parts_of(part, seen | {id(value)})


def _members(value: Any) -> list[Any]:
    """Return what decides how `value` behaves."""
    match value:
        case list() | tuple():
            return list(value)
        case dict():
            return [part for entry in value.items() for part in entry]
        case CodeType():
            instructions = dis.get_instructions(value)
            return [part for step in instructions for part in (step.opname, step.argval)]
        case FunctionType():
            names = sorted(_names_in(value.__code__) & value.__globals__.keys())
            used = [value.__globals__[name] for name in names if not name.startswith("__")]
            closure = [cell.cell_contents for cell in value.__closure__ or ()]
            return [value.__code__, value.__defaults__, value.__kwdefaults__, used, closure]
        case MethodType():
            return [value.__func__, value.__self__]
        case staticmethod() | classmethod():
            return [value.__func__]
        case property():
            return [value.fget]
        case partial():
            return [value.func, value.args, value.keywords]
        case type():
            members = sorted(vars(value).items())
            own = [it for name, it in members if inspect.isroutine(it) or not name.startswith("__")]
            return [*value.__bases__, *own]
    is_own = not _is_importable(type(value)) or callable(value)
    return (
        [type(value), *(getattr(value, it, None) for it in ("__name__", "__dict__"))]
        if is_own
        else []
    )


def _location(module: str) -> str:
    """Return the module's file if that is beside the script, and otherwise its name."""
    file = Path(sys.path[0], f"{module}.py")
    return str(file) if file.is_file() else module


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(const) for const in code.co_consts if isinstance(const, CodeType))
    return set(code.co_names).union(*inner)


def _is_importable(definition: FunctionType | type) -> bool:
    """Say whether the function or the class is found under its name in a module."""
    module = sys.modules.get(definition.__module__)
    found = getattr(module, definition.__qualname__, None) is definition
    return definition.__module__ == "builtins" or (found and definition.__module__ != "__main__")


def _imported_files(tree: ast.AST, file: Path, roots: list[Path]) -> Iterator[Path]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _files_of(alias.name, roots)
        elif isinstance(node, ast.ImportFrom):
            folders = list(file.parents[node.level - 1 : node.level]) if node.level else roots
            for alias in node.names:
                yield from _files_of(".".join(filter(None, [node.module, alias.name])), folders)


def _files_of(module: str, folders: list[Path]) -> Iterator[Path]:
    """Yield the files in `folders` that importing `module` would run.

    Those of `nemo_rl` are left out, since an upgrade changes them.
    """
    parts = module.split(".")
    if parts[0] == "nemo_rl":
        return
    for folder in folders:
        for count in range(1, len(parts) + 1):
            stem = folder.joinpath(*parts[:count])
            for file in (Path(f"{stem}.py"), stem / "__init__.py"):
                if file.is_file():
                    yield file.resolve()
