"""This module estimates the GPU memory of a run's reward models.

They are all on the run's first GPU. Every rank gets micro-batches of the same size, and every
engine the same memory, so that GPU is the one to plan for.
"""

from functools import cache
from pathlib import Path

from nemo_rl.checkpoint.classifier import count_parameters, read_classifier_config
from nemo_rl.checkpoint.hub import fetch
from nemo_rl.config.base_run import Config
from nemo_rl.environments.reward_model import GPU_DTYPE, activation_bytes
from nemo_rl.errors import UserError
from nemo_rl.policy.memory import overhead


def reward_model_bytes(config: Config) -> int:
    """Estimate the bytes that the reward models hold at all times."""
    models = config.reward_models
    return sum(_bytes(model.model_name, model.max_batch_tokens, Path.cwd()) for model in models)


def check_reward_models(config: Config) -> None:
    """Refuse a reward model that is none, or whose batches cannot hold a sample of full length."""
    length = config.policy.max_total_sequence_length
    for model in config.reward_models:
        read_classifier_config(fetch(model.model_name, "a reward's kwargs.model_name"))
        if model.max_batch_tokens < length:
            raise UserError(
                f"the reward model {model.model_name} has max_batch_tokens="
                f"{model.max_batch_tokens}, which cannot hold a sample of "
                f"policy.max_total_sequence_length={length}; raise it in the entry's kwargs"
            )


@cache
def _bytes(model_name: str, batch_tokens: int, working_folder: Path) -> int:
    """`working_folder` tells apart two models that have the same relative path."""
    config = read_classifier_config(fetch(model_name, "a reward's kwargs.model_name"))
    weights = GPU_DTYPE.itemsize * count_parameters(config)
    return weights + activation_bytes(config, batch_tokens) + overhead(ranks=1)
