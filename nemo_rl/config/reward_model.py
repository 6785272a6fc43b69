"""This module defines the `kwargs` of an entry of `env.NAME.rewards` that is a reward model."""

from typing import Any

from pydantic import ValidationError

from nemo_rl.config.section import Count, Name, Section
from nemo_rl.errors import did_you_mean


class RewardModelConfig(Section):
    """These keys name a model that scores replies, and size its batches."""

    model_name: Name
    """With `path: reward_model`, this is a hub name or a folder of a sequence classifier with one
    output, or a step folder of `nemo-rl rm`.
    """
    max_batch_tokens: Count = 16_384
    """The reward model reads at most this many tokens at a time, padding included. A longer
    conversation counts in `reward_errors`.
    """
    chat_template_kwargs: dict[str, Any] = {}
    """These variables are passed to the reward model's own chat template."""

    @classmethod
    def check(cls, kwargs: dict[str, Any]) -> None:
        """Raise a `ValueError` that names the first fault of `kwargs`, if they have one."""
        if unknown := kwargs.keys() - cls.model_fields.keys():
            key = min(unknown)
            raise ValueError(f"a reward model has no {key}; {did_you_mean(key, cls.model_fields)}")
        try:
            cls(**kwargs)
        except ValidationError as error:
            fault = error.errors()[0]
            raise ValueError(f"a reward model's {fault['loc'][0]}: {fault['msg']}") from None
