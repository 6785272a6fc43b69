"""A config file loads however it was saved, and one beyond a limit is refused."""

import pytest

from nemo_rl.config import merge
from nemo_rl.config.load import QUICK_START, load_config
from nemo_rl.errors import UserError

CLEAN = f"defaults: {QUICK_START}\ngrpo:\n  seed: 10\nlogger:\n  log_dir: '007'\n"


@pytest.fixture
def load(tmp_path):
    def written(text, encoding="utf-8"):
        (tmp_path / "run.yaml").write_bytes(text.encode(encoding))
        return load_config(tmp_path / "run.yaml")

    return written


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", " \r\n\r\n"),
        CLEAN.replace("\n", "\r"),
        "---\n" + CLEAN,
    ],
    ids=["BOM", "CRLF", "CR", "marker"],
)
def test_a_file_loads_however_it_was_saved(load, text):
    config = load(text)
    assert (config.grpo.seed, str(config.logger.log_dir)) == (10, "007") and config == load(CLEAN)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("'007'", "007", "line 5: YAML reads .* in base 8 or 60; put it in quotes"),
        (": 10", ": 010", "line 3: YAML reads .* leading zero"),
        ("'007'", "12:30", "line 5: YAML reads .* or a colon as a number"),
        ("  seed", "\tseed", "line 3, column 1; that line holds a tab"),
        ("  seed", "\xa0\xa0seed", "line 3 holds a no-break space"),
        ("seed: ", "seed:\xa0", "line 3 holds a no-break space"),
        ("seed", "Seed", "did you mean seed"),
        (": 10", ": !!int ten", "is not valid YAML"),
        (": 10", ": !!int", "does not fit its !! tag"),
        (": 10", ": !!timestamp ten", "does not fit its !! tag"),
        ("  log_dir: '007'\n", "", r"logger=null in .*run\.yaml"),
    ],
)
def test_what_yaml_would_misread_is_named(load, old, new, cause):
    with pytest.raises(UserError, match=cause):
        load(CLEAN.replace(old, new))


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_gives_the_same_config(load, encoding):
    text = CLEAN.replace("'007'", "résumé")
    assert load(text, encoding) == load(text) != load(CLEAN)


def test_an_override_keeps_its_leading_zeros():
    config = load_config(overrides=["logger.log_dir=007", "grpo.seed=010"])
    assert (str(config.logger.log_dir), config.grpo.seed) == ("007", 10)


def inherit(folder, levels, parents=1):
    (folder / "0.yaml").write_text(
        "policy: {model_name: m}\ndata: {train: {}}\ngrpo: {val_period: 0}"
    )
    for level in range(1, levels + 1):
        (folder / f"{level}.yaml").write_text(f"defaults: {[f'{level - 1}.yaml'] * parents}")
    return folder / f"{levels}.yaml"


def test_defaults_nest_16_levels_deep(tmp_path):
    assert load_config(inherit(tmp_path, 16)).policy.model_name == "m"
    with pytest.raises(UserError, match="more than 16 levels of `defaults`"):
        load_config(inherit(tmp_path, 17))


def test_shared_parents_are_read_once_and_may_not_multiply(tmp_path, monkeypatch):
    assert load_config(inherit(tmp_path, 2, parents=2)).policy.model_name == "m"
    read, parse = [], merge.parse_file
    monkeypatch.setattr(merge, "parse_file", lambda path: read.append(path) or parse(path))
    with pytest.raises(UserError, match="more than 100 files through `defaults`"):
        load_config(inherit(tmp_path, 15, parents=9))
    assert len(read) == 16


ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (ALIASES, "limit of 10000"),
        ("a: &a [*a]", "recursive aliases"),
        ("a: " + "[" * 32 + "]" * 32, "nest more than 32 deep"),
        ("- " * 400_000, "nest more than 32 deep"),
        ("#" * 1_000_001, "longer than the 1,000,000 characters"),
    ],
    ids=["aliases", "cycle", "nesting", "stack", "size"],
)
def test_a_file_beyond_a_limit_is_refused(load, text, cause):
    with pytest.raises(UserError, match=cause):
        load(text)
