"""No secret reaches an error, a log or a saved config."""

import random
import sys
import traceback

import pytest
import yaml

from nemo_rl import cli, redaction
from nemo_rl.cli import main
from nemo_rl.config.load import QUICK_START, load_config, to_yaml
from nemo_rl.errors import UserError
from nemo_rl.redaction import redacted_output

SECRET = "hf_Zq81mVx0PlantedValue"
VARIABLES = "policy.dtensor_cfg.env_vars"


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    monkeypatch.setattr(redaction, "_hidden_anywhere", set())
    monkeypatch.setattr(redaction, "_hidden_at_key", set())


@pytest.fixture
def printed(capsys):
    def run(*overrides, status=0):
        assert main(["config", *overrides]) == status
        return "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(
    "override",
    [
        f"{VARIABLES}.HF_TOKEN={SECRET}",
        f"{VARIABLES}.AWS_SECRET_ACCESS_KEY={SECRET}",
        f"{VARIABLES}.PGPASSWORD={SECRET}",
        f"{VARIABLES}.JUDGE=${{oc.env:JUDGE_API_KEY}}",
        f"{VARIABLES}={{GITHUB_PAT: {SECRET}, COPY: 'Bearer ${{.GITHUB_PAT}}'}}",
        f"{VARIABLES}.HTTPS_PROXY=http://me:p@{SECRET}@proxy.invalid:3128",
        f"{VARIABLES}.ROWS=https://store.invalid/rows?version=2&X-Amz-Signature={SECRET}",
        f"policy.generation.vllm_cfg.env_vars.WANDB_API_KEY={SECRET}",
        f"policy.generation.vllm_kwargs.hf_token={SECRET}",
        f"logger.wandb.settings.api_key={SECRET}",
        f"logger.wandb.settings.x_extra_http_headers.Proxy-Authorization={SECRET}",
    ],
)
def test_a_secret_is_used_and_not_shown(printed, monkeypatch, override):
    if "oc.env" in override:
        monkeypatch.setenv("JUDGE_API_KEY", SECRET)
    shown = printed(override)
    assert SECRET not in shown and "<hidden>" in shown
    config = load_config(overrides=[override])
    assert SECRET in config.model_dump_json() and SECRET not in to_yaml(config)


def test_a_secret_is_hidden_in_lines_that_are_written_together(capsys):
    with redacted_output():
        load_config(overrides=[f"logger.wandb.api_key={SECRET}"])
        sys.stderr.writelines(["The key is ", SECRET])
    assert capsys.readouterr().err == "The key is <hidden>"


def test_ordinary_keys_are_no_secrets(printed):
    variables = {
        "TOKENIZERS_PARALLELISM": "false",
        "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
        "NCCL_IB_PKEY": "0x8001",
        "VLLM_MAX_TOKENS_PER_EXPERT": "163840000",
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
    }
    shown = printed(
        f"{VARIABLES}={variables}",
        "policy.tokenizer.chat_template_kwargs={eos_token: <|im_end|>}",
        "policy.generation={max_new_tokens: 7, vllm_kwargs: {hf_token: true}}",
        "data.train.input_key=question",
        "logger.wandb.notes=https://hub.invalid:8080/models/a@main?page=2",
    )
    assert "<hidden>" not in shown
    assert yaml.safe_load(shown)["policy"]["dtensor_cfg"]["env_vars"] == variables


@pytest.mark.parametrize(
    "override",
    [
        f"{VARIABLES}=[{{HF_TOKEN: {SECRET}}}]",
        f"{VARIABLES}=[HF_TOKEN={SECRET}]",
        "grpo.seed=${oc.env:JUDGE_API_KEY}",
        f"grpo.seed=https://me:{SECRET}@hub.invalid",
    ],
)
def test_an_error_does_not_echo_a_secret(printed, monkeypatch, override):
    if "oc.env" in override:
        monkeypatch.setenv("JUDGE_API_KEY", SECRET)
    shown = printed(override, status=2)
    assert SECRET not in shown and "<hidden>" in shown


def refusal(*arguments):
    """Return the error with its causes, as a caller of `load_config` would print it."""
    with pytest.raises(UserError) as caught:
        load_config(*arguments)
    return "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    "gap",
    [None, " ", "\n        ", "  # the judge's\n\n        "],
    ids=["override", "beside", "below", "far"],
)
@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (f"\xa0{SECRET}", "no-break space"),
        (f"!{SECRET}", "constructor for the tag"),
        (f"!it's{SECRET}", "constructor for the tag"),
        (f"!!int {SECRET}", "invalid literal"),
        (f"!!bool {SECRET}", "does not fit its !! tag"),
        (f"a${{{SECRET}", "no viable alternative"),
        (f"@{SECRET}", "cannot start any token"),
        (f"'{SECRET}", "unexpected end of stream"),
        ("[01234567]", "base 8 or 60; put it in quotes"),
    ],
)
def test_a_secret_that_yaml_misreads_is_refused_with_the_cause(tmp_path, value, cause, gap):
    file = tmp_path / "run.yaml"
    file.write_text(f"policy:\n  dtensor_cfg:\n    env_vars:\n      PASSWORD:{gap}{value}\n")
    shown = refusal(file) if gap else refusal(QUICK_START, [f"{VARIABLES}.PASSWORD={value}"])
    assert cause in shown and SECRET not in shown and "1234567" not in shown


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (
            "  seed: 1\n  val_period 2\n\n# a\n  x: 3",
            "line 4, column 3.*could not find expected ':'",
        ),
        ("  seed: 'a\n\n\n", "quoted scalar.*line 3, column 9"),
        ("  seed: [1, 2\n  x: 3", r"line 3, column 9.*expected ',' or '\]'"),
        ("\tseed: 1", "line 3, column 1; that line holds a tab"),
        ("---\nx: 1", "expected a single document.*line 3"),
        ("  seed: &a 1\n  x: &a 2", "duplicate anchor.*line 3"),
        ("  seed: \x1b", "control characters.*position"),
        ("  seed: a${b", "in grpo.seed"),
    ],
)
def test_a_secret_does_not_cost_another_mistake_its_cause_and_place(tmp_path, mistake, cause):
    file = tmp_path / "run.yaml"
    file.write_text(f"HF_TOKEN: {SECRET}\ngrpo:\n{mistake}\n")
    with pytest.raises(UserError, match=f"(?s){cause}"):
        load_config(file)


@pytest.mark.parametrize(
    "text",
    [
        "logger: {wandb: {api_key:%s}}",
        "{api_key=%s}",
        "HF_TOKEN=%s",
        "{api_key %s==}",
        "logger: {wandb: {api_key %s}}",
    ],
)
def test_a_secret_that_yaml_reads_as_part_of_a_key_is_refused(tmp_path, text):
    file = tmp_path / "run.yaml"
    file.write_text(text % SECRET)
    shown = refusal(file)
    assert "write a colon and a space" in shown and SECRET not in shown


@pytest.mark.parametrize("start", ["", "two"])
@pytest.mark.parametrize("rest", ["%s", "%s=", "%s==", "a=%s", "a.%s=[", "~%s", "data%s=1"])
def test_a_secret_that_a_space_cut_from_its_name_is_not_echoed(start, rest):
    shown = refusal(QUICK_START, [f"{VARIABLES}.PASSWORD={start}", rest % SECRET])
    assert "override 2" in shown and SECRET not in shown


@pytest.mark.parametrize("override", ["grpo.seed=7", "++grpo={seed: 7}"])
def test_an_override_may_follow_a_secret_that_is_empty(override):
    assert load_config(QUICK_START, [f"{VARIABLES}.PASSWORD=''", override]).grpo.seed == 7


@pytest.mark.parametrize("dashes", ["-", "--"])
def test_a_secret_that_looks_like_a_flag_is_not_echoed(capsys, dashes):
    with pytest.raises(SystemExit):
        cli.main(["config", f"{VARIABLES}.PASSWORD=", f"{dashes}z{SECRET}"])
    shown = capsys.readouterr().err
    assert "unrecognized arguments: number 3" in shown and SECRET not in shown


def test_spaces_around_the_equals_sign_are_no_part_of_a_name():
    config = load_config(QUICK_START, [f"{VARIABLES}.SOME_TOKEN = {SECRET}"])
    assert config.policy.dtensor_cfg.env_vars == {"SOME_TOKEN": SECRET}
    assert SECRET not in to_yaml(config)


def test_a_misspelt_section_gets_its_position_and_the_nearest_name():
    shown = refusal(QUICK_START, [f"{VARIABLES}.NO_TOKEN=1", "gpro.seed=1"])
    assert "override 2 has an unknown key" in shown and "did you mean grpo?" in shown


@pytest.mark.parametrize("value", ["@%s", "!%s", "!!int %s", "a${%s", "\xa0%s"])
def test_a_parse_error_quotes_no_value_even_under_an_ordinary_name(tmp_path, value):
    file = tmp_path / "run.yaml"
    file.write_text(f"logger:\n  log_dir: {value % SECRET}\n")
    in_file = refusal(file)
    in_override = refusal(QUICK_START, [f"logger.log_dir={value % SECRET}"])
    assert str(file) in in_file and "override 1 (logger.log_dir)" in in_override
    assert SECRET not in in_file + in_override


def test_a_short_secret_of_the_wrong_type_is_not_echoed():
    shown = refusal(QUICK_START, [f"{VARIABLES}.PASSWORD=[zq81]"])
    assert "put it in quotes" in shown and "zq81" not in shown


def test_no_stray_character_around_a_secret_brings_it_into_an_error(tmp_path):
    draw, file, refused = random.Random(0), tmp_path / "run.yaml", 0
    for _ in range(200):
        gap = draw.choice([" ", "\n        ", " |\n        ", "\n        - "])
        parts = ["      ", "HF_TOKEN:" + gap[0], *gap[1:], SECRET, *"\n      OTHER: x\n"]
        stray = draw.choice([*"!@&*%`'\"[]{},:#?|>-\t\n\xa0\x01", "${", "!!float "])
        parts.insert(draw.randrange(len(parts)), stray)
        file.write_text("policy:\n  dtensor_cfg:\n    env_vars:\n" + "".join(parts))
        shown = refusal(file)  # At the least, it names no model.
        refused += "is not valid YAML" in shown
        assert SECRET.lower() not in shown.lower(), parts
    assert refused > 50


@pytest.mark.parametrize("value", [f"é{SECRET}", f"{SECRET * 2}é", f"\n  {SECRET} # é"])
def test_a_file_that_is_not_utf8_is_refused_without_its_secret(tmp_path, value):
    file = tmp_path / "run.yaml"
    # Windows-1252 would be read, but has no letter for this byte.
    file.write_bytes(f"PASSWORD: {value}\n".encode().replace("é".encode(), b"\x81"))
    shown = refusal(file)
    assert "is not UTF-8 text" in shown and SECRET not in shown


@pytest.mark.parametrize("inherited", [False, True])
def test_a_url_given_as_the_file_is_refused_without_its_password(tmp_path, inherited):
    url, file = f"https://me:{SECRET}@hub.invalid/run.yaml", tmp_path / "run.yaml"
    file.write_text(f"defaults: {url}\n")
    shown = refusal(file if inherited else url)
    assert "cannot read" in shown and "@hub.invalid/run.yaml" in shown and SECRET not in shown


def test_a_key_under_a_listed_secret_is_refused_without_it():
    shown = refusal(QUICK_START, [f"data.HF_TOKEN=[{SECRET}]", "data.HF_TOKEN.0.a=1"])
    assert "looks inside a single value" in shown and SECRET not in shown


def test_a_listed_secret_is_hidden_under_another_name(printed):
    shown = printed(f"logger.wandb={{api_key: [{SECRET}], notes: '${{.api_key.0}}'}}")
    assert SECRET not in shown and shown.count("<hidden>") == 2


def test_an_override_given_as_the_file_is_refused_without_its_secret():
    shown = refusal(f"{VARIABLES}.HF_TOKEN={SECRET}")
    assert "cannot read" in shown and SECRET not in shown


def test_a_secret_typed_into_a_key_is_not_echoed():
    shown = refusal(QUICK_START, ["data.rows=[1]", f"data.rows.HF_TOKEN:{SECRET}=1"])
    assert "pick an entry by number" in shown and SECRET not in shown


@pytest.mark.parametrize(
    ("override", "advice"),
    [
        (f"{VARIABLES}.HF_TOKEN:{SECRET}", "write key=value or ~key"),
        (f"{VARIABLES}.HF_TOKEN-{SECRET}", "write key=value or ~key"),
        (f"{VARIABLES}={{HF_TOKEN: {SECRET}", "put text in quotes"),
        (f"~{VARIABLES}.HF_TOKEN={SECRET}", "the config does not set that key"),
        (f"{VARIABLES}.HF_TOKEN=[{SECRET}]", "put it in quotes"),
    ],
)
def test_the_advice_after_a_secret_is_kept(printed, override, advice):
    shown = printed(override, status=2)
    assert advice in shown and SECRET not in shown


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (
            ["config", "grpo.seed=1", "--confg", "a.yaml", f"{VARIABLES}.HF_TOKEN={SECRET}"],
            "unrecognized arguments: number 3,",
        ),
        (["config", f"--{VARIABLES}.HF_TOKEN={SECRET}"], "unrecognized arguments: number 2,"),
        (["export", "step_1", "out", SECRET], "unrecognized arguments: number 4,"),
        ([f"{VARIABLES}.HF_TOKEN={SECRET}", "config"], "HF_TOKEN=<hidden>"),
    ],
)
def test_a_mistyped_command_shows_no_secret(capsys, words, cause):
    with pytest.raises(SystemExit, match="2"):
        main(words)
    shown = capsys.readouterr().err
    assert SECRET not in shown and cause in shown


def test_a_traceback_shows_no_secret(printed, monkeypatch):
    monkeypatch.setattr(cli, "to_yaml", lambda config: {}[config.logger.wandb["api_key"]])
    assert "KeyError: '<hidden>'" in printed(f"logger.wandb.api_key={SECRET}", status=1)


def test_a_saved_config_asks_for_its_secret_again(printed, tmp_path):
    saved, token = tmp_path / "saved.yaml", f"{VARIABLES}.HF_TOKEN={SECRET}"
    saved.write_text(printed(token))
    complaint = printed("--config", str(saved), status=2)
    assert f"{VARIABLES}.HF_TOKEN in {saved} held a secret" in complaint
    assert printed("--config", str(saved), token) == saved.read_text()
