"""Writing to a disk that may fill up, or lose power."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nemo_rl.errors import RunStopped, UserError


def system_error(error: BaseException) -> OSError | None:
    """What the system refused, if that is behind `error`."""
    if isinstance(error, OSError):
        return error
    if code := re.search(r"\(os error (\d+)\)", str(error)):  # From tokenizers and safetensors.
        return OSError(int(code[1]), os.strerror(int(code[1])))
    return system_error(error.__context__) if error.__context__ else None


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """A write that fails stops the run: a restart would only meet the same disk."""
    try:
        yield
    except (RunStopped, UserError):
        raise
    except Exception as error:
        if cause := system_error(error):
            raise RunStopped(f"cannot write to {folder}: {cause.strerror or cause}") from error
        raise


def flush_to_disk(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
