"""This module defines the `env` section."""

from collections import Counter
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, ValidationInfo, field_validator, model_validator

from nemo_rl.config.built_in_rewards import BUILT_IN_REWARDS, REWARD_MODEL
from nemo_rl.config.ecosystem import OpenEnvConfig, VerifiersConfig
from nemo_rl.config.mcp import McpServerConfig
from nemo_rl.config.reward_model import RewardModelConfig
from nemo_rl.config.section import Count, Name, Number, Positive, Section
from nemo_rl.errors import did_you_mean

BUILT_IN_ENVIRONMENTS = ("math", "python", "first_integer")
CLASS_TERM = "environment"
"""Beside an environment's `rewards`, what its class or agent gives is logged under this name."""

Kind = Literal["class", "tools", "agent"]
_KINDS: dict[str, Kind] = {
    "class_path": "class",
    "tools": "tools",
    "mcp_servers": "tools",
    "agent": "agent",
    "openenv": "class",
    "verifiers": "agent",
}
"""Each of these keys makes an environment converse with the model, in the way that it maps to."""
_DEFAULT_MAX_TURNS = 100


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
    """At most this many calls to the environment's `async def` rewards, tools and methods are in
    flight at a time, whatever the number of cores. At most this many episodes of an agent run.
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
    kwargs: dict[str, Any] = Field({}, validate_default=True)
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

    @property
    def model(self) -> RewardModelConfig | None:
        """These are the entry's `kwargs`, if it is a reward model."""
        return RewardModelConfig(**self.kwargs) if self.path == REWARD_MODEL else None

    @field_validator("kwargs")
    @classmethod
    def _suit_a_reward_model(cls, kwargs: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        if info.data.get("path") == REWARD_MODEL:
            RewardModelConfig.check(kwargs)
        return kwargs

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
    """This section defines an environment of the user's.

    It has `rewards`, something that converses with the model, or both.
    """

    timeout_seconds: Positive = 60.0
    """If one call to a reward or to your class takes longer than this, its sample counts in
    `reward_errors`. It gets 0, or in training its group's lowest reward if that is lower. An agent
    has this long from its start and from each reply, apart from waiting for the policy.
    """
    rewards: list[RewardConfig] = []
    """The weighted sum of these is the reward. After a conversation, they judge all of it, and are
    added to what a class or an agent gave.
    """
    class_path: Name | None = None
    """This names a class that converses with the model, as `path/to/file.py:Class` or
    `module:Class`.
    """
    tools: list[Name] = []
    """The model may call these functions, each named as `path/to/file.py:function` or
    `module:function`. The conversation ends at the first reply that calls none.
    """
    mcp_servers: dict[Name, McpServerConfig] = {}
    """The model may also call the tools of these MCP servers, each under a name of your choice."""
    max_tool_result_characters: Count = 20_000
    """A tool's result is cut to this length before the model sees it."""
    agent: Name | None = None
    """This names your agent, which calls the policy through an OpenAI-compatible endpoint, as
    `path/to/file.py:function` or `module:function`.
    """
    openenv: OpenEnvConfig | None = None
    """The model plays the environment of this OpenEnv server."""
    verifiers: VerifiersConfig | None = None
    """The model plays this taskset of the `verifiers` library."""
    kwargs: dict[str, Any] = {}
    """These keyword arguments are also passed to the class or the agent."""
    max_turns: Count | None = None
    """The policy replies at most this many times in an episode. With null, the limit is
    `grpo.max_rollout_turns`. If that is 1, every environment but a `class_path` gets 100.
    With null, `verifiers` always gets 100.
    """
    keep_reasoning: bool = False
    """If true, the model sees its earlier replies as it sampled them, even where the chat template
    would drop their reasoning. It is then trained on contexts that it does not get when served.
    """

    @property
    def kind(self) -> Kind | None:
        """This says what converses with the model. With None, one reply is scored."""
        return next((kind for key, kind in _KINDS.items() if getattr(self, key)), None)

    @property
    def gives_reward(self) -> bool:
        """It is true if the conversation itself gives a reward, beside any `rewards`."""
        return self.kind in ("class", "agent")

    @property
    def needs_prompts(self) -> bool:
        """It is false if the environment writes the first message itself, from the row."""
        return self.kind != "agent" and not self.openenv

    def turn_limit(self, max_rollout_turns: int) -> int:
        """Return how often the policy may reply in an episode, given `grpo.max_rollout_turns`."""
        if self.kind is None:
            return 1
        if (max_rollout_turns > 1 and not self.verifiers) or self.class_path:
            return self.max_turns or max_rollout_turns
        return self.max_turns or _DEFAULT_MAX_TURNS

    @model_validator(mode="after")
    def _converses_in_one_way(self) -> Self:
        given = [key for key in _KINDS if getattr(self, key)]
        if others := [key for key in given if not _go_together(key, given[0])]:
            raise ValueError(
                f"{given[0]} and {others[0]} would both run the conversation; keep one of them"
            )
        for key in ("max_turns", "keep_reasoning"):
            if getattr(self, key) and not given:
                raise ValueError(f"{key} is for a conversation; add one of {', '.join(_KINDS)}")
        return self

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if not (self.gives_reward or self.rewards):
            others = "" if self.kind else " or a class_path"
            raise ValueError(f"nothing scores its replies; give it rewards{others}")
        if self.kwargs and not (self.class_path or self.agent):
            raise ValueError(
                "kwargs is for a class_path or an agent; move it into an entry of rewards"
            )
        return self

    @model_validator(mode="after")
    def _terms_have_distinct_names(self) -> Self:
        names = Counter(reward.display_name for reward in self.rewards)
        if self.gives_reward:
            names[CLASS_TERM] += 1
        if repeated := [name for name, count in names.items() if count > 1]:
            raise ValueError(
                f"more than one term would be logged as train/reward/{repeated[0]}; give each "
                "entry of rewards a name of its own"
            )
        return self


def _go_together(key: str, other: str) -> bool:
    return key == other or _KINDS[key] == _KINDS[other] == "tools"


def defines_an_environment(section: Any) -> bool:
    """Say whether a section of `env`, not yet validated, is meant as an `OwnEnvConfig`."""
    return isinstance(section, dict) and bool(section.keys() & {"rewards", *_KINDS})


class EnvConfig(Section):
    """The `env` section holds each environment's settings, under the environment's name.

    To define an environment of their own, users add a key whose map has `rewards`, or a key such as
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

    def turn_limit(self, name: str, max_rollout_turns: int) -> int:
        """Return how often the policy may reply in an episode of the environment `name`."""
        return self.own[name].turn_limit(max_rollout_turns) if name in self.own else 1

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
            if not defines_an_environment(raw[name]):
                raise ValueError(
                    f"unknown key env.{name}; {did_you_mean(str(name), cls.model_fields)} (An "
                    f"environment of your own needs env.{name}.rewards or env.{name}.class_path, "
                    "or an agent.)"
                )
        return raw
