"""This module lists the built-in rewards that a `path` in `env.NAME.rewards` can name."""

REWARD_MODEL = "reward_model"
BUILT_IN_REWARDS = {
    "math": "nemo_rl.environments.math.rewards:math_reward",
    "answer_line": "nemo_rl.environments.math.rewards:answer_line_reward",
    "first_integer": "nemo_rl.environments.first_integer:first_integer_reward",
    "exact_match": "nemo_rl.environments.builtin.exact_match:ExactMatch",
    "multiple_choice": "nemo_rl.environments.builtin.multiple_choice:MultipleChoice",
    "format": "nemo_rl.environments.builtin.format:Format",
    "judge": "nemo_rl.environments.builtin.judge:Judge",
    REWARD_MODEL: "nemo_rl.environments.reward_model:RewardModel",
}
