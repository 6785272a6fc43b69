"""This module sets up the controller's output, for a command or for a run that a script opens."""

import io
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from nemo_rl.redaction import redacted_output


@contextmanager
def set_up_process() -> Iterator[None]:
    """Set this process up for one command or run, and put everything back afterwards.

    Output is redacted, stdout is UTF-8, our log goes to stderr, and the hub's telemetry is off by
    default. All of that is undone because the caller may be a notebook, a test or a user's
    program, which goes on after it.
    """
    with ExitStack() as cleanup:
        if "HF_HUB_DISABLE_TELEMETRY" not in os.environ:
            os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
            cleanup.callback(os.environ.pop, "HF_HUB_DISABLE_TELEMETRY", None)
        cleanup.enter_context(_utf8_stdout())
        cleanup.enter_context(redacted_output())
        cleanup.enter_context(_logging_to_stderr())
        yield


@contextmanager
def _utf8_stdout() -> Iterator[None]:
    """Print in UTF-8 in any locale, so that a printed config loads like the files that we save."""
    stdout = sys.stdout
    if not isinstance(stdout, io.TextIOWrapper):  # A notebook's stream has no encoding to change.
        yield
        return
    encoding, errors = stdout.encoding, stdout.errors
    stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        yield
    finally:
        with suppress(OSError):  # This flushes, and the reader of a pipe may have left.
            stdout.reconfigure(encoding=encoding, errors=errors)


@contextmanager
def _logging_to_stderr() -> Iterator[None]:
    """Send our log to the current stderr alone. A caller's handlers would not redact secrets."""
    logger = logging.getLogger("nemo_rl")
    handlers, level, propagate = logger.handlers, logger.level, logger.propagate
    logger.handlers = [logging.StreamHandler()]
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.handlers = handlers
        logger.setLevel(level)
        logger.propagate = propagate
