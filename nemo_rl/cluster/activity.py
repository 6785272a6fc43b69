"""This module finds out what an actor is doing, even while it hangs.

An actor that hangs takes no call from Ray. So a thread of each actor answers on a Unix socket
instead, and the `NodeProbe` of its node asks there for the controller.
"""

import json
import socket
import sys
import threading
import traceback
import uuid
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

_ANSWER_SECONDS = 5
_PACKAGE = f"{Path(__file__).parents[1]}/"


@dataclass(frozen=True)
class Collective:
    """This is a collective that a rank has begun and not finished, from torch's flight recorder."""

    operation: str
    """This names the backend and the operation, as in `nccl:all_to_all`."""
    number: int
    """A process group numbers its collectives from 1, so all its ranks agree on the number."""
    group: str
    """This is torch's name for the process group."""
    ranks: list[int]
    """These ranks take part. It is empty for a send or a receive, and in a weight sync's group."""
    input_shapes: list[list[int]]


@dataclass(frozen=True)
class Activity:
    """This is what one actor's process is doing at one moment."""

    place: str
    """This names the function that is running, and the nearest caller from this package."""
    rank: int | None = None
    """This is the actor's rank in its world process group, if it has one."""
    collective: Collective | None = None
    """This is the oldest collective that the actor has not finished. Later ones wait behind it."""


def new_address() -> str:
    """Return an address for `answer_at`. It is in Linux's abstract namespace, so it is no file."""
    return f"\0nemo_rl_{uuid.uuid4().hex}"


def answer_at(address: str) -> None:
    """Start a thread that sends this process's `Activity` to whoever connects to `address`."""
    server = socket.socket(socket.AF_UNIX)
    server.bind(address)
    server.listen()

    def keep_answering() -> None:
        while True:
            with server.accept()[0] as asker, suppress(OSError):  # The asker may have given up.
                asker.sendall(json.dumps(asdict(_present_activity())).encode())

    threading.Thread(target=keep_answering, daemon=True).start()


def ask(address: str) -> Activity | None:
    """Return the activity of this node's actor at `address`, or None if it does not answer."""
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_ANSWER_SECONDS)
            connection.connect(address)
            answer = json.load(connection.makefile())
    except (OSError, json.JSONDecodeError):
        return None
    collective = answer["collective"] and Collective(**answer["collective"])
    return Activity(answer["place"], answer["rank"], collective)


def _present_activity() -> Activity:
    # torch takes seconds to import, and an actor that has not imported it is in no collective.
    dist: Any = sys.modules.get("torch.distributed")
    if not hasattr(dist, "is_initialized"):
        return Activity(_place())
    rank = dist.get_rank() if dist.is_initialized() else None
    return Activity(_place(), rank, _oldest_unfinished_collective(dist))


def _oldest_unfinished_collective(dist: Any) -> Collective | None:
    """Read torch's flight recorders, which keep the last 2,000 collectives of NCCL and of gloo.

    torch 2.14 offers them only under private names.
    """
    c10d = sys.modules["torch._C._distributed_c10d"]
    dumps = [c10d._dump_fr_trace_json]
    if dist.is_nccl_available():
        dumps.append(c10d._dump_nccl_trace_json)
    recorded = [json.loads(dump()).get("entries", []) for dump in dumps]
    unfinished = [entry for entries in recorded for entry in _unfinished(entries)]
    if not unfinished:
        return None
    oldest = min(unfinished, key=lambda entry: entry["time_created_ns"])
    name, _ = oldest["process_group"]
    # The recorder lists each group's ranks too, but for gloo it lists the wrong ones.
    groups = dist.distributed_c10d._world.pg_names
    ranks = [dist.get_process_group_ranks(group) for group in groups if groups[group] == name]
    return Collective(
        oldest["profiling_name"],
        oldest["p2p_seq_id" if oldest["is_p2p"] else "collective_seq_id"],
        name,
        ranks[0] if ranks and not oldest["is_p2p"] else [],
        oldest["input_sizes"],
    )


def _unfinished(entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the entries of one recorder that follow the last finished one of their group.

    An entry's own mark is not enough: the parts of a coalesced collective are never marked.
    """
    last_finished = {entry["pg_id"]: entry["record_id"] for entry in entries if entry["retired"]}
    return [
        entry for entry in entries if entry["record_id"] > last_finished.get(entry["pg_id"], -1)
    ]


def _place() -> str:
    """Name the function that the actor's call has reached.

    A call runs on the main thread, unless it has gone on in a thread that native code started. A
    backward pass on a GPU does that, and so do the calls of an actor with several threads.
    """
    frames = sys._current_frames()
    from_python = {thread.ident for thread in threading.enumerate() if not _is_native(thread)}
    native = [frame for ident, frame in frames.items() if ident not in from_python]
    stack = traceback.extract_stack(
        native[0] if native else frames[threading.main_thread().ident or 0]
    )
    own = [frame for frame in stack if frame.filename.startswith(_PACKAGE)]
    named = [stack[-1], *own[-1:]] if stack[-1] not in own else own[-1:]
    return ", under ".join(
        f"{frame.name} ({_short(frame.filename)}:{frame.lineno})" for frame in named
    )


def _is_native(thread: threading.Thread) -> bool:
    return isinstance(thread, threading._DummyThread)


def _short(filename: str) -> str:
    return filename.replace(_PACKAGE, "nemo_rl/").rpartition("site-packages/")[2]
