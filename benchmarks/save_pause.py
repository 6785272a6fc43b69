"""Time how long a save stops training on one GPU, when it blocks and when it is in the background.

uv run python -m benchmarks.save_pause GEMMA3_1B --folder FOLDER_ON_THE_DISK_TO_TEST

The trainer has random float32 weights and AdamW's state. It trains on short samples in float32, so
that nothing is compiled, and so that it waits mostly for the host, which the write also needs.
"""

import argparse
import copy
import os
import shutil
import socket
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
import transformers

from benchmarks.planned_memory import randomize
from fixtures import real_shapes
from nemo_rl.batch.batch import Batch
from nemo_rl.config.policy import PolicyConfig
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.losses.cross_entropy import cross_entropy_loss
from nemo_rl.policy.trainer import Trainer
from nemo_rl.sampling import Sampling

TARGET = 0.25


def random_trainer(shape: str, device: torch.device, scratch: Path) -> Trainer:
    settings = copy.deepcopy(getattr(real_shapes, shape))
    transformers.AutoConfig.for_model(**settings).save_pretrained(scratch)
    base_model: Any = SimpleNamespace(
        config=ModelConfig.read(scratch, {}), float32_weights=frozenset(), load_into=randomize
    )
    return Trainer(PolicyConfig(model_name=shape, precision="float32"), base_model, device)


def seconds(function: Callable[..., object], *arguments: Any) -> float:
    start = time.perf_counter()
    function(*arguments)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def update(trainer: Trainer) -> None:
    samples = torch.randint(3, 200, (2, 128))
    batch = Batch.of([*samples[:, :1]], [*samples[:, 1:]])
    if not trainer.update([batch], Sampling(), cross_entropy_loss).applied:
        raise RuntimeError("the gradient was not finite, so the optimizer did not step")


def blocking(trainer: Trainer, folder: Path) -> float:
    pause = seconds(trainer.save, folder, True)
    print(f"blocking: paused {pause:.2f} s", flush=True)
    return pause


def background(trainer: Trainer, folder: Path) -> float:
    pause = seconds(trainer.copy_to_host, True)
    with ThreadPoolExecutor(1) as thread:
        writing = thread.submit(seconds, trainer.save_host_copy, folder)
        updates = [seconds(update, trainer)]
        while not writing.done():
            updates.append(seconds(update, trainer))
    print(
        f"background: paused {pause:.2f} s, wrote for {writing.result():.2f} s, and an update "
        f"meanwhile took {statistics.fmean(updates):.3f} s",
        flush=True,
    )
    return pause


def measure(arguments: argparse.Namespace, scratch: Path) -> bool:
    """Return whether the background pause is within `TARGET` of the blocking one, save for save."""
    device = torch.device(arguments.device)
    trainer = random_trainer(arguments.shape, device, scratch)
    _, *updates = (seconds(update, trainer) for _ in range(6))
    print(
        f"{trainer.policy.model.costs.parameters / 1e9:.2f}B parameters on "
        f"{torch.cuda.get_device_name() if device.type == 'cuda' else 'the CPU'}: "
        f"an update takes {statistics.fmean(updates):.3f} s"
    )
    pauses: dict[str, list[float]] = {}
    for way in arguments.ways:
        for _ in range(arguments.saves):
            pauses.setdefault(way, []).append(WAYS[way](trainer, scratch / "step"))
            shutil.rmtree(scratch / "step")
    if pauses.keys() != WAYS.keys():
        return True
    pairs = zip(pauses["background"], pauses["blocking"], strict=True)
    ratios = [short / long for short, long in pairs]
    print("background over blocking, save by save:", *(f"{ratio:.1%}" for ratio in ratios))
    return max(ratios) <= TARGET


WAYS = {"blocking": blocking, "background": background}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", help="a name in fixtures/real_shapes.py")
    parser.add_argument("--folder", help="where to write, by default the temporary folder")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=[*WAYS])
    parser.add_argument("--saves", type=int, default=2, help="how often to save in each way")
    parser.add_argument("--device", default="cuda:0")
    arguments = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = socket.if_indextoname(1)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        backend = "gloo" if arguments.device == "cpu" else "cpu:gloo,cuda:nccl"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        met = measure(arguments, Path(scratch))
        dist.destroy_process_group()
    raise SystemExit(not met)
