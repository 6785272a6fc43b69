"""This module defines `env.NAME.openenv` and `env.NAME.verifiers`."""

from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import Field, field_validator

from nemo_rl.config.section import Count, Name, Number, Section


class OpenEnvConfig(Section):
    """This names a running OpenEnv server, and says how the model's text reaches it."""

    url: Name
    """The server is at this address, such as `http://127.0.0.1:8000`."""
    num_seeds: Annotated[Count, Field(le=10_000_000)] = 1000
    """A source with no `data_path` or `dataset_name` has this many rows, each with a `seed`."""
    reset_columns: list[Name] = ["seed"]
    """These columns of the row are passed to the server's `reset`."""
    reset_kwargs: dict[str, Any] = {}
    """These keyword arguments are also passed to `reset`. A column of the same name wins."""
    action_field: Name | None = None
    """The whole reply is sent as this field of the action. With null, that happens if the action
    needs just one field of text. Otherwise the model must write the action as JSON.
    """
    observation_fields: list[Name] | None = None
    """The model sees these fields of an observation. With null, it sees all but `metadata`."""
    invalid_action_reward: Number = 0.0
    """A turn gets this reward if the reply holds no action, or the server rejects the action."""

    @field_validator("url")
    @classmethod
    def _is_a_web_address(cls, url: str) -> str:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.query:
            raise ValueError("write the server's address as http://HOST:PORT or https://HOST")
        return url.rstrip("/")


class VerifiersConfig(Section):
    """This names a taskset of the `verifiers` library, and the Python that it is installed in."""

    taskset: Name
    """This is the taskset's id, which is the name of its package."""
    python: Name
    """This is the interpreter of a virtual environment that has `verifiers` and the taskset."""
    runtime: Name
    """The harness runs in this runtime of verifiers, such as `docker` or `subprocess`."""
    harness: Name | None = None
    """This harness plays the tasks. `"null"`, in quotes, is a plain chat with the taskset's tools.
    With null, it is the taskset's own harness, or else `bash`.
    """
    settings: dict[str, Any] = {}
    """These are further keys of verifiers' own `env` config, such as `{taskset: {split: test}}`."""
    max_tasks: Count | None = None
    """Only this many of the taskset's first tasks are read. An endless taskset needs it."""
