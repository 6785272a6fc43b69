"""This module imports the heavy libraries quickly, for the controller and for actors."""

import gc
import importlib
import sys
from types import ModuleType


def import_and_freeze(name: str) -> ModuleType:
    """Import a module, and keep the garbage collector from walking all that it has created.

    torch and transformers create hundreds of thousands of objects, which last as long as the
    process does. Walking them again and again would slow down both the import and all later work.
    """
    if name in sys.modules:
        return importlib.import_module(name)
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        gc.freeze()
        gc.enable()
