"""This module shows the traceback of a reward or a tool that raises, once for each fault."""

import logging
import re

from nemo_rl.data.prompts import Prompt
from nemo_rl.environments.failures import excerpt

log = logging.getLogger(__name__)

_FRAME = re.compile(r'^ *File ".*", line \d+', re.MULTILINE)
_MOST_SHOWN = 10  # A reward that runs the model's code may fail in a new place every time.


class TracebackLog:
    """This remembers the tracebacks that it has shown, by the lines of code in them."""

    def __init__(self) -> None:
        self._shown: set[tuple[str, ...]] = set()

    def show_if_new(self, traceback: str | None, prompt: Prompt, who: str = "The reward") -> None:
        """Log any traceback with the prompt's row, unless one like it has been logged."""
        if traceback is None or len(self._shown) == _MOST_SHOWN:
            return
        frames = tuple(_FRAME.findall(traceback))
        if frames in self._shown:
            return
        self._shown.add(frames)
        row = prompt.row or {"prompt": prompt.text, "answer": prompt.answer}
        log.warning(
            "%s raised an exception on %s. This traceback is shown only once.\n%s\nThe row: %s",
            who,
            prompt.where,
            traceback,
            excerpt(repr(row)),
        )
