"""Compare the times that `nemo-rl plan --choose` predicts with passes on one GPU.

uv run python -m benchmarks.predicted_time [--shapes SHAPE ...]

Each pass is forward and backward over one sample, as in `benchmarks.training_pass`. One GPU has no
transfers, so this checks only the predicted computation.
"""

import argparse
import gc
import statistics
import time
from dataclasses import replace
from typing import Any

import torch

from benchmarks import training_pass
from fixtures import real_shapes
from nemo_rl.config.policy import PolicyConfig
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.plan.gpus import Gpu, speeds_of
from nemo_rl.plan.sizes import ModelSizes
from nemo_rl.plan.step_time import StepTimer

LENGTHS = {
    "GEMMA3_1B": (16384, 2048, 8192, 32768),
    "QWEN3_5_SLICE": (16384, 8192, 32768),
    "NEMOTRON_SLICE": (4096, 8192, 16384),
    "QWEN3_NEXT_SLICE": (16384,),
    "QWEN3_VL_SLICE": (16384,),
    "QWEN2_5_VL_SLICE": (16384,),
    "GLM4_5_SLICE": (16384,),
    "GLM4_SLICE": (16384,),
    "MINIMAX_M2_SLICE": (16384,),
    "MISTRAL_SLICE": (16384,),
    "MIXTRAL_SLICE": (16384,),
    "GPT_OSS_SLICE": (16384,),
    "DEEPSEEK_V3_SLICE": (8192,),
    "GEMMA2_SLICE": (16384,),
    "GEMMA4_SLICE": (16384,),
}
PASSES = 5
TOLERANCE = 0.25


def predicted(
    shape: dict[str, Any],
    length: int,
    gpu: str,
    samples: int = 1,
    launch: float | None = None,
    **settings: Any,
) -> float:
    """Return the seconds of a pass over `samples` of `length` tokens, under a policy's settings.

    `launch` replaces the `Speeds.launch` that the plan assumes.
    """
    policy = PolicyConfig(model_name="-", **settings)
    sizes = ModelSizes(ModelConfig.of(shape, {}, "the shape"), length)
    speeds = speeds_of(Gpu(gpu, 0))
    speeds = speeds._replace(launch=launch or speeds.launch)
    timer = StepTimer(policy, sizes, speeds, ranks=1, gpus_per_node=1)
    return timer.compute(replace(policy.layout, max_length=length), samples * length)


def measured(run: training_pass.Pass, length: int, ids: int) -> list[float]:
    seconds = []
    for _ in range(training_pass.WARM_UP + PASSES):
        tokens, start = torch.randint(3, ids, (length,)), time.perf_counter()
        run(tokens)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return seconds[training_pass.WARM_UP :]


def errors_of(shape: str) -> list[float]:
    """Print a line for each of the shape's lengths, and return the relative errors."""
    torch.manual_seed(0)
    config = training_pass.config_of(shape)
    run = training_pass.ours(config, training_pass.parse([shape, "0"]))
    gpu, errors = torch.cuda.get_device_name(), []
    for length in LENGTHS[shape]:
        seconds = measured(run, length, training_pass.ids_of(config))
        prediction = predicted(getattr(real_shapes, shape), length, gpu)
        median = statistics.median(seconds)
        errors.append(prediction / median - 1)
        print(
            f"{shape} {length}: predicted {1000 * prediction:.0f} ms, measured {1000 * median:.0f} "
            f"({1000 * min(seconds):.0f} to {1000 * max(seconds):.0f}), {errors[-1]:+.0%}, {gpu}",
            flush=True,
        )
    return errors


def main() -> bool:
    """Return whether every prediction is within the tolerance."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=LENGTHS, default=LENGTHS)
    shapes = parser.parse_args().shapes
    errors = []
    with training_pass.group_of_one():
        for shape in shapes:
            errors += errors_of(shape)
            torch.compiler.reset()
            gc.collect()
            torch.cuda.empty_cache()
    return max(map(abs, errors)) <= TOLERANCE


if __name__ == "__main__":
    raise SystemExit(not main())
