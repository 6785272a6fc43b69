"""Whatever the pages point to exists: links, headings, files, Python names and config keys."""

import pkgutil
import re
import runpy
from pathlib import Path

import pytest

from nemo_rl.config.algorithms import ALGORITHMS
from nemo_rl.config.load import load_config

ROOT = Path(__file__).parents[2]
DOCS = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *DOCS, *ROOT.glob("3rdparty/*/README.md")]
# These pages name things on purpose that no longer exist, or that exist only in another project.
ABOUT_OTHER_VERSIONS = {ROOT / "CHANGELOG.md", ROOT / "docs/start/from-nemo-rl.md"}
CURRENT_PAGES = [page for page in PAGES if page not in ABOUT_OTHER_VERSIONS]
# The reader is told to create these.
READERS_OWN = {"nemo_rl/algorithms/my_algorithm.py", "nemo_rl.algorithms.my_algorithm"}

CODE_BLOCK = re.compile(r"^ *```.*?^ *```", re.DOTALL | re.MULTILINE)
LINK = re.compile(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)")
LINKED_DEFINITION = re.compile(r"\[`([\w.]+)`\]\(([^)]+\.py)\)")
FOLDERS = r"nemo_rl|tests|configs|examples|benchmarks|fixtures|tools|docs|3rdparty|\.ci"
PATH = re.compile(rf"(?<![\w/.-])(?:{FOLDERS})/[\w./*-]*[\w/*]")
PYTHON_NAME = re.compile(r"(?<![\w/.])nemo_rl(?:\.\w+)+")
BENCHMARK = re.compile(r"-m (benchmarks\.\w+)")
CONFIG_KEY = re.compile(
    r"(?<![\w/.-])(?:grpo|ppo|value|value_loss_fn|sft|dpo|rm|distillation|teacher|loss_fn|policy|data|eval|checkpointing|logger|cluster)(?:\.[a-z_0-9]+)++"
    r"(?!\()"  # A call such as policy.train(...) is Python.
)


def mentions(pattern, pages):
    """Return each match of `pattern` with its page. Finding none means that the pattern broke."""
    found = [(page, match) for page in pages for match in pattern.findall(page.read_text())]
    assert found
    return found


def anchors(page):
    """Return the anchors that GitHub gives to the headings of `page`."""
    headings = re.findall(r"^#+ (.*)", CODE_BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, path, anchor):
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def is_importable(name):
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True


def has_key(section, key):
    """Follow a dotted key. Anything may stand below a free-form map, a list or an unset section."""
    for name in key.split("."):
        fields = getattr(type(section), "model_fields", None)
        if fields is None:
            return section is None or isinstance(section, dict | list)
        if name not in fields:
            return False
        section = getattr(section, name)
    return True


@pytest.fixture(scope="module")
def default_configs():
    return [load_config(algorithm.default_config) for algorithm in ALGORITHMS.values()]


def test_the_config_reference_is_that_of_the_schema():
    tool = runpy.run_path(str(ROOT / "tools/config_reference.py"))
    assert tool["PAGE"].read_text() == tool["current_page"](), "run tools/config_reference.py"


def test_every_link_leads_to_a_file_and_a_heading():
    links = mentions(LINK, PAGES)
    assert [(page, link) for page, link in links if not leads_somewhere(page, *link)] == []


def test_the_index_lists_every_page():
    index = ROOT / "docs/index.md"
    listed = {index.parent / path for _, (path, _) in mentions(LINK, [index])}
    assert set(DOCS) - listed == {index}


def test_every_path_on_a_page_exists():
    paths = {path for _, path in mentions(PATH, CURRENT_PAGES)} - READERS_OWN
    assert [path for path in paths if not any(ROOT.glob(path.rstrip("/")))] == []


def test_every_page_that_the_code_names_exists():
    folders = ("nemo_rl", "configs", "examples", "tools")
    files = [file for folder in folders for file in (ROOT / folder).rglob("*")]
    code = [file for file in files if file.suffix in (".py", ".yaml", ".sh")]
    pages = mentions(re.compile(r"\bdocs/[\w/-]+\.md"), code)
    assert [(file, page) for file, page in pages if not (ROOT / page).exists()] == []


def test_every_python_name_on_a_page_exists():
    names = {name for _, name in mentions(PYTHON_NAME, CURRENT_PAGES)} - READERS_OWN
    assert [name for name in names if not is_importable(name)] == []


def test_every_benchmark_on_a_page_exists():
    files = {name.replace(".", "/") + ".py" for _, name in mentions(BENCHMARK, CURRENT_PAGES)}
    assert [file for file in files if not (ROOT / file).exists()] == []


def test_a_name_that_links_to_a_source_file_is_defined_there():
    missing = []
    for page, (dotted_name, path) in mentions(LINKED_DEFINITION, CURRENT_PAGES):
        source = (page.parent / path).read_text()
        for name in dotted_name.split("."):
            if not re.search(rf"\b(def|class) {name}\b|^{name}\b", source, re.MULTILINE):
                missing.append((page, dotted_name, path))
    assert missing == []


def test_every_config_key_on_a_page_exists(default_configs):
    keys = {key for _, key in mentions(CONFIG_KEY, CURRENT_PAGES)}
    keys = {key for key in keys if not key.endswith((".yaml", ".md", ".py"))}
    unknown = [key for key in keys if not any(has_key(config, key) for config in default_configs)]
    assert unknown == []


def test_a_wrong_heading_name_or_key_is_noticed(default_configs):
    page = ROOT / "docs/start/quickstart.md"
    assert leads_somewhere(page, "install.md", "requirements")
    assert not leads_somewhere(page, "install.md", "requirement")
    assert not leads_somewhere(page, "installing.md", "")
    assert not is_importable("nemo_rl.cli.no_such_function")
    assert not has_key(default_configs[0], "policy.generation.no_such_key")
    assert not has_key(default_configs[0], "policy.model_name.no_such_key")
