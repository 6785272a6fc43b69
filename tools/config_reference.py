"""Write the tables of docs/configuration.md from the schema: `uv run tools/config_reference.py`."""

import json
from collections.abc import Iterator
from pathlib import Path

from pydantic_core import to_jsonable_python

from nemo_rl.config.schema import Config
from nemo_rl.config.section import Section

PAGE = Path(__file__).parents[1] / "docs" / "configuration.md"
MARKER = "<!-- tools/config_reference.py writes the rest of this page. -->\n"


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
    for name, field in Config.model_fields.items():
        page += f"\n### {name}\n\n| Key | Default | Meaning |\n|---|---|---|\n"
        page += "".join(_rows(field.annotation))
    return page


if __name__ == "__main__":
    PAGE.write_text(current_page())
