"""This module defines the `eval` section."""

from typing import Literal

from nemo_rl.config.generation import Fraction, TopK
from nemo_rl.config.section import Count, Folder, Name, Natural, NonNegative, Number, Section


class EvalConfig(Section):
    """The `eval` section says what `nemo-rl eval` samples, and how it is scored."""

    num_tests_per_prompt: Count | None = None
    """`nemo-rl eval` draws this many samples for each row, times its source's `repeat`. With null,
    it is `grpo.val_num_generations_per_prompt`.
    """
    k_value: Count | None = None
    """This is the K of pass@K and cons@K in `nemo-rl eval`. It is at most the number of samples of
    a row, which is also what null means.
    """
    metric: Literal["pass@k", "cons@k", "mean_reward"] = "pass@k"
    """`nemo-rl eval` reports this as each set's `score`, and judges a baseline by it. The other two
    are reported as well.
    """
    seed: Natural = 42
    """This seeds the sampling of `nemo-rl eval`."""
    save_path: Folder | None = None
    """`nemo-rl eval` writes its results and samples into this folder, and resumes from it. With
    null, it is a folder under `results/eval` that is named after the model and the settings.
    """
    baseline: Name | None = None
    """`nemo-rl eval` also scores this model, and compares the two on each row. It is a hub name, a
    folder or a checkpoint's step folder.
    """
    temperature: NonNegative | None = None
    """`nemo-rl eval` samples at this temperature, where 0 is greedy. With null, a row's only sample
    is drawn as in validation, and several are drawn as in training.
    """
    top_p: Fraction | None = None
    """`nemo-rl eval` samples with this `top_p`. Null means the same as for `temperature`."""
    top_k: TopK | None = None
    """`nemo-rl eval` samples with this `top_k`. Null means the same as for `temperature`."""
    correct_threshold: Number | None = None
    """A sample passes if its reward is at least this, in `nemo-rl eval` and in validation. With
    null, it is 1, or for a list of `rewards`, the sum of the positive weights of those that apply.
    """
    correct_reward: Name | None = None
    """If an environment has a reward of this name among its `rewards`, that one alone decides
    whether a sample passes. It must reach `correct_threshold`, or with null 1, before weighting.
    """
