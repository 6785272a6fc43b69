"""This benchmark compares the two expert dispatchers on one layer, at the recipes' shapes.

uv run python -m benchmarks.dispatch traffic
uv run torchrun --nproc-per-node 8 -m benchmarks.dispatch time Qwen3.5-35B-A3B

`traffic` counts bytes on a CPU. `time` runs a forward and backward pass, with EP over all the ranks
that torchrun starts. Tokens choose their experts evenly at random.
"""

import argparse
import os
import statistics
import time
import warnings
from typing import NamedTuple

import torch
import torch.distributed as dist

from benchmarks.ranks import add_rank_options, joined_ranks
from fixtures.experts_layer import ExpertsLayer, Row, random_choices, random_experts, use_te
from nemo_rl.kernels.compiling import compiled
from nemo_rl.parallel.dispatch.route import Route
from nemo_rl.parallel.layout import Layout
from nemo_rl.parallel.mesh import Mesh

WARM_UP, TIMED = 2, 10
MIB = 2**20


class Shape(NamedTuple):
    experts: int
    width: int
    units: int
    activation: str
    top_k: int


SHAPES = {
    "Qwen3.5-35B-A3B": Shape(256, 2048, 512, "silu", 8),
    "Nemotron-3-Nano": Shape(128, 2688, 1856, "relu2", 6),
    "Qwen3-235B-A22B": Shape(128, 4096, 1536, "silu", 8),
}
# Each is a model, its EP size, and the ranks that one node has of an EP group.
RECIPES = [
    ("Nemotron-3-Nano", 4, 4),
    ("Nemotron-3-Nano", 8, 8),
    ("Qwen3.5-35B-A3B", 8, 8),
    ("Qwen3.5-35B-A3B", 8, 4),
    ("Qwen3.5-35B-A3B", 16, 8),
    ("Qwen3-235B-A22B", 32, 4),
]


def traffic(tokens: int) -> None:
    """Print the MiB of tokens in bfloat16 that leave rank 0 in one dispatch."""
    for name, ep, node_size in RECIPES:
        shape, nodes = SHAPES[name], ep // node_size
        chosen = random_choices(ep * tokens, shape.top_k, [*range(shape.experts)])
        owners = chosen[:tokens] // (shape.experts // ep)
        route = Route.of(chosen.view(node_size, -1, shape.top_k), shape.experts // ep, 0)
        rows = {
            "all_to_all": (
                ((owners > 0) & (owners < node_size)).sum(),
                (owners >= node_size).sum(),
            ),
            "fused": (route.is_served[:, 1:].sum(), (nodes - 1) * tokens),
        }
        for dispatcher, counts in rows.items():
            within, between = (2 * shape.width * count / MIB for count in counts)
            print(
                f"{name}, EP {ep} in nodes of {node_size}, {dispatcher}: {within:.0f} MiB within "
                f"the node, {between:.0f} MiB to other nodes"
            )


def time_one_layer(layout: Layout, options: argparse.Namespace, device: torch.device) -> str:
    shape, tokens = SHAPES[options.model], options.tokens
    mesh = Mesh.build(layout, "cuda", dist.group.WORLD)
    with device:
        experts = random_experts(*shape[:4])
        hidden = torch.randn(tokens, shape.width).bfloat16().requires_grad_()
        chosen = random_choices(tokens, shape.top_k, [*range(shape.experts)])
        weights = torch.rand(tokens, shape.top_k, requires_grad=True)
    if options.te:
        use_te(experts, options.te, options.fp8)
    layer = ExpertsLayer(experts, mesh, device, torch.bfloat16)
    experts.compute, experts.forward = compiled(experts.compute), compiled(experts.forward)
    row = Row(tokens)

    def run() -> None:
        if layout.activation_checkpointing:  # A recomputed block runs its forward pass twice.
            with torch.no_grad():
                layer(hidden, chosen, weights, row=row)
        layer(hidden, chosen, weights, row=row).backward(hidden.detach())

    times = []
    for _ in range(WARM_UP + TIMED):
        torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        run()
        torch.cuda.synchronize()
        times.append(1000 * (time.perf_counter() - start))
    times = times[WARM_UP:]
    peak = (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) / MIB
    torch.cuda.set_sync_debug_mode("warn")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run()
    torch.cuda.set_sync_debug_mode("default")
    syncs = sum("synchronizing" in str(warning.message) for warning in caught)
    return (
        f"{statistics.median(times):.1f} ms ({min(times):.1f} to {max(times):.1f}), "
        f"{syncs} host syncs, {peak:.0f} MiB at the peak"
    )


def compare_times(options: argparse.Namespace, device: torch.device) -> None:
    for dispatcher in ("all_to_all", "fused"):
        layout = Layout(
            expert_parallel_size=dist.get_world_size(),
            activation_checkpointing=options.checkpointed,
            dispatcher=dispatcher,
            dispatcher_num_sms=options.sms,
        )
        line = time_one_layer(layout, options, device)
        if dist.get_rank() == 0:
            print(f"{dispatcher}: {line}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["traffic", "time"])
    parser.add_argument("model", nargs="?", choices=SHAPES, default="Qwen3.5-35B-A3B")
    parser.add_argument("--tokens", type=int, default=4096, help="on each rank")
    parser.add_argument("--sms", type=int, default=Layout.dispatcher_num_sms)
    parser.add_argument("--te", choices=["grouped", "op fuser"], help="the experts' kernel")
    parser.add_argument("--fp8", choices=["tensorwise", "blockwise", "mxfp8"], help="with --te")
    parser.add_argument("--checkpointed", action="store_true")
    add_rank_options(parser)
    arguments = parser.parse_args()
    torch.manual_seed(int(os.environ.get("RANK", 0)))
    if arguments.what == "traffic":
        traffic(arguments.tokens)
    else:
        with joined_ranks(arguments) as own_device:
            compare_times(arguments, own_device)
