"""A side model is checked by the policy's rules. This module gives their errors its own keys."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from nemo_rl.errors import UserError

# The length of a sample and the engines' settings are the policy's, whichever model is meant.
_POLICY_KEY = re.compile(r"\bpolicy\.(?!max_total_sequence_length|generation)(?=[a-z])")


@contextmanager
def naming_section(section: str) -> Iterator[None]:
    """Make an error that names a key of `policy` name that key of `section` instead."""
    try:
        yield
    except (UserError, ValueError) as error:
        error.args = (_POLICY_KEY.sub(f"{section}.", str(error)),)
        raise
