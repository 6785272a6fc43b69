"""Writes the tables of docs/reference/configuration.md from the schema."""

import json
from collections.abc import Iterator
from pathlib import Path

from pydantic_core import to_jsonable_python

from nemo_rl.config.data import OwnEnvConfig
from nemo_rl.config.grpo_run import GRPORun
from nemo_rl.config.section import Section
from nemo_rl.config.sft import SFTRun

PAGE = Path(__file__).parents[1] / "docs" / "reference" / "configuration.md"
MARKER = "<!-- tools/config_reference.py writes the rest of this page. -->\n"
_HEADER = "| Key | Default | Meaning |\n|---|---|---|\n"


def _rows(section: type[Section], prefix: str = "") -> Iterator[str]:
    """Keys with no description belong to features that are refused."""
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from _rows(field.annotation, f"{prefix}{name}.")
        elif field.description:
            default = "required"
            if not field.is_required():
                default = f"`{json.dumps(to_jsonable_python(field.default))}`"
            yield f"| `{prefix}{name}` | {default} | {field.description} |\n"


def current_page() -> str:
    page = PAGE.read_text().partition(MARKER)[0] + MARKER
    sections = {name: field.annotation for name, field in GRPORun.model_fields.items()}
    for name in ("grpo", "loss_fn", "policy", "data", "env", "checkpointing", "logger", "cluster"):
        page += f"\n### {name}\n\n{_HEADER}{''.join(_rows(sections[name]))}"
        if name == "env":
            page += "".join(_rows(OwnEnvConfig, "YOUR_NAME."))
    page += f"\n### For SFT\n\nKeys that are added, or that have another default.\n\n{_HEADER}"
    for name, field in SFTRun.model_fields.items():
        shared = set(_rows(sections.get(name, Section), f"{name}."))
        page += "".join(row for row in _rows(field.annotation, f"{name}.") if row not in shared)
    return page


if __name__ == "__main__":
    PAGE.write_text(current_page())
