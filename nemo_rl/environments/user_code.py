"""This module reads the code of a user's reward, so that a resumed run can tell if it changed.

The controller runs none of the user's code, so it finds the imported files by parsing the `import`
statements.
"""

import ast
from collections.abc import Iterator
from pathlib import Path

from nemo_rl.files import expanded


def code_of(target: str) -> list[str]:
    """Return the texts that identify the code of `target`, `file.py:name` or `module:name`.

    The first text is `name`. The others are the code of the file or module, and of the modules that
    it imports from beside the file or from under the current folder. Comments, formatting and file
    paths are left out. If `target` is in an installed module, the module's name stands in for its
    code.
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
