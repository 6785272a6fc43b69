"""`narrated WORDS...` runs `nemo-rl WORDS...`, and keeps saying where its actors are.

That tells a run that compiles from one that hangs. A run that starts or compiles keeps taking more
memory, or adding files to the kernel caches. If it does neither for `_STALL_SECONDS`, and logs no
step, this ends the run.
"""

import os
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from nemo_rl.cli import main
from nemo_rl.cluster import actors, ray_actor

_PERIOD_SECONDS = 15
_STALL_SECONDS = 150
_CACHE_VARIABLES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TILELANG_CACHE_DIR")


def count_compiled_files():
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "nemo_rl")
    folders = [caches, *filter(None, map(os.environ.get, _CACHE_VARIABLES))]
    return sum(len(files) for folder in folders for _, _, files in os.walk(folder))


def count_steps():
    return sum(len(log.read_bytes().splitlines()) for log in Path().glob("logs/*/metrics.jsonl"))


def resident_gib():
    total = 0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with suppress(psutil.Error):
            total += process.memory_info().rss
    return total / 2**30


def narrate(started_actors):
    began = last_change = time.monotonic()
    files_before, peak_gib, progress = count_compiled_files(), 0, None
    while time.monotonic() - last_change < _STALL_SECONDS:
        time.sleep(_PERIOD_SECONDS)
        files, steps = count_compiled_files() - files_before, count_steps()
        peak_gib = max(peak_gib, resident_gib())
        before, progress = progress, f"{steps} steps, {files} compiled files, {peak_gib:.1f} GiB"
        if progress != before:
            last_change = time.monotonic()
        asked = [actor for actor in started_actors if actor.label.startswith(("policy", "gen"))]
        places = actors.whereabouts(asked, [actor.label for actor in asked])
        print(f"[{time.monotonic() - began:.0f} s] {progress}", *places, sep="\n  ", flush=True)
    print(f"HANG: no progress for {_STALL_SECONDS} s", flush=True)
    for actor in asked:
        actor.kill()


if __name__ == "__main__":
    started = []
    ray_actor.add_to_watch = lambda actor: (started.append(actor), actors.add_to_watch(actor))
    threading.Thread(target=narrate, args=(started,), daemon=True).start()
    sys.exit(main(sys.argv[1:]))
