"""This script writes the tables of docs/reference/configuration.md from the keys' docstrings."""

import json
from collections.abc import Iterator
from pathlib import Path

from pydantic_core import to_jsonable_python

from nemo_rl.config.algorithms import ALGORITHMS, DEFAULT_ALGORITHM
from nemo_rl.config.ecosystem import OpenEnvConfig, VerifiersConfig
from nemo_rl.config.env import OwnEnvConfig, RewardConfig
from nemo_rl.config.mcp import McpServerConfig
from nemo_rl.config.reward_model import RewardModelConfig
from nemo_rl.config.section import Section
from nemo_rl.config.teacher import TeacherConfig

PAGE = Path(__file__).parents[1] / "docs" / "reference" / "configuration.md"
MARKER = "<!-- tools/config_reference.py writes the rest of this page. -->\n"
_HEADER = "| Key | Default | Meaning |\n|---|---|---|\n"
_SECTIONS = (
    "grpo",
    "loss_fn",
    "policy",
    "data",
    "env",
    "eval",
    "checkpointing",
    "logger",
    "cluster",
)
_AS_IN_POLICY = ("| `backend.", "| `dtensor_cfg.", "| `sequence_packing.", "| `dynamic_batching.")
_ABOUT_THE_TEACHER = (
    "Only [distillation](../algorithms/distillation.md) has this section. It also takes `backend`, "
    "`dtensor_cfg`,\n`sequence_packing` and `dynamic_batching`, with the keys and defaults that "
    "they have under `policy`."
)


def _rows(section: type[Section], prefix: str = "") -> Iterator[str]:
    """Yield a table row for each key. A key with no docstring is for a feature that we refuse."""
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from _rows(field.annotation, f"{prefix}{name}.")
        elif field.description:
            default = "required"
            if not field.is_required():
                default = f"`{json.dumps(to_jsonable_python(field.default))}`"
            meaning = " ".join(field.description.split())
            yield f"| `{prefix}{name}` | {default} | {meaning} |\n"


def _sections(algorithm: str) -> dict[str, type[Section]]:
    fields = ALGORITHMS[algorithm].config_class.model_fields
    return {name: field.annotation for name, field in fields.items() if name != "teacher"}


def _differences(algorithm: str) -> Iterator[str]:
    """Yield the rows of `algorithm` that the default algorithm's tables do not have."""
    default_sections = _sections(DEFAULT_ALGORITHM)
    for name, section in _sections(algorithm).items():
        listed = set(_rows(default_sections.get(name, Section), f"{name}."))
        yield from (row for row in _rows(section, f"{name}.") if row not in listed)


def current_page() -> str:
    """Return the page with its prose as it is, and its tables written anew."""
    page = PAGE.read_text().partition(MARKER)[0] + MARKER
    sections = _sections(DEFAULT_ALGORITHM)
    for name in _SECTIONS:
        page += f"\n### {name}\n\n{_HEADER}{''.join(_rows(sections[name]))}"
        if name == "env":
            page += "".join(_rows(OwnEnvConfig, "YOUR_NAME."))
            page += "".join(_rows(RewardConfig, "YOUR_NAME.rewards.N."))
            page += "".join(_rows(RewardModelConfig, "YOUR_NAME.rewards.N.kwargs."))
            page += "".join(_rows(McpServerConfig, "YOUR_NAME.mcp_servers.NAME."))
            page += "".join(_rows(OpenEnvConfig, "YOUR_NAME.openenv."))
            page += "".join(_rows(VerifiersConfig, "YOUR_NAME.verifiers."))
    rows = (row for row in _rows(TeacherConfig) if not row.startswith(_AS_IN_POLICY))
    page += f"\n### teacher\n\n{_ABOUT_THE_TEACHER}\n\n{_HEADER}{''.join(rows)}"
    for algorithm in ALGORITHMS:
        if algorithm != DEFAULT_ALGORITHM:
            page += f"\n### For {algorithm.upper()}\n\n"
            page += f"`nemo-rl {algorithm}` adds these keys, or gives them another default.\n\n"
            page += _HEADER + "".join(_differences(algorithm))
    return page


if __name__ == "__main__":
    PAGE.write_text(current_page())
