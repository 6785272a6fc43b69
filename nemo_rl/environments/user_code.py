"""This module reads the code of a user's reward, so that a resumed run can tell if it changed.

The controller runs none of the user's code, so imports are followed by parsing them.
"""

import ast
from collections.abc import Iterator
from pathlib import Path

from nemo_rl.files import expanded


def code_of(target: str) -> list[str]:
    """Return `name` and the code behind `file.py:name` or `module:name`, as a list of texts.

    Comments, formatting and file paths are left out. The result includes the modules that the code
    imports from beside the file or from under the current folder. An installed module's code is not
    read, so only its name is included.
    """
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
