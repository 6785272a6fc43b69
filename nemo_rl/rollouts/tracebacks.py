"""This module shows the traceback of a reward that raises, once for each fault."""

import logging
import re

from nemo_rl.data.prompts import Prompt
from nemo_rl.environments.failures import excerpt
from nemo_rl.environments.types import Score

log = logging.getLogger(__name__)

_FRAME = re.compile(r'^ *File ".*", line \d+', re.MULTILINE)
_MOST_SHOWN = 10  # A reward that runs the model's code may fail in a new place every time.


class TracebackLog:
    """This remembers the tracebacks that it has shown, by the lines of code in them."""

    def __init__(self) -> None:
        self._shown: set[tuple[str, ...]] = set()

    def show_if_new(self, score: Score, prompt: Prompt) -> None:
        """Log the score's traceback with the prompt's row, unless one like it has been logged."""
        if score.traceback is None or len(self._shown) == _MOST_SHOWN:
            return
        frames = tuple(_FRAME.findall(score.traceback))
        if frames in self._shown:
            return
        self._shown.add(frames)
        row = prompt.row or {"prompt": prompt.text, "answer": prompt.answer}
        log.warning(
            "The reward raised an exception on %s. This traceback is shown only once.\n%s\n"
            "The row: %s",
            prompt.where,
            score.traceback,
            excerpt(repr(row)),
        )
