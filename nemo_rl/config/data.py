"""This module defines the `data` section."""

import os
import re
from collections import Counter
from collections.abc import Collection
from pathlib import PurePath
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from nemo_rl.config.named_sets import NAMED_SETS, OWN_ROWS, NamedSet
from nemo_rl.config.section import Count, Name, Natural, NonNegative, Section
from nemo_rl.errors import did_you_mean
from nemo_rl.files import COMPRESSIONS

NO_REWARD = "no_reward"
"""As a source's `env_name`, this means that nothing scores its replies."""


class SourceConfig(Section):
    """A source is one data set, with how its rows are read and which reward scores them."""

    name: Name | None = None
    """Scores and logged samples call the source by this name. With null, it is the built-in data
    set's name, or else the stem of `data_path`. A second source of that name gets `-2` after it.
    """
    dataset_name: Name | None = None
    """This names a built-in data set, such as `GSM8K`. With null or `ResponseDataset`, the rows are
    your own, from `data_path`.
    """
    data_path: Name | None = None
    """The rows come from this file, glob, folder or hub data set. With a built-in data set, this is
    a local copy of it. With neither key, an OpenEnv or verifiers environment gives the rows.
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
    repeat: Count = 1
    """Each row of a validation source gets this many times as many samples. It still counts as one
    prompt.
    """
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
    under `env`. With null, it is `math`. A run with a teacher also takes `no_reward`, which
    scores nothing and needs no answers.
    """

    @field_validator("dataset_name")
    @classmethod
    def _is_known(cls, name: str | None) -> str | None:
        """Accept a name in any case and with any punctuation, and return its usual spelling."""
        if name is None:
            return None
        spellings = {_letters_and_digits(known): known for known in NAMED_SETS}
        if _letters_and_digits(name) not in spellings:
            raise ValueError(f"no such data set; {did_you_mean(name, NAMED_SETS)}")
        return spellings[_letters_and_digits(name)]

    @property
    def named(self) -> NamedSet:
        """This is the built-in data set that `dataset_name` names.

        Without a `dataset_name`, it is `ResponseDataset`, which supplies the default column names.
        """
        return NAMED_SETS[self.dataset_name or "ResponseDataset"]

    @property
    def names_data(self) -> bool:
        """If this is false, the rows can only come from the source's environment."""
        return bool(self.data_path or self.dataset_name)

    @property
    def display_name(self) -> str:
        """This is `name`, or else the name of its built-in data set, file or environment."""
        if not self.names_data:
            return self.name or self.environment
        is_own = self.dataset_name in (None, *OWN_ROWS)
        default = _stem(self.data_path or "") if is_own else self.dataset_name
        return self.name or default or ""

    @property
    def input_column(self) -> str:
        return self.input_key or self.named.input_key

    @property
    def output_column(self) -> str:
        return self.output_key or self.named.output_key

    @property
    def reply_columns(self) -> tuple[str, ...]:
        """In a source of pairs, these hold the chosen and the rejected replies."""
        return ()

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


def _letters_and_digits(name: str) -> str:
    return re.sub("[^a-z0-9]", "", name.lower())


def _stem(data_path: str) -> str:
    """Return the last part of a path without its suffixes. For a glob, that is its folder."""
    before_wildcard, *wildcards = re.split(r"[*?]", data_path)
    path = PurePath(os.path.abspath(os.path.dirname(before_wildcard) if wildcards else data_path))
    if path.suffix.lower() in COMPRESSIONS:
        path = path.with_suffix("")
    return path.stem if path.suffix[1:].isalpha() else path.name  # Keep the .5 of `set-v1.5`.


def _with_distinct_names(
    sources: list[SourceConfig], reserved: Collection[str]
) -> list[SourceConfig]:
    """Number each source whose default name is `reserved`, or is another source's."""
    taken = {*reserved, *(source.name for source in sources)}
    distinct = []
    for source in sources:
        name, number = source.display_name, 1
        while not source.name and name in taken:
            number += 1
            name = f"{source.display_name}-{number}"
        taken.add(name)
        distinct.append(source.model_copy(update={"name": name}) if number > 1 else source)
    return distinct


class DataConfig(Section):
    """The `data` section lists the sources of the training and validation rows."""

    max_input_seq_length: Count | None = None
    """GRPO drops a prompt with more tokens than this, as it does one that leaves no room for a
    response. SFT truncates a longer row, unless it is packed text, and DPO drops it.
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
        """These are the training sources, with `default` filled in and distinct names."""
        sources = [source.filled_from(self.default) for source in self.train]
        # Held-out rows are scored under their source's name, beside the validation sources.
        holds_out = any(source.split_validation_size for source in sources)
        reserved = [source.display_name for source in self.validation_sources if holds_out]
        return _with_distinct_names(sources, reserved)

    @property
    def validation_sources(self) -> list[SourceConfig]:
        """These are the validation sources, with `default` filled in and distinct names."""
        default = self.default.model_copy(update={"split_validation_size": None})
        sources = [source.filled_from(default) for source in self.validation or []]
        reserved = [source.name for source in self.train if source.name]
        return _with_distinct_names(sources, reserved)

    @property
    def scored_sources(self) -> list[SourceConfig]:
        """These are the training sources that hold rows out, and then the validation sources."""
        split = [source for source in self.train_sources if source.split_validation_size]
        return split + self.validation_sources

    @property
    def largest_repeat(self) -> int:
        return max((source.repeat for source in self.scored_sources), default=1)

    @property
    def has_validation(self) -> bool:
        return bool(self.scored_sources)

    @property
    def env_names(self) -> set[str]:
        """These name the environments that any source uses."""
        sources = self.train_sources + self.validation_sources
        return {source.environment for source in sources}

    @model_validator(mode="after")
    def _scores_can_be_told_apart(self) -> Self:
        for name, count in Counter(source.display_name for source in self.scored_sources).items():
            if count > 1:
                raise ValueError(f"{count} sources have name={name}; give each a name of its own")
        return self

    @model_validator(mode="after")
    def _only_validation_is_repeated(self) -> Self:
        for source in self.train_sources:
            if source.repeat > 1:
                raise ValueError(
                    f"repeat={source.repeat} reaches the training source {source.display_name}; "
                    "set it only in data.validation, and list a source twice to train on it twice"
                )
        return self
