"""This module has the keys that side models share, and names a model's own keys in its errors."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from nemo_rl.config.section import Name, Section
from nemo_rl.errors import UserError

# The length of a sample and the engines' settings are the policy's, whichever model is meant.
_POLICY_KEY = re.compile(r"\bpolicy\.(?!max_total_sequence_length|generation)(?=[a-z])")


class SideTokenizerConfig(Section):
    """This section says which tokenizer is compared with the policy's."""

    name: Name | None = None
    """This model's tokenizer is in this hub model or folder. With null, it is its own."""


@contextmanager
def naming_section(section: str) -> Iterator[None]:
    """Make an error that names a key of `policy` name that key of `section` instead."""
    try:
        yield
    except (UserError, ValueError) as error:
        error.args = (_POLICY_KEY.sub(f"{section}.", str(error)),)
        raise
