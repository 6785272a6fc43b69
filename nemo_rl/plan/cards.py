"""The memory of the cards that a run can be planned for."""

import re
from typing import NamedTuple

from nemo_rl.errors import UserError, did_you_mean

GIB = 2**30
UNNAMED = "GPU"
# What CUDA reports, which is less than the size that a card is sold as.
_GIB_OF = {
    "A10G": 22.0,
    "L4": 22.0,
    "L40S": 44.3,
    "A100-40GB": 39.3,
    "A100": 79.1,
    "H100": 79.1,
    "H200": 139.7,
    "B200": 178.3,
    "GB200": 184.0,
    "B300": 267.6,
    "GB300": 276.5,
}


class Card(NamedTuple):
    name: str
    bytes: int
    cores: int = 12
    """Of the host, for each card."""


def known_card(name: str) -> Card | None:
    """By our name for it, by its driver's or Ray's, or by a size such as 48GiB."""
    if size := re.fullmatch(r"([1-9]\d*(?:\.\d+)?) ?GiB", name, re.IGNORECASE):
        return Card(UNNAMED, int(float(size[1]) * GIB))
    words = set(re.split(r"[ -]", re.sub(r"40G\b", "40GB", name.upper())))
    matching = (
        Card(it, int(gib * GIB)) for it, gib in _GIB_OF.items() if {*it.split("-")} <= words
    )
    return next(matching, None)


def stated_card(gpu_type: str) -> Card:
    if card := known_card(gpu_type):
        return card
    raise UserError(
        f"cluster.gpu_type={gpu_type} is not a known card; give its memory, such as 48GiB, or its "
        f"name: {did_you_mean(gpu_type, _GIB_OF)}"
    )
