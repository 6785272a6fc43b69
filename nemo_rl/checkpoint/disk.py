"""This module reports failed writes, such as to a full disk, and flushes files to the disk."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nemo_rl.errors import RunStopped, UserError


def system_error(error: BaseException) -> OSError | None:
    """Return the operating system's error that caused `error`, or None if there is none."""
    if isinstance(error, OSError):
        return error
    # tokenizers and safetensors raise no OSError, and give the errno only in their message.
    if code := re.search(r"\(os error (\d+)\)", str(error)):
        return OSError(int(code[1]), os.strerror(int(code[1])))
    return system_error(error.__context__) if error.__context__ else None


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Turn a failed write to `folder` into `RunStopped`: a restart would meet the same disk."""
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
