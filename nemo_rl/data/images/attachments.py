"""The optional end of a checked row: its image files, and then its template variables.

Checkpoints of format 1 recognize a row by its pickled bytes, so nothing is added to other rows.
"""

from collections.abc import Sequence
from typing import Any

from nemo_rl.data.image_files import ImageFile


def attached(files: Sequence[ImageFile], variables: dict[str, Any]) -> tuple[Any, ...]:
    return (*files, variables) if variables else tuple(files)


def detached(attachments: Sequence[Any]) -> tuple[Sequence[ImageFile], dict[str, Any]]:
    """Undo `attached`."""
    if attachments and isinstance(attachments[-1], dict):
        return attachments[:-1], attachments[-1]
    return attachments, {}
