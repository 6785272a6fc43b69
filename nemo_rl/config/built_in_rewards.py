"""This module lists the built-in rewards that a `path` in `env.NAME.rewards` can name."""

BUILT_IN_REWARDS = {
    "math": "nemo_rl.environments.math.rewards:math_reward",
    "answer_line": "nemo_rl.environments.math.rewards:answer_line_reward",
    "first_integer": "nemo_rl.environments.first_integer:first_integer_reward",
}
