"""This module generates the quick start's task, "pick the larger number", with no download."""

import random
from itertools import combinations

from nemo_rl.data.formats.base import Rows
from nemo_rl.errors import UserError

_HELD_OUT_PAIRS = 64


def larger_number_rows(split: str) -> Rows:
    """Yield two rows for each pair of numbers in the split, one for each order.

    A model that always copies the first number thus scores 0.5.
    """
    pairs = list(combinations(range(10, 100), 2))
    random.Random(0).shuffle(pairs)
    splits = {"validation": pairs[:_HELD_OUT_PAIRS], "train": pairs[_HELD_OUT_PAIRS:]}
    if split not in splits:
        raise UserError(f"larger_number has the splits train and validation, not {split}")
    for small, large in splits[split]:
        for first, second in ((small, large), (large, small)):
            question = f"Pick the larger number: {first} or {second}"
            yield f"larger_number ({split})", {"input": question, "output": str(large)}
