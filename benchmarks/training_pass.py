"""Time forward and backward over one long sample on one GPU, against a peer in bfloat16.

uv run python -m benchmarks.training_pass QWEN3_5_SLICE 16384 --automodel results/automodel

benchmarks/automodel.py says how to install NVIDIA's Automodel into that folder. Without the option,
the peer is stock transformers. Each side has a process of its own, since transformers picks its
kernels as it is imported. With no GPU a tiny model of the same family runs, as a rehearsal.
"""

import argparse
import copy
import math
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import transformers

from benchmarks import automodel
from benchmarks.processes import apart
from fixtures import real_shapes, tiny
from nemo_rl.batch.packing import pack
from nemo_rl.kernels.compiling import keep_caches
from nemo_rl.models.causal_lm import CausalLM
from nemo_rl.parallel.layout import Layout
from nemo_rl.parallel.parallelize import parallelize
from nemo_rl.parallel.shards import local
from nemo_rl.plan.gpus import peak_flops

SHAPES = ["GEMMA3_1B", *(name for name in vars(real_shapes) if name.endswith("_SLICE"))]
WARM_UP = 2
ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
Pass = Callable[[torch.Tensor], None]


def stock(config: transformers.PreTrainedConfig, arguments: argparse.Namespace) -> Pass:
    auto_class, text = transformers.AutoModelForCausalLM, config.get_text_config()
    if type(text) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        config = text
    else:  # Qwen-VL has a head only together with its tower.
        auto_class = transformers.AutoModelForImageTextToText
    with DEVICE:
        model = auto_class.from_config(config, dtype=torch.bfloat16)
    if arguments.checkpointed:
        model.gradient_checkpointing_enable()

    def run(tokens: torch.Tensor) -> None:
        ids = tokens[None].to(DEVICE)
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        model.zero_grad()

    return run


def our_model(config: transformers.PreTrainedConfig, checkpointed: bool = False) -> CausalLM:
    """Build our model. Its float32 master weights and gradients count towards its memory."""
    model = CausalLM(config)
    parallelize(model, Layout(activation_checkpointing=checkpointed), DEVICE)
    with DEVICE:
        initial = tiny.text_tensors(tiny.from_config(config).state_dict().items())
    for name, weight in model.state_dict().items():
        local(weight).copy_(initial[name])
    return model


def ours(config: transformers.PreTrainedConfig, arguments: argparse.Namespace) -> Pass:
    model = our_model(config, arguments.checkpointed)

    def run(tokens: torch.Tensor) -> None:
        row = model.pack([tokens], [torch.ones_like(tokens, dtype=torch.bool)])
        model(row, chunk_size=arguments.chunk_size).logprobs.unfiltered.mean().backward()
        model.zero_grad()

    return run


def config_of(shape: str) -> transformers.PreTrainedConfig:
    return transformers.AutoConfig.for_model(**copy.deepcopy(getattr(real_shapes, shape)))


def timed_config(shape: str) -> transformers.PreTrainedConfig:
    """Return the config of `shape`, or in a rehearsal that of a tiny model of its family."""
    config = config_of(shape)
    if ON_GPU:
        return config
    return tiny.model_config(config.model_type, vocab_size=64, initializer_range=0.1)


def ids_of(config: transformers.PreTrainedConfig) -> int:
    """Return the number below which the ids of random tokens lie."""
    return min(49_000, config.get_text_config().vocab_size)


def flops_per_token(arguments: argparse.Namespace) -> float:
    tokens = torch.zeros(arguments.length, dtype=torch.long)
    row = pack([tokens], [tokens == 0], torch.device("cpu"))
    return CausalLM(config_of(arguments.shape)).costs.training_flops(row) / arguments.length


def measure(side: str, arguments: argparse.Namespace) -> tuple[float, float]:
    """Return the median tokens a second, and the peak memory in GiB."""
    torch.manual_seed(0)
    if arguments.gib:
        total = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(arguments.gib * 2**30 / total)
    config = timed_config(arguments.shape)
    timer = partial(timed, arguments, ids_of(config))
    if side == "automodel":
        return automodel.fastest(config, DEVICE, arguments.automodel, arguments.variants, timer)
    return timer(side, {"ours": ours, "stock": stock}[side](config, arguments))


def timed(arguments: argparse.Namespace, ids: int, label: str, run: Pass) -> tuple[float, float]:
    """Time `run` on samples of tokens below `ids`, and print and return what `measure` does."""
    if ON_GPU:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    rates, generator = [], torch.Generator().manual_seed(0)
    for _ in range(WARM_UP + arguments.passes):
        tokens = torch.randint(3, ids, (arguments.length,), generator=generator)
        start = time.perf_counter()
        run(tokens)
        torch.get_device_module(DEVICE).synchronize()
        rates.append(arguments.length / (time.perf_counter() - start))
    rates = rates[WARM_UP:]
    rate = statistics.median(rates)
    speed = f"{label}: {rate:,.0f} tokens/s ({min(rates):,.0f} to {max(rates):,.0f})"
    if not ON_GPU:
        print(f"{speed}, in a rehearsal", flush=True)
        return rate, math.nan
    peak, gpu = torch.cuda.max_memory_allocated() / 2**30, torch.cuda.get_device_name()
    utilization = rate * flops_per_token(arguments) / (peak_flops(gpu) or math.nan)
    print(f"{speed}, {utilization:.0%} MFU, peak {peak:.1f} GiB, {gpu}", flush=True)
    if arguments.profile:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            run(tokens)
            torch.cuda.synchronize()
        print(
            profile.key_averages().table("self_cuda_time_total", 25, max_name_column_width=110),
            flush=True,
        )
    return rate, peak


@contextmanager
def group_of_one() -> Iterator[None]:
    if ON_GPU:
        torch.cuda.set_device(0)
    keep_caches()
    with tempfile.TemporaryDirectory() as scratch:
        backend = "nccl" if ON_GPU else "gloo"
        dist.init_process_group(backend, Path(scratch, "store").as_uri(), None, 1, 0)
        yield
        dist.destroy_process_group()


def run_side(side: str, arguments: argparse.Namespace) -> tuple[float, float] | None:
    if not ON_GPU:
        sys.modules["fla"] = None  # transformers would run its kernels, which need a GPU.
    with group_of_one():
        try:
            return measure(side, arguments)
        except torch.OutOfMemoryError:
            print(f"{side}: out of memory", flush=True)
            return None


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("length", type=int)
    parser.add_argument("--sides", nargs="+", choices=["ours", "automodel", "stock"])
    parser.add_argument("--automodel", type=Path, help="the folder that it is installed in")
    parser.add_argument(
        "--variants",
        nargs="+",
        choices=automodel.VARIANTS,
        help="of Automodel; by default each loss, and then the fastest with compiled blocks",
    )
    parser.add_argument("--checkpointed", action="store_true")
    parser.add_argument("--chunk-size", type=int, help="as policy.logprob_chunk_size")
    parser.add_argument("--passes", type=int, default=10)
    parser.add_argument("--gib", type=float, help="the most that torch may reserve")
    parser.add_argument("--profile", action="store_true", help="also list the slowest kernels")
    parsed = parser.parse_args(arguments)
    parsed.sides = parsed.sides or ["ours", "automodel" if parsed.automodel else "stock"]
    if "automodel" in parsed.sides:
        if not parsed.automodel:
            parser.error("give the folder that Automodel is installed in, with --automodel")
        if config_of(parsed.shape).model_type not in automodel.MODELS:
            parser.error(
                f"Automodel's side has no model for {parsed.shape}; use --sides ours stock"
            )
        if parsed.checkpointed:
            parser.error("Automodel's side has no --checkpointed; use --sides ours stock")
        automodel.check_installed(parsed.automodel)
    return parsed


def main(arguments: argparse.Namespace) -> None:
    outcomes = {side: apart(run_side, side, arguments) for side in arguments.sides}
    our_outcome = outcomes.pop("ours", None)
    for peer, outcome in outcomes.items():
        if our_outcome and outcome:
            (our_rate, our_peak), (rate, peak) = our_outcome, outcome
            memory = f", in {our_peak / peak:.0%} of the memory" if ON_GPU else ""
            print(f"Ours is {our_rate / rate:.2f} times as fast as {peer}{memory}.")


if __name__ == "__main__":
    main(parse(sys.argv[1:]))
