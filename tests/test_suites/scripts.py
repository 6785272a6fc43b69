"""These helpers find and run the recipes' scripts, for the tests of this folder."""

import sys
import tempfile
from pathlib import Path

from tests.functional.command import ROOT, run
from tests.test_suites import suite

FOLDER = Path(__file__).parent
SCRIPTS = {path.stem: path for path in sorted(FOLDER.glob("*/*.sh"))}
RECIPES = {path.stem: path for path in sorted((ROOT / "configs/recipes").glob("*/*.yaml"))}


def run_script(name, *words, python=sys.executable, **options):
    return run(SCRIPTS[name], *words, env={"NEMO_RL_PYTHON": str(python)}, **options)


def write_echo(program):
    """Write a program that prints its arguments, one to a line."""
    program.write_text("#!/bin/sh\nprintf '%s\\n' \"$@\"\n")
    program.chmod(0o755)
    return program


def suite_arguments(name):
    """Return the arguments that a script passes to `suite.main`."""
    with tempfile.TemporaryDirectory(prefix="with a space ") as folder:
        echo = write_echo(Path(folder, "python"))
        words = run_script(name, python=echo, cwd=folder).stdout.splitlines()
    return words[words.index(suite.__name__) + 1 :]
