"""A test of several GPUs takes real cards if the machine has enough, and otherwise emulates."""

import torch


def lacks_cards(gpus):
    return torch.cuda.device_count() < gpus


def on_gpus(gpus):
    """Return the overrides that give a run `gpus` GPUs."""
    return (
        "cluster.device=cuda",
        f"cluster.gpus_per_node={gpus}",
        f"cluster.emulate_gpus={lacks_cards(gpus)}",
    )
