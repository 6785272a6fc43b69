"""This module lists the memory and speed of the GPUs that we know."""

import re
from typing import NamedTuple

from nemo_rl.errors import UserError, did_you_mean

GIB = 2**30
UNNAMED = "GPU"
"""This is the name of a GPU that is known only by its size."""
# Each GPU has the GiB that CUDA reports, which is less than advertised, and its compute capability.
_GPUS = {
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
# These are dense bfloat16 FLOP/s. A GPU takes the first entry that its name contains.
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


class Speeds(NamedTuple):
    """These are the speeds that a prediction of time takes for one GPU, in bytes a second.

    `link`, `network` and `host` are assumptions, and have not been measured. Each is for one
    direction, and about 80% of what the makers state.
    """

    name: str
    flops: float
    """This is the peak FLOP/s in dense bfloat16."""
    memory: float
    link: float
    """This is the speed of NVLink, or of PCIe if the GPU has no NVLink."""
    linked_gpus: int | None = None
    """The link joins this many GPUs. None stands for those of one node."""
    network: float = 40e9
    """Each GPU is taken to have a network card of 400 Gb/s."""
    host: float = 20e9
    """This is the speed to and from host memory."""
    launch: float = 0.0045
    """The host takes this many seconds to launch a block's forward and backward pass.

    Hosts have been measured at 3.6 and at 5.8 ms, and this is within a quarter of both.
    """

    @property
    def is_hopper(self) -> bool:
        return _GPUS[self.name][1] == (9, 0)


# The memory's speed is 90% of the stated one, as a large copy reaches on an H200.
_SPEEDS = (
    Speeds("A10G", 70e12, 0.54e12, 20e9),
    Speeds("L4", 121e12, 0.27e12, 20e9),
    Speeds("L40S", 362e12, 0.78e12, 20e9),
    Speeds("A100-40GB", _PEAK_FLOPS["A100"], 1.4e12, 240e9),
    Speeds("A100", _PEAK_FLOPS["A100"], 1.8e12, 240e9),
    Speeds("H100", _PEAK_FLOPS["H100"], 3.0e12, 360e9),
    Speeds("H200", _PEAK_FLOPS["H200"], 4.3e12, 360e9),
    Speeds("B200", _PEAK_FLOPS["B200"], 7.2e12, 720e9),
    Speeds("GB200", _PEAK_FLOPS["GB200"], 7.2e12, 720e9, linked_gpus=64),
    Speeds("B300", _PEAK_FLOPS["B300"], 7.2e12, 720e9),
    Speeds("GB300", _PEAK_FLOPS["GB300"], 7.2e12, 720e9, linked_gpus=64),
)


class Gpu(NamedTuple):
    """This describes one GPU, as far as the plan needs it."""

    name: str
    bytes: int
    cores: int = 12
    """The host has this many CPU cores for each GPU. The default is a guess for an unknown host."""
    capability: tuple[int, int] | None = None
    """This is the CUDA compute capability, or None if it is unknown."""
    host_bytes: int | None = None
    """The GPU's node has this much host memory in all, or None if that is unknown."""


def known_gpu(name: str) -> Gpu | None:
    """Look a GPU up by our name for it, the driver's name, Ray's name, or a size like `48GiB`.

    `name` matches an entry of `_GPUS` if it contains all of that entry's words, so a variant such
    as `H100 NVL` gets the figures of `H100`. The result is None if nothing matches.
    """
    if size := re.fullmatch(r"([1-9]\d*(?:\.\d+)?) ?GiB", name, re.IGNORECASE):
        return Gpu(UNNAMED, int(float(size[1]) * GIB))
    words = set(re.split(r"[ -]", re.sub(r"40G\b", "40GB", name.upper())))
    for known_name, (gib, capability) in _GPUS.items():
        if set(known_name.split("-")) <= words:
            return Gpu(known_name, int(gib * GIB), capability=capability)
    return None


def configured_gpu(gpu_type: str) -> Gpu:
    """Return the GPU that `cluster.gpu_type` names, or refuse an unknown one."""
    if gpu := known_gpu(gpu_type):
        return gpu
    raise UserError(
        f"cluster.gpu_type={gpu_type} is not a known GPU; give its memory, such as 48GiB, or its "
        f"name: {did_you_mean(gpu_type, _GPUS)}"
    )


def speeds_of(gpu: Gpu) -> Speeds:
    """Return the speeds of `gpu`, or those of an H100 if it is not known."""
    known = known_gpu(gpu.name)
    name = known.name if known else "H100"
    return next(speeds for speeds in _SPEEDS if speeds.name == name)


def peak_flops(device_name: str) -> float | None:
    """Return the GPU's peak FLOP/s in dense bfloat16, or None if it is unknown."""
    return next((flops for gpu, flops in _PEAK_FLOPS.items() if gpu in device_name), None)
