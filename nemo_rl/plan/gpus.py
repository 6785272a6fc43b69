"""The memory and speed of the cards that we know."""

import re
from typing import NamedTuple

from nemo_rl.errors import UserError, did_you_mean

GIB = 2**30
UNNAMED = "GPU"
# The GiB that CUDA reports, which is less than a card is sold as, and the compute capability.
_CARDS = {
    "A10G": (22.0, (8, 6)),
    "L4": (22.0, (8, 9)),
    "L40S": (44.3, (8, 9)),
    "A100-40GB": (39.3, (8, 0)),
    "A100": (79.1, (8, 0)),
    "H100": (79.1, (9, 0)),
    "H200": (139.7, (9, 0)),
    "B200": (178.3, (10, 0)),
    "GB200": (184.0, (10, 0)),
    "B300": (267.6, (10, 3)),
    "GB300": (276.5, (10, 3)),
}
# Dense bfloat16 FLOP/s, by the first of these that the card's name contains.
_PEAK_FLOPS = {
    "H100 PCIe": 756e12,
    "H100 NVL": 835e12,
    "H200 NVL": 835e12,
    "H100": 989e12,
    "H200": 989e12,
    "GB200": 2500e12,
    "GB300": 2500e12,
    "B200": 2250e12,
    "B300": 2250e12,
    "A100": 312e12,
}


class Gpu(NamedTuple):
    name: str
    bytes: int
    cores: int = 12
    """Of the host, for each card."""
    capability: tuple[int, int] | None = None


def known_gpu(name: str) -> Gpu | None:
    """By our name for it, by its driver's or Ray's, or by a size such as 48GiB."""
    if size := re.fullmatch(r"([1-9]\d*(?:\.\d+)?) ?GiB", name, re.IGNORECASE):
        return Gpu(UNNAMED, int(float(size[1]) * GIB))
    words = set(re.split(r"[ -]", re.sub(r"40G\b", "40GB", name.upper())))
    matching = (
        Gpu(it, int(gib * GIB), capability=capability)
        for it, (gib, capability) in _CARDS.items()
        if {*it.split("-")} <= words
    )
    return next(matching, None)


def configured_gpu(gpu_type: str) -> Gpu:
    if gpu := known_gpu(gpu_type):
        return gpu
    raise UserError(
        f"cluster.gpu_type={gpu_type} is not a known card; give its memory, such as 48GiB, or its "
        f"name: {did_you_mean(gpu_type, _CARDS)}"
    )


def peak_flops(device_name: str) -> float | None:
    return next((flops for gpu, flops in _PEAK_FLOPS.items() if gpu in device_name), None)
