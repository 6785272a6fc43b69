import re
import runpy

from tests.functional.command import ROOT


def test_the_config_reference_is_that_of_the_schema():
    tool = runpy.run_path(str(ROOT / "tools/config_reference.py"))
    assert tool["PAGE"].read_text() == tool["current_page"](), "run tools/config_reference.py"


def test_links_between_pages_lead_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
    links = [
        page.parent / target
        for page in pages
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    ]
    assert links and [link for link in links if not link.exists()] == []
