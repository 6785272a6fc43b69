"""This benchmark times an on-policy GRPO step that trains while it generates, and one that waits.

uv run python -m benchmarks.train_while_generating [OVERRIDE ...]

The devices and the model are those of `benchmarks.async_overlap`. Here a reply ends when the random
model happens to sample its end token, so the lengths have a geometric distribution. The gain is
largest if generating takes about as long as training.
"""

import sys
import tempfile
from pathlib import Path

from benchmarks.async_overlap import SHAPE, compare, measure
from fixtures import tiny

PROMPTS, GROUP = 32, 8
RUN = (
    f"grpo={{num_prompts_per_step: {PROMPTS}, num_generations_per_prompt: {GROUP}}}",
    f"policy.train_global_batch_size={PROMPTS * GROUP}",
    "policy.generation.stop_token_ids=null",
)


def main(overrides: list[str]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        model = tiny.save_model(Path(scratch, "model"), **SHAPE)
        rows = [{"input": f"say {number}", "output": "-"} for number in range(10 * PROMPTS)]
        run = (*RUN, f"data.train.data_path={tiny.write_rows(Path(scratch, 'rows.jsonl'), rows)}")
        in_turn = measure(model, *run, "grpo.train_while_generating=false", *overrides)
        at_once = measure(model, *run, *overrides)
    compare(in_turn, at_once)


if __name__ == "__main__":
    main(sys.argv[1:])
