"""This module reports failed writes, such as to a full disk, and flushes files to the disk."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nemo_rl.errors import RunStopped, UserError


def system_error(error: BaseException) -> OSError | None:
    """Return `error` if it is an OSError, or else the OSError that caused it, or else None."""
    if isinstance(error, OSError):
        return error
    # tokenizers and safetensors raise no OSError, and give the errno only in their message.
    if code := re.search(r"\(os error (\d+)\)", str(error)):
        return OSError(int(code[1]), os.strerror(int(code[1])))
    return system_error(error.__context__) if error.__context__ else None


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Turn an operating system error in the `with` statement into `RunStopped`.

    The message reports it as a failed write to `folder`. The run stops because a restart would meet
    the same disk. `RunStopped`, `UserError` and errors with other causes pass through unchanged.
    """
    try:
        yield
    except (RunStopped, UserError):
        raise
    except Exception as error:
        if cause := system_error(error):
            raise RunStopped(f"cannot write to {folder}: {cause.strerror or cause}") from error
        raise


def flush_to_disk(*paths: Path) -> None:
    """Call fsync on each file or folder."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
