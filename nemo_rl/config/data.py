"""This module defines the `data` section."""

from pathlib import PurePath
from typing import Annotated, Any

from pydantic import Field, field_validator

from nemo_rl.config.named_sets import NAMED_SETS, NamedSet
from nemo_rl.config.section import Count, Name, Natural, NonNegative, Section
from nemo_rl.errors import did_you_mean


class SourceConfig(Section):
    """A source is one data set, with how its rows are read and which reward scores them."""

    name: Name | None = None
    """Scores and logged samples call the source by this name. With null, it is the built-in data
    set's name, or else the stem of `data_path`.
    """
    dataset_name: Name | None = None
    """This names a built-in data set, such as `GSM8K`. With null or `ResponseDataset`, the rows are
    your own, from `data_path`.
    """
    data_path: Name | None = None
    """The rows come from this file, glob, folder or hub data set. With a built-in data set, this is
    a local copy of it.
    """
    input_key: Name | None = None
    """This column holds the prompts. With null, it is the built-in data set's column, or else
    `input`. A row that has no value there may use a known column such as `messages` or `prompt`.
    """
    output_key: Name | None = None
    """This column holds GRPO's answers or SFT's replies, and a dot reaches into a nested column.
    With null, it is the built-in data set's column, or else `output`. A row with `prompt` may then
    use `completion` instead.
    """
    subset: Name | None = None
    """The rows come from this subset of a folder or a hub data set."""
    split: Name | None = None
    """The rows come from this split of a folder or a hub data set. With null, it is the built-in
    data set's split, or else `train`.
    """
    split_validation_size: Annotated[NonNegative, Field(lt=1)] | None = None
    """This fraction of a training source's distinct prompts is held out for validation."""
    seed: Natural | None = None
    """This seeds the choice of the held-out prompts. With null, the seed is 42."""
    prompt_file: Name | None = None
    """This file holds a template for a row's last user message, whose text replaces the one `{}`.
    Write any other brace twice.
    """
    system_prompt_file: Name | None = None
    """This file holds the system message for each conversation that does not start with its own."""
    continue_final_message: bool = False
    """If true, and a row ends with an assistant message, GRPO treats that message as the start of
    the response, and continues it. If false, such a message is left out of the prompt.
    """
    env_name: Name | None = None
    """This environment scores the responses: `math`, `python`, `first_integer`, or one of your own
    under `env`. With null, it is `math`.
    """

    @field_validator("dataset_name")
    @classmethod
    def _is_known(cls, name: str | None) -> str | None:
        """Accept a data set's name in any case, and return its usual spelling."""
        if name is None:
            return None
        spellings = {known.lower(): known for known in NAMED_SETS}
        if name.lower() not in spellings:
            raise ValueError(f"no such data set; {did_you_mean(name, NAMED_SETS)}")
        return spellings[name.lower()]

    @property
    def named(self) -> NamedSet:
        """This is the built-in data set that `dataset_name` names.

        Without a `dataset_name`, it is `ResponseDataset`, which supplies the default column names.
        """
        return NAMED_SETS[self.dataset_name or "ResponseDataset"]

    @property
    def display_name(self) -> str:
        """This is `name`, or else the built-in data set's name, or else the stem of `data_path`."""
        is_own = self.dataset_name in (None, "ResponseDataset", "openai_format")
        default = PurePath(self.data_path or "").stem if is_own else self.dataset_name
        return self.name or default or ""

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
        """It is true if the source's reward takes only text as an answer."""
        return self.environment in ("math", "first_integer")

    def filled_from(self, default: "SourceConfig") -> "SourceConfig":
        """Return this source with `default`'s values for the keys that it does not set.

        A key that is set to null counts as set.
        """
        return default.model_copy(update=self.model_dump(exclude_unset=True))


class DataConfig(Section):
    """The `data` section lists the sources of the training and validation rows."""

    max_input_seq_length: Count | None = None
    """GRPO drops a prompt with more tokens than this, as it does one that leaves no room for a
    response. SFT truncates a longer row, unless it is packed text.
    `policy.max_total_sequence_length` applies as well.
    """
    shuffle: bool = True
    """If true, the training rows are drawn in a new random order in each epoch."""
    train: Annotated[list[SourceConfig], Field(min_length=1)]
    """The training rows come from this source, or this list of sources."""
    validation: list[SourceConfig] | None = None
    """The validation rows come from this source or list of sources, in addition to any that the
    training sources hold out.
    """
    default: SourceConfig = SourceConfig()

    @field_validator("train", "validation", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, dict) else value

    @property
    def train_sources(self) -> list[SourceConfig]:
        """These are the training sources, with `default` filled in."""
        return [source.filled_from(self.default) for source in self.train]

    @property
    def validation_sources(self) -> list[SourceConfig]:
        """These are the validation sources, with `default` filled in."""
        return [source.filled_from(self.default) for source in self.validation or []]

    @property
    def has_validation(self) -> bool:
        holds_out = any(source.split_validation_size for source in self.train_sources)
        return bool(self.validation) or holds_out

    @property
    def env_names(self) -> set[str]:
        """These name the environments that any source uses."""
        sources = self.train_sources + self.validation_sources
        return {source.environment for source in sources}
