"""Test modules stay independent of each other, and benchmarks of the tests."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[2]


def imports_under(*folders):
    """Yield each file's path with every dotted name that it imports."""
    for path in (path for folder in folders for path in (ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((path, f"{node.module}.{alias.name}") for alias in node.names)


def test_no_test_module_is_imported():
    modules = tuple(
        ".".join(path.relative_to(ROOT).with_suffix("").parts) + "."
        for path in (ROOT / "tests").rglob("test_*.py")
    )
    imported = imports_under("tests")
    assert [(path, name) for path, name in imported if f"{name}.".startswith(modules)] == []


def test_benchmarks_and_fixtures_do_not_import_the_tests():
    imported = imports_under("benchmarks", "fixtures")
    assert [(path, name) for path, name in imported if name.split(".")[0] == "tests"] == []
