"""This module gives each node its own folder for compiled kernels, which later runs use again.

Home folders are often on NFS. Triton 3.8 replaces cached files that another process may be about to
open, which fails with "Stale file handle" if that process is on another node. vLLM 0.36 rewrites
its cache's index in place, so not even the engines of one node can share a folder.
"""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

_VLLM = "VLLM_CACHE_ROOT"
_SUBFOLDERS = {
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TRITON_CACHE_DIR": "triton",
    "TILELANG_CACHE_DIR": "tilelang",
    "FLASHINFER_WORKSPACE_BASE": "flashinfer",
    _VLLM: "vllm",
}


@dataclass(frozen=True)
class Caches:
    """These are the cache folders of one node, under the variables that name them."""

    folders: dict[str, Path]

    def variables_for(self, actor_label: str) -> dict[str, str]:
        """Return an actor's environment variables. Only vLLM's folder is the actor's alone."""
        own = actor_label.replace(" ", "_")
        return {
            name: str(folder / own if name == _VLLM else folder)
            for name, folder in self.folders.items()
        }


def claim_caches(node: int, num_nodes: int) -> tuple[Caches, BaseFileLock | None]:
    """Choose the caches of the run's node number `node`, and return the lock that reserves them.

    The folders are numbered and not named after hosts, so that a job finds them filled even on
    other hosts or in a new container. If another run holds a folder, this goes on to the next one
    that no other node of this run would try.

    A cache is left where it is if the user has set its variable. All are if the folder for them
    cannot be written.
    """
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "nemo_rl")
    number = node
    while True:
        folder = root / f"node_{number}"
        lock = FileLock(folder / ".lock")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except Timeout:
            number += num_nodes
        except OSError:
            return Caches({}), None
        else:
            ours = {name: folder / part for name, part in _SUBFOLDERS.items() if _is_unset(name)}
            return Caches(ours), lock


def _is_unset(variable: str) -> bool:
    """Return whether the user has left `variable` alone.

    torch writes its default into TORCHINDUCTOR_CACHE_DIR, and a local Ray inherits that.
    """
    value = os.environ.get(variable)
    return not value or value.startswith(os.path.join(tempfile.gettempdir(), "torchinductor_"))
