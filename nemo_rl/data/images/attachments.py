"""This module stores a row's attachments, which are its image files and template variables.

They go at the end of the tuple that is cached for the row. Format-1 checkpoints recognize a row by
the pickled bytes of that tuple, so a row with no attachments must get no extra entry.
"""

from collections.abc import Sequence
from typing import Any

from nemo_rl.data.chat.messages import Messages
from nemo_rl.data.formats.base import RowLabel
from nemo_rl.data.image_files import ImageFile
from nemo_rl.data.images.content_parts import images_in, without_images
from nemo_rl.data.images.processor import Processor


def extract_images(
    messages: Messages, processor: Processor, where: RowLabel
) -> tuple[Messages, list[ImageFile]]:
    """Check the images of a row's messages. Return the messages without them, and the images."""
    images = images_in(messages)
    if not images:
        return messages, []
    processor.require(where)
    return without_images(messages), [ImageFile.checked(image, where) for image in images]


def pack_attachments(files: Sequence[ImageFile], variables: dict[str, Any]) -> tuple[Any, ...]:
    """Return the entries to append to a checked row. There may be none."""
    return (*files, variables) if variables else tuple(files)


def unpack_attachments(attachments: Sequence[Any]) -> tuple[Sequence[ImageFile], dict[str, Any]]:
    """Return the image files and the template variables that `pack_attachments` was given."""
    if attachments and isinstance(attachments[-1], dict):
        return attachments[:-1], attachments[-1]
    return attachments, {}
