"""Time forward and backward on one GPU with each choice of kernels, against the defaults.

uv run python -m benchmarks.backends fp8       # Gemma3-27B's layers, where matmuls dominate
uv run python -m benchmarks.backends graphs    # a narrow, deep model, where launches do
uv run python -m benchmarks.backends dense     # Gemma3-1B on a small micro-batch, where they do too

Vocabularies are cut to 4,096, so that the time is that of the blocks.
"""

import argparse
import statistics
import time
from typing import Any, NamedTuple

import torch
import transformers

from benchmarks.processes import apart
from benchmarks.training_pass import group_of_one
from fixtures import real_shapes
from nemo_rl.config.policy import PolicyConfig
from nemo_rl.models.causal_lm import CausalLM
from nemo_rl.parallel.shards import local
from nemo_rl.policy.backends import prepare

VOCABULARY, WARM_UP, TIMED = 4096, 3, 10
TE = {"backend": dict.fromkeys(("attn", "linear", "experts", "rms_norm"), "te")}
GRAPHS = {"cuda_graph_scope": ["attn", "moe_router", "moe_preprocess"]}


class Comparison(NamedTuple):
    """A comparison times one model on one row under several settings."""

    shape: dict[str, Any]
    samples: int
    length: int
    choices: dict[str, dict[str, Any]]
    """Each choice holds settings of `policy`. The first is the baseline."""


COMPARISONS = {
    "fp8": Comparison(
        real_shapes.GEMMA3_27B | {"num_hidden_layers": 6},
        samples=4,
        length=4096,
        choices={
            "bfloat16": {},
            "te": TE,
            "tensorwise": {"fp8_cfg": {"enabled": True, "recipe": "tensorwise"}},
            "blockwise": {"fp8_cfg": {"enabled": True, "recipe": "blockwise"}},
        },
    ),
    "graphs": Comparison(
        real_shapes.SMALL_MOE | {"num_hidden_layers": 24},
        samples=2,
        length=512,
        choices={"torch": {}, "torch-graphs": GRAPHS, "te": TE, "te-graphs": TE | GRAPHS},
    ),
    "dense": Comparison(
        real_shapes.GEMMA3_1B,
        samples=4,
        length=512,
        choices={"torch": {}, "torch-graphs": {"cuda_graph_scope": ["attn"]}},
    ),
}


def milliseconds(comparison: Comparison, choice: str) -> list[float]:
    settings = comparison.shape | {"vocab_size": VOCABULARY}
    with group_of_one():
        model = CausalLM(transformers.AutoConfig.for_model(**settings))
        policy = PolicyConfig(model_name="-", **comparison.choices[choice])
        prepare(model, policy, torch.device("cuda"))
        torch.manual_seed(0)
        for weight in map(local, model.parameters()):
            if weight.ndim > 1:
                weight.normal_(0, 0.02)
            else:
                weight.fill_(1)
        times = []
        for _ in range(WARM_UP + TIMED):
            tokens = torch.randint(VOCABULARY, (comparison.samples, comparison.length + 1))
            start = time.perf_counter()
            row = model.pack([*tokens], [*torch.ones_like(tokens, dtype=torch.bool)])
            model(row).logprobs.unfiltered.mean().backward()
            model.zero_grad()
            torch.cuda.synchronize()
            times.append(1000 * (time.perf_counter() - start))
        return times[WARM_UP:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comparison", choices=COMPARISONS)
    parser.add_argument("choices", nargs="*", help="by default, all")
    arguments = parser.parse_args()
    comparison, baseline = COMPARISONS[arguments.comparison], None
    print(apart(torch.cuda.get_device_name), flush=True)
    for choice in arguments.choices or comparison.choices:
        times = apart(milliseconds, comparison, choice)
        median = statistics.median(times)
        baseline = baseline or median
        print(
            f"{choice}: {median:.1f} ms ({min(times):.1f} to {max(times):.1f}), "
            f"{baseline / median:.2f} times as fast as the first",
            flush=True,
        )


if __name__ == "__main__":
    main()
