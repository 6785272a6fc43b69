"""The scripts, for the tests of this folder."""

import sys
from pathlib import Path

from tests.functional.command import ROOT, run

FOLDER = Path(__file__).parent
SCRIPTS = {path.stem: path for path in sorted(FOLDER.glob("*/*.sh"))}
RECIPES = {path.stem: path for path in sorted((ROOT / "configs/recipes").glob("*/*.yaml"))}


def run_script(name, *words, python=sys.executable, **options):
    return run(SCRIPTS[name], *words, env={"NEMO_RL_PYTHON": str(python)}, **options)
