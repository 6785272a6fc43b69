"""Where a row's images stand among its text.

A message's content is kept as one text with a mark for each image, so that what frames or searches
it need not know of images. The message lists them under `_IMAGES`, as the row states them.
"""

import re
from typing import Any

from nemo_rl.data.image_files import names_an_image
from nemo_rl.errors import UserError

IMAGE_MARK = "\U0010fffe"  # A code point that is reserved for a program's own use.

_IMAGES = f"{IMAGE_MARK}s"
_TAG = "<image>"

Message = dict[str, Any]


def is_parts(content: Any) -> bool:
    return isinstance(content, list) and {*map(type, content)} == {dict}


def column_images(row: dict[str, Any], where: str) -> list[Any]:
    """Data sets also have a column `image` for other things, such as the name of a container."""
    stated = row.get("images")
    if stated in (None, "", []):
        stated = row.get("image")
        is_named = isinstance(stated, str) and names_an_image(stated, where)
        if not (is_named or isinstance(stated, bytes | dict | list)):
            return []
    return stated if isinstance(stated, list) else [stated]


def flattened(messages: list[Message], row: dict[str, Any], where: str) -> list[Message]:
    """The column's images go to the parts that name none, or else to the `<image>` tags, or else
    ahead of the first message from the user."""
    if any(it.get("images") or it.get("image") for it in messages):
        raise UserError(
            f"{where}: a message names images beside its content; make them parts of the content, "
            "or move them to the row's column `images`"
        )
    spare = column_images(row, where)
    if not spare and all(isinstance(it["content"], str) for it in messages):
        return messages
    read = [_read(it["content"], where) for it in messages]
    texts, stated = [text for text, _ in read], [images for _, images in read]
    if spare and not any(stated):
        if any(_TAG in text for text in texts):
            stated = [[None] * text.count(_TAG) for text in texts]
            texts = [text.replace(_TAG, IMAGE_MARK) for text in texts]
        else:
            first = next((i for i, it in enumerate(messages) if it["role"] == "user"), 0)
            texts[first], stated[first] = IMAGE_MARK * len(spare) + texts[first], [*spare]
            spare = []
    if (wanted := sum(it.count(None) for it in stated)) != len(spare):
        raise UserError(
            f"{where}: the messages leave room for {wanted} image(s), and the images column has "
            f"{len(spare)}"
        )
    remaining = iter(spare)
    return [
        message
        | {"content": text}
        | ({_IMAGES: [next(remaining) if it is None else it for it in images]} if images else {})
        for message, text, images in zip(messages, texts, stated, strict=True)
    ]


def has_unfilled_tag(messages: list[Message]) -> bool:
    """It may be mere text, as in SVG, or stand for something in a column that was not read."""
    return any(tag in it["content"] for it in messages for tag in (_TAG, "<video>"))


def images_in(messages: list[Message]) -> list[Any]:
    return [image for message in messages for image in message.get(_IMAGES, ())]


def without_images(messages: list[Message]) -> list[Message]:
    """Their marks stay."""
    return [{key: it for key, it in message.items() if key != _IMAGES} for message in messages]


def with_tags(content: str) -> str:
    """For a person or a reward to read."""
    return content.replace(IMAGE_MARK, _TAG)


def with_parts(messages: list[Message]) -> list[Message]:
    """As a chat template expects them."""
    return [
        it | {"content": _parts(it["content"])} if IMAGE_MARK in it["content"] else it
        for it in messages
    ]


def _parts(content: str) -> list[dict[str, str]]:
    return [
        {"type": "image"} if it == IMAGE_MARK else {"type": "text", "text": it}
        for it in re.split(f"({IMAGE_MARK})", content)
        if it
    ]


def _read(content: str | list[dict[str, Any]], where: str) -> tuple[str, list[Any]]:
    """The marked text, and what each image part names, which may be nothing."""
    if isinstance(content, str):
        return content, []
    text, images = "", []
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
