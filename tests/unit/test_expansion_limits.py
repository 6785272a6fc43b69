"""A small config cannot expand into a huge one through `${...}` or aliases."""

import pytest
import yaml

from nemo_rl.config.load import QUICK_START, load_config
from nemo_rl.errors import UserError

FORMS = {
    "text": lambda name: f"${{.{name}}}${{.{name}}}",
    "list": lambda name: [f"${{..{name}}}"] * 2,
    "resolver": lambda name: f"${{mul:${{.{name}}},${{.{name}}}}}",
    "select": lambda name: f"${{oc.select:.{name},0}}${{oc.select:.{name},0}}",
}


def load(folder, **sections):
    file = folder / "run.yaml"
    file.write_text(yaml.safe_dump({"defaults": str(QUICK_START), **sections}, sort_keys=False))
    return load_config(file)


def doubling(form, levels, first=1):
    """The largest value comes first, so that nothing smaller has been counted before it."""
    return {f"a{n}": FORMS[form](f"a{n - 1}") for n in range(levels, 0, -1)} | {"a0": first}


@pytest.mark.parametrize("form", FORMS)
def test_references_that_double_are_refused(tmp_path, form):
    with pytest.raises(UserError, match=r"logger\.wandb\.a\d+.*limit of 2,000 values"):
        load(tmp_path, logger={"wandb": doubling(form, 14)})


def test_references_that_double_among_dropped_keys_are_refused(tmp_path):
    policy = {"megatron_cfg": doubling("text", 20)}
    with pytest.raises(UserError, match="limit of 2,000 values"):
        load(tmp_path, policy=policy, logger={"wandb": {"name": "${policy.megatron_cfg.a20}"}})


def test_a_long_text_cannot_be_repeated_past_the_limit(tmp_path):
    with pytest.raises(UserError, match="1,000,000 characters in all"):
        load(tmp_path, logger={"wandb": {"long": "x" * 100_000, "name": "${.long}" * 11}})


def test_resolvers_that_nest_too_deep_are_refused(tmp_path):
    with pytest.raises(UserError, match="nests too many"):
        load(tmp_path, grpo={"seed": "${add:1," * 500 + "1" + "}" * 500})


def test_references_below_the_limit_resolve(tmp_path):
    wandb = load(tmp_path, logger={"wandb": doubling("text", 7, "x")}).logger.wandb
    assert wandb["a7"] == "x" * 128


@pytest.mark.parametrize("key", ["logger.wandb", "policy.megatron_cfg"])
def test_a_very_long_chain_is_refused(tmp_path, key):
    section, name = key.split(".")
    chain = {f"a{n}": f"${{.a{n + 1}}}" for n in range(400)} | {"a400": 1}
    with pytest.raises(UserError, match="name the last key directly"):
        load(tmp_path, grpo={"seed": f"${{{key}.a0}}"}, **{section: {name: chain}})


@pytest.mark.parametrize(
    ("value", "limit"),
    [
        ("[&a [" + "x" * 10_000 + "]" + ", *a" * 100 + "]", "1000000 characters"),
        ("'" + "${a}" * 2001 + "'", "2000 references"),
    ],
    ids=["aliases", "references"],
)
def test_text_that_is_too_large_is_refused_before_it_is_loaded(value, limit):
    with pytest.raises(UserError, match=f"limit of {limit}"):
        load_config(overrides=[f"logger.wandb.notes={value}"])
