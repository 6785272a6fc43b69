"""This module defines the `env` section."""

from collections import Counter
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from nemo_rl.config.built_in_rewards import BUILT_IN_REWARDS
from nemo_rl.config.section import Count, Name, Number, Positive, Section
from nemo_rl.errors import did_you_mean

BUILT_IN_ENVIRONMENTS = ("math", "python", "first_integer")
CLASS_TERM = "environment"
"""Beside an environment's `rewards`, what its class gives is logged under this name."""


class ScoringConfig(Section):
    """These keys are common to the settings of every environment."""

    num_workers: Count = 8
    """Each reward or class runs in this many processes, but never more than there are cores."""
    timeout_seconds: Positive = 5.0
    """A reply that takes longer than this to score counts in `reward_errors`. It gets 0, or in
    training its group's lowest reward if that is lower.
    """


class MathConfig(ScoringConfig):
    """The `env.math` section sets up the built-in math reward."""

    math_verify_impl: Literal["hf_math_verify", "dapo_math_verify"] = "hf_math_verify"
    """This says where the reward finds a reply's answer. `hf_math_verify` takes the last box, and
    looks in the text if there is none. `dapo_math_verify` takes the last `Answer: X`, and gives 0
    if there is none.
    """


class CallConfig(ScoringConfig):
    """These keys are common to the environments that can call a function of the user's."""

    concurrency: Annotated[Count, Field(le=4096)] = 256
    """At most this many calls to the environment's `async def` rewards are in flight at a time,
    whatever the number of cores.
    """


class PythonConfig(CallConfig):
    """The `env.python` section names a reward function of the user's."""

    timeout_seconds: Positive = 60.0
    """A reply that takes longer than this to score counts in `reward_errors`. It gets 0, or in
    training its group's lowest reward if that is lower.
    """
    reward: Name | None = None
    """This names your reward function, as `path/to/file.py:function` or `module:function`."""


class RewardConfig(Section):
    """An entry of `env.NAME.rewards` is one term of the environment's reward."""

    path: Name
    """This names a built-in reward, or your own as `path/to/file.py:function` or `module:function`.
    """
    name: Name | None = None
    """The term is logged as `train/reward/<name>`. With null, it has the name of the function or of
    the built-in reward.
    """
    weight: Number = 1.0
    """The term is multiplied by this before it is added to the reward."""
    kwargs: dict[str, Any] = {}
    """These keyword arguments are also passed to the function. If `path` names a class, it is built
    with them, and the instance is called.
    """
    per: Literal["sample", "group"] = "sample"
    """With `sample`, the function is called for each sample. With `group`, it is called once for a
    group, as TRL calls its rewards, and returns a list.
    """

    @property
    def display_name(self) -> str:
        return self.name or self.path.rpartition(":")[2]

    @field_validator("path")
    @classmethod
    def _is_built_in_or_has_a_function(cls, path: str) -> str:
        if ":" not in path and path not in BUILT_IN_REWARDS:
            raise ValueError(
                f"no such built-in reward; {did_you_mean(path, BUILT_IN_REWARDS)} (For your own, "
                "write path/to/file.py:function or module:function.)"
            )
        return path

    @field_validator("name")
    @classmethod
    def _has_no_slash(cls, name: str | None) -> str | None:
        if name and "/" in name:
            raise ValueError("a slash divides the parts of a metric's name; use `_` instead")
        return name


class OwnEnvConfig(CallConfig):
    """This section defines an environment of the user's, with a class, rewards or both."""

    timeout_seconds: Positive = 60.0
    """If one call to a reward or to your class takes longer than this, its sample counts in
    `reward_errors`. It gets 0, or in training its group's lowest reward if that is lower.
    """
    rewards: list[RewardConfig] = []
    """The weighted sum of these is the reward. With `class_path`, they judge the finished
    conversation, and are added to what the class gave.
    """
    class_path: Name | None = None
    """This names a class that converses with the model, as `path/to/file.py:Class` or
    `module:Class`.
    """
    kwargs: dict[str, Any] = {}
    """These keyword arguments are also passed to the class."""

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if not (self.class_path or self.rewards):
            raise ValueError("nothing scores its replies; give it rewards or a class_path")
        if self.kwargs and not self.class_path:
            raise ValueError("kwargs is for a class_path; move it into an entry of rewards")
        return self

    @model_validator(mode="after")
    def _terms_have_distinct_names(self) -> Self:
        names = Counter(reward.display_name for reward in self.rewards)
        if self.class_path:
            names[CLASS_TERM] += 1
        if repeated := [name for name, count in names.items() if count > 1]:
            raise ValueError(
                f"more than one term would be logged as train/reward/{repeated[0]}; give each "
                "entry of rewards a name of its own"
            )
        return self


class EnvConfig(Section):
    """The `env` section holds each environment's settings, under the environment's name.

    To define an environment of their own, users add a key whose map has `rewards` or a
    `class_path`. The key cannot be one of `BUILT_IN_ENVIRONMENTS`.
    """

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, OwnEnvConfig] = Field(init=False)

    math: MathConfig = MathConfig()
    python: PythonConfig = PythonConfig()

    @property
    def own(self) -> dict[str, OwnEnvConfig]:
        """These are the user's own environments, by name."""
        return self.__pydantic_extra__

    @model_validator(mode="before")
    @classmethod
    def _others_have_rewards_or_a_class(cls, raw: Any) -> Any:
        if not isinstance(raw, dict):
            return raw
        for name in raw.keys() & cls.model_fields.keys():
            if isinstance(raw[name], dict) and "rewards" in raw[name]:
                raise ValueError(
                    f"{name} is built in and takes no rewards; list them under a name of your own, "
                    "such as env.task.rewards, and set data.default.env_name=task"
                )
        for name in raw.keys() - cls.model_fields.keys():
            if name in BUILT_IN_ENVIRONMENTS:
                raise ValueError(f"{name} is built in and has no settings; choose another name")
            if not (isinstance(raw[name], dict) and raw[name].keys() & {"rewards", "class_path"}):
                raise ValueError(
                    f"unknown key env.{name}; {did_you_mean(str(name), cls.model_fields)} (An "
                    f"environment of your own needs env.{name}.rewards or env.{name}.class_path.)"
                )
        return raw
