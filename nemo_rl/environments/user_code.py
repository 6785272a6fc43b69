"""Reading the code of a user's reward or environment, so that a resume can tell if it changed.

The controller runs none of the user's code, so imports are followed by reading them.
"""

import ast
from collections.abc import Iterator
from pathlib import Path

from nemo_rl.files import expanded


def code_of(target: str) -> list[str]:
    """The code behind `file.py:name` or `module:name`, without comments, layout or paths.

    It includes whatever that imports from beside the file or from under the current folder. An
    installed module counts by its name.
    """
    place, _, name = target.rpartition(":")
    roots = [Path.cwd()]
    if place.endswith(".py"):
        pending = [expanded(place).resolve()]
        roots.append(pending[0].parent)
    else:
        pending = list(_files_of(place, roots))
    code: dict[Path, str] = {}
    while pending:
        if (file := pending.pop()) in code:
            continue
        try:
            tree = ast.parse(file.read_bytes())
        except (OSError, SyntaxError, ValueError):
            continue  # If it is broken, loading it will say how.
        code[file] = ast.unparse(tree)
        pending += _imported_files(tree, file, roots)
    return [name, *sorted(filter(None, code.values()))] if code else [name, place]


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
    """The files that importing `module` would run. Ours are left out, as upgrades change them."""
    parts = module.split(".")
    if parts[0] == "nemo_rl":
        return
    for folder in folders:
        for count in range(1, len(parts) + 1):
            stem = folder.joinpath(*parts[:count])
            for file in (Path(f"{stem}.py"), stem / "__init__.py"):
                if file.is_file():
                    yield file.resolve()
