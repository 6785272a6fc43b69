"""The `data` and `env` sections."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, field_validator, model_validator

from nemo_rl.config.named_sets import NAMED_SETS, NamedSet
from nemo_rl.config.section import Count, Name, Natural, NonNegative, Positive, Section
from nemo_rl.errors import did_you_mean

BUILT_IN_ENVIRONMENTS = ("math", "python", "first_integer")


class SourceConfig(Section):
    dataset_name: Name | None = None
    """A named set, or ResponseDataset, which is the default."""
    data_path: Name | None = None
    """A file, a glob, a folder or a hub data set. For a named set: a local copy."""
    input_key: Name | None = None
    """The column of prompts; `input` by default."""
    output_key: Name | None = None
    """The column of answers; `output` by default. A dot reaches into a nested column."""
    subset: Name | None = None
    """The subset of a folder or a hub data set."""
    split: Name | None = None
    """The split of a folder or a hub data set; `train` by default."""
    split_validation_size: Annotated[NonNegative, Field(lt=1)] | None = None
    """The share of a training source's prompts to hold out for validation."""
    seed: Natural | None = None
    """Seeds that split; 42 by default."""
    prompt_file: Name | None = None
    """A template whose one {} takes the input."""
    system_prompt_file: Name | None = None
    """A file that holds the system message."""
    continue_final_message: bool = False
    """GRPO continues a row's last assistant message as a prefill, and does not leave it out."""
    env_name: Name | None = None
    """The reward: math (the default), python, first_integer, or a name of yours under env."""

    @field_validator("dataset_name")
    @classmethod
    def _is_known(cls, name: str | None) -> str | None:
        known = {known.lower(): known for known in NAMED_SETS}
        if name is not None and name.lower() not in known:
            raise ValueError(f"no such data set; {did_you_mean(name, NAMED_SETS)}")
        return name and known[name.lower()]

    @property
    def named(self) -> NamedSet:
        return NAMED_SETS[self.dataset_name or "ResponseDataset"]

    @property
    def input_column(self) -> str:
        return self.input_key or self.named.input_key

    @property
    def output_column(self) -> str:
        return self.output_key or self.named.output_key

    @property
    def environment(self) -> str:
        return self.env_name or "math"

    @property
    def needs_text(self) -> bool:
        """Whether the source's reward takes only text as an answer."""
        return self.environment in ("math", "first_integer")

    def filled_from(self, default: "SourceConfig") -> "SourceConfig":
        """This source, with `default` for keys that it does not state. A stated null stays."""
        return default.model_copy(update=self.model_dump(exclude_unset=True))


class DataConfig(Section):
    max_input_seq_length: Count | None = None
    """GRPO drops longer prompts, and those with no room for a response. SFT truncates."""
    shuffle: bool = True
    """Draw training rows in a new order each epoch."""
    train: Annotated[list[SourceConfig], Field(min_length=1)]
    """One source or a list."""
    validation: list[SourceConfig] | None = None
    """One source or a list, added to whatever the training sources hold out."""
    default: SourceConfig = SourceConfig()

    @field_validator("train", "validation", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, dict) else value

    @property
    def train_sources(self) -> list[SourceConfig]:
        return [source.filled_from(self.default) for source in self.train]

    @property
    def validation_sources(self) -> list[SourceConfig]:
        return [source.filled_from(self.default) for source in self.validation or []]

    @property
    def has_validation(self) -> bool:
        return bool(self.validation) or any(it.split_validation_size for it in self.train_sources)

    @property
    def env_names(self) -> set[str]:
        sources = self.train_sources + self.validation_sources
        return {source.environment for source in sources}


class ScoringConfig(Section):
    num_workers: Count = 8
    """Processes that score replies, up to the number of cores."""
    timeout_seconds: Positive = 5.0
    """A reply that takes longer scores 0, and counts in train/reward_errors."""


class MathConfig(ScoringConfig):
    math_verify_impl: Literal["hf_math_verify", "dapo_math_verify"] = "hf_math_verify"
    """dapo_math_verify is for replies that end in `Answer: X`."""


class PythonConfig(ScoringConfig):
    timeout_seconds: Positive = 60.0
    """A reply that takes longer scores 0, and counts in train/reward_errors."""
    reward: Name | None = None
    """path/to/file.py:function or module:function."""


class OwnEnvConfig(ScoringConfig):
    timeout_seconds: Positive = 60.0
    """For one turn. A conversation with a longer one scores 0, and counts as a reward error."""
    class_path: Name
    """path/to/file.py:Class or module:Class."""
    kwargs: dict[str, Any] = {}
    """Further arguments for the class."""


class EnvConfig(Section):
    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, OwnEnvConfig] = Field(init=False)

    math: MathConfig = MathConfig()
    python: PythonConfig = PythonConfig()

    @property
    def own(self) -> dict[str, OwnEnvConfig]:
        """The user's, by name."""
        return self.__pydantic_extra__

    @model_validator(mode="before")
    @classmethod
    def _others_name_a_class(cls, stated: Any) -> Any:
        for name in stated.keys() - cls.model_fields.keys() if isinstance(stated, dict) else ():
            if name in BUILT_IN_ENVIRONMENTS:
                raise ValueError(f"{name} is built in and has no settings; choose another name")
            if not (isinstance(stated[name], dict) and "class_path" in stated[name]):
                raise ValueError(
                    f"unknown key env.{name}; {did_you_mean(str(name), cls.model_fields)} (An "
                    f"environment of your own needs env.{name}.class_path.)"
                )
        return stated
