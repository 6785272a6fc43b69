"""These tests say which values are secrets, by name, place and origin, and which stay readable."""

import json
from typing import get_args, get_origin
from unittest.mock import Mock

import pytest
import yaml

from nemo_rl import redaction
from nemo_rl.cli import main
from nemo_rl.config.load import load_config, to_yaml
from nemo_rl.config.section import Section
from nemo_rl.errors import UserError
from nemo_rl.redaction import (
    HIDDEN,
    redact,
    redact_assignments,
    without_known_secrets,
    without_secrets,
)
from nemo_rl.secret_names import is_secret
from nemo_rl.tracking import wandb_sink
from nemo_rl.tracking.sinks import SampleLog
from nemo_rl.tracking.tracker import Tracker

SECRET = "Zq81mVx0Planted"
VARIABLES = "policy.dtensor_cfg.env_vars"
KWARGS = "policy.generation.vllm_kwargs"
OWN_ENVIRONMENT = ["env.quiz.class_path=quiz.py:Quiz", "data.default.env_name=quiz"]


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    monkeypatch.setattr(redaction, "_hidden_anywhere", set())
    monkeypatch.setattr(redaction, "_hidden_at_key", set())


def saved(*overrides):
    return yaml.safe_load(to_yaml(load_config(overrides=overrides)))


def saved_kwargs(text, *overrides):
    return saved(f"{KWARGS}={text}", *overrides)["policy"]["generation"]["vllm_kwargs"]


def test_a_secrets_name_counts_in_any_case_and_position():
    names = """HF_TOKEN_WRITE OPENAI_API_KEY_PROD clientSecret MYSQL_PWD pwd accessToken2 APIKey
        x-api-key judge.apiKey HFTOKEN SECRETKEY api_keys WANDB_KEY_OLD DB_PASS_RO dbpass SLURM_JWT
        AWS_ACCESS_KEY_ID TOKEN_FOR_JUDGE auth_header Set-Cookie SENTRY_DSN privateKeyPem tokens
        SLACK_WEBHOOK_URL VLLM_API_KEY RAY_REDIS_PASSWORD GITHUB_PAT_CI myAPIKeys"""
    assert [name for name in names.split() if without_secrets({name: "zq"})[name] != HIDDEN] == []


def test_the_names_of_settings_are_no_secrets():
    names = """eos_token input_key max_new_tokens train_mb_tokens stop_token_ids tokenizer monkey
        tokenizer_mode additional_special_tokens image_token answer_key keyword author bypass path
        num_key_value_heads token_type HF_TOKEN_PATH SSH_AUTH_SOCK RAY_AUTH_MODE pattern"""
    assert [name for name in names.split() if is_secret(name, "auto")] == []


def sections(kind=Section):
    for subclass in kind.__subclasses__():
        yield subclass
        yield from sections(subclass)


def test_no_key_of_the_schema_is_a_secret_and_each_of_its_maps_is_free_form():
    # Sections may give one name different types, and a map may be optional.
    fields = [entry for kind in sections() for entry in kind.model_fields.items()]
    assert [name for name, _ in fields if is_secret(name, "auto")] == []
    maps = {
        name
        for name, field in fields
        if dict in map(get_origin, (field.annotation, *get_args(field.annotation)))
    }
    fixed = {name for name in maps if not redaction.is_free_form(("logger", name, "entry"))}
    assert fixed == {"hf_config_overrides"}


def test_a_number_is_hidden_only_where_it_is_no_count():
    hidden = {"password": 1234, "api_key": 77, "token": 123456789}
    counts = {"total_tokens": 100000000, "key": 3, "pass_at_k": 4, "use_auth_token": True}
    assert without_secrets(hidden | counts) == dict.fromkeys(hidden, HIDDEN) | counts


def test_a_secrets_name_covers_a_map_below_it_but_not_an_environment_of_that_name():
    assert saved_kwargs("{api_keys: {judge: zq}}") == {"api_keys": {"judge": HIDDEN}}
    shown = saved("env.secret_word.class_path=game.py:Game", "data.default.env_name=secret_word")
    assert shown["env"]["secret_word"]["class_path"] == "game.py:Game"


@pytest.mark.parametrize("key", [VARIABLES, "policy.generation.vllm_cfg.env_vars"])
def test_only_tuning_variables_show_their_values(key):
    variables = f"{{JUDGE: {SECRET}, LEVEL: 1, VLLM_API_KEY: zq, NCCL_DEBUG: INFO}}"
    config = load_config(overrides=[f"{key}={variables}"])
    shown = to_yaml(config)
    assert SECRET in config.model_dump_json() and "NCCL_DEBUG: INFO" in shown
    assert all(f"{name}: {HIDDEN}" in shown for name in ("JUDGE", "LEVEL", "VLLM_API_KEY"))
    assert shown.count(HIDDEN) == 3 and redact(f"step 1: 401 for {SECRET}").endswith(
        "1: 401 for <hidden>"
    )
    assert redact_assignments(f"{key}.OTHER=zq") == f"{key}.OTHER={HIDDEN}"
    assert redact_assignments(f"{key}.NCCL_DEBUG=INFO").endswith("=INFO")


@pytest.mark.parametrize(
    "key",
    [
        KWARGS,
        "policy.optimizer.kwargs",
        "policy.scheduler.kwargs",
        "policy.tokenizer.chat_template_kwargs",
        "logger.wandb",
        "env.quiz.kwargs",
    ],
)
def test_what_the_environment_puts_in_a_free_form_map_is_used_and_hidden(monkeypatch, key):
    monkeypatch.setenv("JUDGE", "zq81")
    scheduler = "policy.scheduler={_override_: true, name: torch.optim.lr_scheduler.ConstantLR}"
    config = load_config(overrides=[*OWN_ENVIRONMENT, scheduler, f"{key}.judge=${{oc.env:JUDGE}}"])
    assert "zq81" in config.model_dump_json() and f"judge: {HIDDEN}" in to_yaml(config)


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        ("'id ${oc.env:PIN}'", HIDDEN),
        ("[a, '${oc.env:PIN}']", ["a", HIDDEN]),
        ("'${add:${oc.decode:${oc.env:PIN}},1}'", HIDDEN),
        ("'${oc.decode:${oc.env:ACCOUNT}}'", {"id": HIDDEN}),
        ("'${oc.create:${oc.env:ACCOUNT}}'", {"id": HIDDEN}),
        ("'${logger.wandb.notes}'", HIDDEN),
        (f"'${{{VARIABLES}.SHORT}}'", HIDDEN),
        ("'${oc.env:OMP_NUM_THREADS}'", "3"),
        ("'${grpo.seed}'", 5),
    ],
)
def test_a_value_is_traced_through_references_and_resolvers(monkeypatch, value, shown):
    for name, text in {"PIN": "4711", "ACCOUNT": "{id: zq}", "OMP_NUM_THREADS": "3"}.items():
        monkeypatch.setenv(name, text)
    others = ["logger.wandb.notes=${oc.env:PIN}", f"{VARIABLES}.SHORT=zq", "grpo.seed=5"]
    assert saved_kwargs(f"{{entry: {value}}}", *others) == {"entry": shown}


def test_a_hidden_value_that_is_ordinary_blanks_out_nothing_else(monkeypatch):
    monkeypatch.setenv("ONE", "1")
    monkeypatch.setenv("PWD", "/home/some/project")
    variables = "{A: 1, B: training, C: 10000000, D: /scratch/run7, E: '${policy.model_name}'}"
    settings = ["logger.log_dir=/scratch/run7/logs", f"{KWARGS}={{a: '${{oc.env:ONE}}', b: '1'}}"]
    shown = saved(f"{VARIABLES}={variables}", *settings)
    assert json.dumps(shown).count(HIDDEN) == 6
    text = "step 1 of training, 10000000 tokens, /scratch/run7/logs, /home/some/project/rows.csv"
    assert redact(text) == text


def test_a_setting_does_not_uncover_the_variable_that_it_quotes():
    path = f"data.train.data_path=https://store.invalid/${{{VARIABLES}.JUDGE}}/rows.csv"
    assert SECRET not in json.dumps(saved(f"{VARIABLES}.JUDGE={SECRET}", path))


def test_model_settings_stay_readable_for_a_resume_to_compare(monkeypatch):
    monkeypatch.setenv("THETA", "5000000")
    settings = {"hidden_act": "gelu_pytorch_tanh", "num_key_value_heads": 2, "eos_token_id": [1, 2]}
    overrides = [
        f"policy.hf_config_overrides={settings}",
        "policy.hf_config_overrides.rope_theta=${oc.decode:${oc.env:THETA}}",
        f"{VARIABLES}.ACTIVATION=gelu_pytorch_tanh",
    ]
    expected = settings | {"rope_theta": 5000000}
    assert (
        saved(*overrides)["policy"]["hf_config_overrides"] == without_secrets(expected) == expected
    )


def test_variables_that_a_process_needs_at_its_start_still_go_through_ray(monkeypatch):
    """An actor gives Ray the variables that `without_secrets` leaves unchanged."""
    monkeypatch.setenv("JUDGE", "zq81")
    monkeypatch.setenv("LIBRARIES", "/opt/fabric/lib")
    early = {
        "LD_LIBRARY_PATH": "${oc.env:LIBRARIES}",
        "LD_PRELOAD": "${.ALLOCATOR}/lib/libjemalloc.so",
        "PYTHONPATH": "/opt/plugins",
        "CACHE": "/scratch/$USER/cache",
    }
    late = {"JUDGE": "${oc.env:JUDGE}", "OTHER": SECRET}
    config = load_config(overrides=[f"{VARIABLES}={early | late | {'ALLOCATOR': '/opt/jemalloc'}}"])
    variables = config.policy.dtensor_cfg.env_vars
    assert dict(variables.items() - without_secrets(variables).items()).keys() == late.keys()


@pytest.mark.parametrize(
    "text",
    [
        f"https://me:{SECRET}/b+c@hub.invalid/rows",
        f"https://me:a/{SECRET}@hub.invalid/rows",
        f"Server=db.invalid;Password={SECRET}",
        f"https://hub.invalid/rows?client_secret={SECRET}",
        f"Bearer {SECRET * 2}",
        f"hf_{SECRET * 3}",
        f"sk-proj-{SECRET * 2}",
    ],
)
def test_a_credential_of_a_known_form_needs_no_name(text):
    assert SECRET not in redact(f"cannot use {text} here")


@pytest.mark.parametrize(
    ("key", "text", "secret"),
    [
        (f"{KWARGS}.url", "https://me:swordfish@judge.invalid/v1", "swordfish"),
        (f"{KWARGS}.url", f"https://me:a%40{SECRET}@judge.invalid", f"a@{SECRET}"),
        (f"{KWARGS}.url", "https://admin:pw1@judge.invalid", "admin:pw1"),
        (f"{KWARGS}.url", f"https://{SECRET}@judge.invalid", SECRET),
        (f"{KWARGS}.db", f"Server=db.invalid;Password={SECRET};Database=a", SECRET),
        (f"{VARIABLES}.JUDGE", f"https://me:{SECRET}@judge.invalid", SECRET),
        ("data.train.data_path", f"https://hub.invalid/rows?sig={SECRET}", SECRET),
    ],
)
def test_a_credential_inside_a_setting_is_hidden_in_samples(key, text, secret):
    load_config(overrides=[f"{key}={text}"])
    assert secret not in str(without_known_secrets([f"cannot reach {text}", f"{secret} is wrong"]))


def test_samples_keep_a_urls_ordinary_parts_and_credentials_that_are_not_the_runs():
    load_config(overrides=[f"{KWARGS}.url=ssh://training@judge.invalid"])
    samples = ["training on judge.invalid", f"parse https://me:{SECRET}@hub.invalid"]
    assert without_known_secrets(samples) == samples


def test_a_secret_is_hidden_as_a_traceback_escapes_it(monkeypatch):
    monkeypatch.setenv("JUDGE_KEY_PROD", value := f"{SECRET}\\a\nsecond-line")
    assert redact(repr(KeyError(value))) == "KeyError('<hidden>')"


@pytest.mark.parametrize(
    "text",
    [
        "policy: {dtensor_cfg: {env_vars: {JUDGE: 'a${%s}'}}}",
        "policy: {dtensor_cfg: {env_vars: {JUDGE: 'a${%s'}}}",
        "policy: {dtensor_cfg: {env_vars: {JUDGE: @%s}}}",
        "policy: {dtensor_cfg: {env_vars: {JUDGE:%s}}}",
        "policy: {dtensor_cfg: {env_vars: {JUDGE %s}}}",
        "policy: {dtensor_cfg: {env_vars: [JUDGE=%s]}}",
        "logger: {wandb: {password: 'a${%s}'}}",
        "logger:\n  wandb:\n    api_key %s",
        "logger:\n  wandb:\n    mode: offline\n    api_key %s: [",
        "logger: {wandb: {pin: '${add:1,${oc.env:JUDGE}}'}}  # %s",
    ],
)
def test_a_mistake_around_a_hidden_value_is_refused_without_it(tmp_path, monkeypatch, text):
    monkeypatch.setenv("JUDGE", SECRET)
    (file := tmp_path / "run.yaml").write_text(
        "defaults: configs/quickstart.yaml\n" + text % SECRET
    )
    with pytest.raises(UserError) as caught:
        load_config(file)
    assert SECRET not in str(caught.value) and not caught.value.__cause__


def test_a_variable_that_is_not_set_is_still_named():
    with pytest.raises(UserError, match=r"JUDGE: .*'NOT_SET_ANYWHERE' not found"):
        load_config(overrides=[f"{VARIABLES}.JUDGE=${{oc.env:NOT_SET_ANYWHERE}}"])


def test_the_value_of_a_mistaken_flag_is_not_echoed(capsys):
    with pytest.raises(SystemExit):
        main(["config", "grpo.seed=1", "--hf-token", SECRET])
    shown = capsys.readouterr().err
    assert "unrecognized arguments: number 3" in shown and SECRET not in shown


def test_neither_the_log_folder_nor_wandb_gets_a_hidden_value(tmp_path, monkeypatch):
    wandb = Mock(init=lambda dir, id, config, settings: uploaded.append(config) or run)
    uploaded, run = [], Mock(resumed=False)
    monkeypatch.setattr(wandb_sink, "_import_wandb", lambda: wandb)
    logger = f"logger={{log_dir: {tmp_path}, wandb_enabled: true, tensorboard_enabled: false}}"
    own_config = "logger.wandb={_override_: true, config: {clientSecret: zq81}}"
    config = load_config(overrides=[logger, own_config, f"{VARIABLES}.JUDGE={SECRET}"])
    sample = {"response": f"401 for {SECRET}, see https://a.invalid?key=1", "answer": "1"}
    with Tracker(config, 1, "run", resumed=False) as tracker:
        tracker.log(1, {}, {"train": SampleLog.of([sample])})
    expected = "401 for <hidden>, see https://a.invalid?key=1"
    assert (
        json.loads((tracker.folder / "train_data_step1.jsonl").read_text())["response"] == expected
    )
    assert wandb.Table.call_args.kwargs["data"] == [[expected, "1"]]
    assert uploaded == [{"clientSecret": HIDDEN}]
