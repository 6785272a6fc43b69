"""This benchmark times a few dense blocks under TP and SP, without async TP and with it.

uv run torchrun --nproc-per-node 8 -m benchmarks.async_tp

TP spans all the ranks that torchrun starts, which must be on one node. The blocks have the shapes
of Gemma3-27B, and the vocabulary is small, so that the head takes almost no time. With no GPU a
tiny model runs, as a rehearsal.
"""

import argparse
import statistics
import time

import torch
import torch.distributed as dist
import transformers

from benchmarks.ranks import add_rank_options, joined_ranks
from fixtures import real_shapes, tiny
from nemo_rl.kernels.compiling import keep_caches
from nemo_rl.models.causal_lm import CausalLM
from nemo_rl.parallel.layout import Layout
from nemo_rl.parallel.parallelize import parallelize
from nemo_rl.parallel.shards import local

WARM_UP, TIMED = 2, 10
SAMPLE_LENGTH = 2048
TOLERANCE = 0.05  # The two sides' gradients may differ only by bfloat16's rounding.


def random_model(layout: Layout, blocks: int, device: torch.device) -> CausalLM:
    """Build a model whose weights are the same with and without async TP."""
    config = tiny.model_config("gemma3_text")
    if device.type == "cuda":
        cut = {"num_hidden_layers": blocks, "vocab_size": 1024}
        config = transformers.AutoConfig.for_model(**real_shapes.GEMMA3_27B | cut)
    model = CausalLM(config)
    parallelize(model, layout, device)
    torch.manual_seed(dist.get_rank())
    for name, weight in model.state_dict().items():
        if "norm" not in name:  # Gemma3's norms multiply by 1 + weight.
            local(weight).normal_(std=0.02)
    return model


def time_passes(model: CausalLM, tokens: int) -> tuple[list[float], torch.Tensor]:
    """Return the milliseconds of each forward and backward pass, and this rank's gradient."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(3, model.config.vocab_size, (tokens,), generator=generator)
    samples = ids.split(SAMPLE_LENGTH)
    row = model.pack(samples, [torch.ones_like(sample, dtype=torch.bool) for sample in samples])
    synchronize, times = torch.get_device_module(model.mesh.device_type).synchronize, []
    for _ in range(WARM_UP + TIMED):
        model.zero_grad()
        synchronize()
        start = time.perf_counter()
        model(row).logprobs.unfiltered.mean().backward()
        synchronize()
        times.append(1000 * (time.perf_counter() - start))
    gradients = [local(weight.grad).flatten() for weight in model.parameters()]
    return times[WARM_UP:], torch.cat(gradients)


def compare(options: argparse.Namespace, device: torch.device) -> None:
    layouts = (
        Layout(
            tensor_parallel_size=dist.get_world_size(),
            sequence_parallel=True,
            async_tensor_parallel=is_async,
            activation_checkpointing=options.checkpointed,
        )
        for is_async in (False, True)
    )
    models = [random_model(layout, options.blocks, device) for layout in layouts]
    for tokens in options.tokens:
        (plain, expected), (overlapped, gradient) = (time_passes(it, tokens) for it in models)
        error = ((gradient - expected).norm() / expected.norm()).item()
        if not error < TOLERANCE:
            raise SystemExit(f"With {tokens:,} tokens, the gradients differ by {error:.3f}.")
        if dist.get_rank() == 0:
            ratio = statistics.median(plain) / statistics.median(overlapped)
            print(
                f"{tokens:,} tokens: {spread(plain)} without async TP and {spread(overlapped)} "
                f"with it, which is {ratio:.2f} times as fast. Gradients differ by {error:.4f}.",
                flush=True,
            )


def spread(times: list[float]) -> str:
    return f"{statistics.median(times):.1f} ms ({min(times):.1f} to {max(times):.1f})"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tokens", type=int, nargs="+", default=[4096, 16384, 65536], help="of a micro-batch"
    )
    parser.add_argument("--blocks", type=int, default=4)
    parser.add_argument("--checkpointed", action="store_true")
    add_rank_options(parser)
    arguments = parser.parse_args()
    keep_caches()
    with joined_ranks(arguments) as own_device:
        compare(arguments, own_device)
