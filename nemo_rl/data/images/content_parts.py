"""This module records where a row's images stand among its text.

A message's content is kept as one string with an `IMAGE_MARK` for each image, so that code which
formats or searches it need not know about images. The message lists the images themselves under the
key `_IMAGES`, in the form that the row gave them.
"""

import re
from typing import Any

from nemo_rl.data.formats.base import RowLabel
from nemo_rl.data.image_files import names_an_image
from nemo_rl.errors import UserError

IMAGE_MARK = "\U0010fffe"  # A code point that is reserved for a program's own use.

_IMAGES = f"{IMAGE_MARK}s"
_TAG = "<image>"

Message = dict[str, Any]


def is_parts(content: Any) -> bool:
    """Say whether `content` is a list of one or more dicts, like the parts of a message."""
    return isinstance(content, list) and {*map(type, content)} == {dict}


def column_images(row: dict[str, Any], where: RowLabel) -> list[Any]:
    """Return the images in the row's `images` column, or else in its `image` column.

    Data sets also use `image` for other things, such as a Docker image's name. So text in `image`
    is ignored unless `names_an_image` accepts it.
    """
    cell = row.get("images")
    if cell in (None, "", []):
        cell = row.get("image")
        is_named = isinstance(cell, str) and names_an_image(cell, where)
        if not (is_named or isinstance(cell, bytes | dict | list)):
            return []
    return cell if isinstance(cell, list) else [cell]


def flatten_contents(
    messages: list[Message], row: dict[str, Any], where: RowLabel
) -> list[Message]:
    """Turn each message's content into one string with image marks, and attach its images.

    A content may be a list of parts, each of text or an image. The images in the row's `images` or
    `image` column fill, in order, the image parts that name no image of their own. If the messages
    have no image parts at all, the column's images replace the `<image>` tags in the text. If there
    are no tags either, the images go at the start of the first user message.

    A row is refused if the column's images are more or fewer than the parts or tags to fill. But if
    the column has no images, `<image>` tags stay as text.
    """
    if any(message.get("images") or message.get("image") for message in messages):
        raise UserError(
            f"{where}: a message names images beside its content; make them parts of the content, "
            "or move them to the row's column `images`"
        )
    unassigned = column_images(row, where)
    if not unassigned and all(isinstance(message["content"], str) for message in messages):
        return messages
    contents = [_text_and_images(message["content"], where) for message in messages]
    texts = [text for text, _ in contents]
    slots = [images for _, images in contents]  # None stands for an image from the column.
    if unassigned and not any(slots):
        if any(_TAG in text for text in texts):
            slots = [[None] * text.count(_TAG) for text in texts]
            texts = [text.replace(_TAG, IMAGE_MARK) for text in texts]
        else:
            roles = [message["role"] for message in messages]
            first = roles.index("user") if "user" in roles else 0
            texts[first] = IMAGE_MARK * len(unassigned) + texts[first]
            slots[first] = [None] * len(unassigned)
    wanted = sum(images.count(None) for images in slots)
    if wanted != len(unassigned):
        raise UserError(
            f"{where}: the messages leave room for {wanted} image(s), and the images column has "
            f"{len(unassigned)}"
        )
    remaining = iter(unassigned)
    flattened = []
    for message, text, images in zip(messages, texts, slots, strict=True):
        flat = message | {"content": text}
        if images:
            flat[_IMAGES] = [next(remaining) if image is None else image for image in images]
        flattened.append(flat)
    return flattened


def has_unfilled_tag(messages: list[Message]) -> bool:
    """Say whether a message still holds an `<image>` or `<video>` tag.

    The tag may be mere text, as in SVG, or stand for something in a column that was not read.
    """
    return any(tag in message["content"] for message in messages for tag in (_TAG, "<video>"))


def images_in(messages: list[Message]) -> list[Any]:
    """Return the images that `flatten_contents` attached to the messages, in order."""
    return [image for message in messages for image in message.get(_IMAGES, ())]


def without_images(messages: list[Message]) -> list[Message]:
    """Return the messages without their attached images. The marks stay in their text."""
    return [
        {key: value for key, value in message.items() if key != _IMAGES} for message in messages
    ]


def with_tags(content: str) -> str:
    """Replace each image mark with `<image>`, for a person or a reward to read."""
    return content.replace(IMAGE_MARK, _TAG)


def with_parts(messages: list[Message]) -> list[Message]:
    """Turn each content that has image marks into the list of parts that a template expects."""
    return [
        message | {"content": _parts(message["content"])}
        if IMAGE_MARK in message["content"]
        else message
        for message in messages
    ]


def _parts(content: str) -> list[dict[str, str]]:
    return [
        {"type": "image"} if segment == IMAGE_MARK else {"type": "text", "text": segment}
        for segment in re.split(f"({IMAGE_MARK})", content)
        if segment
    ]


def _text_and_images(content: str | list[dict[str, Any]], where: str) -> tuple[str, list[Any]]:
    """Return a content as text with image marks, and a list with each image part's image.

    The list has None for a part that names no image.
    """
    if isinstance(content, str):
        return content, []
    text = ""
    images = []
    for part in content:
        kind = part.get("type")
        if kind == "text" and isinstance(part.get("text"), str):
            text += part["text"]
        elif kind in ("image", "image_url"):
            named = (part.get(key) for key in ("image", "path", "url", "image_url"))
            images.append(next(filter(None, named), None))
            text += IMAGE_MARK
        else:
            raise UserError(
                f"{where}: a part of a message has the type text, with a text, or image; one here "
                f"has the type {kind} and the keys {', '.join(part)}"
            )
    return text, images
