"""This benchmark times vLLM's rollouts with and without a draft, on one GPU and real weights.

uv run python -m benchmarks.speculation HuggingFaceTB/SmolLM2-135M-Instruct GSM8K.jsonl

One engine answers each `question` 16 times at temperature 1, and replies end where the model ends
them. Replies that were forced on would repeat themselves, and so flatter n-grams.
"""

import argparse
import asyncio
import tempfile
import time
from pathlib import Path
from statistics import median

import yaml

from benchmarks.processes import apart
from nemo_rl.cluster.actors import results
from nemo_rl.config.grpo_run import GRPORun
from nemo_rl.config.load import load_config
from nemo_rl.data.prompts import Prompt
from nemo_rl.generation.engine import Request, Response
from nemo_rl.generation.generator import Generator, RoutedRequest
from nemo_rl.run.generation import read_generation_inputs, with_allocation
from nemo_rl.run.launch import cluster_for
from nemo_rl.sampling import Sampling

GROUP, LONGEST_PROMPT = 16, 512
WARM_UP, TIMED = 1, 3
NGRAM = {
    "method": "ngram",
    "num_speculative_tokens": 3,
    "prompt_lookup_min": 2,
    "prompt_lookup_max": 4,
}
DRAFTS = {
    "none": None,
    "ngram": NGRAM,
    "ngram-tail": NGRAM | {"num_speculative_tokens_per_batch_size": [[1, 32, 3], [33, 1024, 0]]},
    "mtp": {"method": "mtp", "num_speculative_tokens": 2, "draft_sample_method": "probabilistic"},
}


def config_for(draft: str, options: argparse.Namespace) -> GRPORun:
    prompts = max(options.prompts)
    config = {
        "grpo": {
            "num_prompts_per_step": prompts,
            "num_generations_per_prompt": GROUP,
            "val_period": 0,
        },
        "policy": {
            "model_name": options.model,
            "precision": "auto",
            "train_global_batch_size": prompts * GROUP,
            "max_total_sequence_length": LONGEST_PROMPT + options.new_tokens,
            "generation": {
                "backend": "vllm",
                "max_new_tokens": options.new_tokens,
                "vllm_cfg": {"engines_per_gpu": 1},
                "vllm_kwargs": {"speculative_config": DRAFTS[draft]},
            },
        },
        "data": {
            "train": {"data_path": str(options.rows), "input_key": "question"},
            "default": {"output_key": "question", "env_name": "math"},
        },
    }
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "run.yaml"
        path.write_text(yaml.safe_dump(config))
        return load_config(path, options.set)


async def draw(generator: Generator, prompts: list[Prompt], limit: int) -> list[Response]:
    requests = [RoutedRequest(0, Request(it.tokens, GROUP, limit, Sampling())) for it in prompts]
    groups = await asyncio.gather(*generator.submit(requests, seed=None))
    return [response for group in groups for response in group]


def measure(draft: str, options: argparse.Namespace) -> None:
    """Print the sampled tokens per second for each number of prompts."""
    inputs, engine = read_generation_inputs(config_for(draft, options))
    config, rows = inputs.config, inputs.train_rows
    with cluster_for(inputs, checkpoints=None) as cluster:
        engine = with_allocation(engine, config, None, cluster)
        generator = Generator(cluster, engine, config.generation_devices)
        results(generator.start())
        generator.load_without_a_trainer()
        for count in options.prompts:
            rates, replies = [], []
            for turn in range(WARM_UP + TIMED):
                prompts = [rows[(turn * count + number) % len(rows)] for number in range(count)]
                start = time.perf_counter()
                drawn = cluster.loop.start(draw(generator, prompts, options.new_tokens)).result()
                if turn >= WARM_UP:
                    seconds = time.perf_counter() - start
                    rates.append(sum(len(reply.tokens) for reply in drawn) / seconds)
                    replies += drawn
            drafted = sum(reply.drafted for reply in replies)
            accepted = sum(reply.accepted for reply in replies)
            print(
                f"{draft}, {count * GROUP} samples: {median(rates):,.0f} tokens/s "
                f"({min(rates):,.0f} to {max(rates):,.0f}), a median reply of "
                f"{median(len(reply.tokens) for reply in replies):.0f} tokens, "
                f"{accepted:,} of {drafted:,} draft tokens accepted",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("rows", type=Path)
    parser.add_argument(
        "--drafts", nargs="+", choices=DRAFTS, default=["none", "ngram", "ngram-tail"]
    )
    parser.add_argument("--prompts", type=int, nargs="+", default=[1, 16], help="in each draw")
    parser.add_argument("--new-tokens", type=int, default=1024)
    parser.add_argument("--set", nargs="+", default=[], help="overrides of the config")
    arguments = parser.parse_args()
    for name in arguments.drafts:
        apart(measure, name, arguments)
