"""Configs are merged, resolved and validated as documented."""

import io
from contextlib import redirect_stdout

import pytest

from nemo_rl.cli import main
from nemo_rl.config.load import load_config, to_yaml
from nemo_rl.errors import UserError
from nemo_rl.files import BUNDLED

BASE = BUNDLED / "configs/grpo_math_1B.yaml"


@pytest.fixture
def recipe(tmp_path):
    def write(text, name="recipe.yaml"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text, encoding="utf-8")
        return tmp_path / name

    return write


def test_defaults_are_relative_recursive_and_merged_in_order(recipe):
    recipe(f"defaults: {BASE}\ngrpo: {{seed: 1, val_period: 3}}", "sub/first.yaml")
    recipe("grpo: {seed: 2}\npolicy: {optimizer: {kwargs: {betas: [0.5, 0.6]}}}", "second.yaml")
    config = load_config(recipe("defaults: [sub/first.yaml, second.yaml]"))
    assert (config.grpo.seed, config.grpo.val_period) == (2, 3)
    kwargs = config.policy.optimizer.kwargs
    assert (kwargs["betas"], kwargs["eps"]) == ([0.5, 0.6], 1e-8)


def test_override_marker_drops_the_inherited_map_at_any_depth(recipe):
    text = "policy: {optimizer: {kwargs: {_override_: true, lr: 1e-3}}}\n"
    text += "data: {_override_: true, train: {data_path: a.csv}}\ngrpo: {val_period: 0}"
    config = load_config(recipe(f"defaults: {BASE}\n{text}"))
    assert config.policy.optimizer.kwargs == {"lr": 1e-3}
    (source,) = config.data.train_sources
    assert (source.prompt_file, source.split_validation_size) == (None, None)


def test_a_map_replaces_a_list_and_a_list_replaces_a_map():
    constant = "policy.scheduler={name: torch.optim.lr_scheduler.ConstantLR}"
    config = load_config(BASE, [constant, "data.train=[{split_validation_size: 0.1}]"])
    assert len(config.policy.scheduler) == 1 and config.data.train[0].dataset_name is None


def test_an_override_can_remove_an_unknown_section(recipe):
    assert load_config(recipe(f"defaults: {BASE}\nextra: 1"), ["~extra"]) == load_config(BASE)


def test_overrides_of_every_form_apply_before_interpolation():
    overrides = [
        "policy.max_total_sequence_length=64",
        "+policy.generation.stop_strings=[a,'b c']",
        "++policy.max_grad_norm=null",
        "~data.default.prompt_file",
        "policy.scheduler.0.kwargs.total_iters=7",
        "checkpointing.checkpoint_must_save_by=1:03:45:00",
        "policy.dtensor_cfg.env_vars.LEVEL=1",
    ]
    config = load_config(BASE, overrides)
    assert config.policy.generation.max_new_tokens == 64
    assert config.policy.generation.stop_strings == ["a", "b c"]
    assert (config.policy.max_grad_norm, config.data.default.prompt_file) == (None, None)
    assert config.policy.scheduler[0].kwargs["total_iters"] == 7
    assert config.checkpointing.time_limit_seconds == 99_900
    assert config.policy.dtensor_cfg.env_vars == {"LEVEL": "1"}


@pytest.mark.parametrize("value", ["off", "null", "[0,1]"])
@pytest.mark.parametrize("section", ["dtensor_cfg", "generation.vllm_cfg"])
def test_a_variable_that_is_not_text_is_named(section, value):
    with pytest.raises(UserError, match=rf"{section}\.env_vars: .* of LEVEL .* in quotes"):
        load_config(overrides=[f"policy.{section}.env_vars.LEVEL={value}"])


def test_a_list_of_variables_may_be_blank_and_is_not_the_shells():
    key = "policy.dtensor_cfg.env_vars"
    assert load_config(overrides=[f"{key}=null"]).policy.dtensor_cfg.env_vars == {}
    with pytest.raises(UserError, match="write LEVEL: value"):
        load_config(overrides=[f"{key}={{LEVEL=1}}"])


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("${add:1,2}", 3),
        ("${mul:${grpo.val_batch_size},2}", 512),
        ("${div:8,2}", 4),
        ("${max:3,9}", 9),
    ],
)
def test_resolvers_also_see_keys_left_at_their_default(expression, value):
    assert load_config(overrides=[f"grpo.seed={expression}"]).grpo.seed == value


def test_a_source_can_turn_a_default_off():
    config = load_config(
        BASE, ["data.train=[{data_path: a.csv, prompt_file: null}, {}]", "grpo.val_period=0"]
    )
    files = [source.prompt_file for source in config.data.train_sources]
    assert files == [None, "examples/prompts/cot.txt"]


def test_an_unknown_key_is_named_with_its_file_and_the_nearest_key(recipe):
    parent = recipe(f"defaults: {BASE}\npolicy: {{generation: {{temprature: 1}}}}", "parent.yaml")
    with pytest.raises(UserError) as error:
        load_config(recipe("defaults: parent.yaml"))
    assert str(error.value) == (
        f"unknown key policy.generation.temprature in {parent}; did you mean temperature?"
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("defaults: recipe.yaml", "inherits from itself"),
        ("defaults: gone.yaml", "gone.yaml: No such file"),
        ("grpo:\n\tseed: 1", "line 2"),
        ("grpo: {seed: 1}\ngrpo: {seed: 2}", "duplicate key grpo"),
        ("- a", "must hold a map"),
        ("", "policy is required"),
    ],
)
def test_a_broken_file_is_refused_with_the_cause(recipe, text, cause):
    with pytest.raises(UserError, match=cause):
        load_config(recipe(text))


def test_keys_that_only_nemo_rl_needs_are_dropped_with_one_notice(recipe, capsys):
    text = "policy: {megatron_cfg: {enabled: false, x: 1}, dtensor_cfg: {_v2: true}}"
    assert main(["config", "--config", str(recipe(f"defaults: {BASE}\n{text}"))]) == 0
    out, err = capsys.readouterr()
    assert out == to_yaml(load_config(BASE))
    assert err.count("\n") == 1 and "policy.dtensor_cfg._v2, policy.megatron_cfg" in err


@pytest.mark.parametrize("path", sorted(BASE.parent.rglob("*.yaml")), ids=lambda path: path.name)
def test_a_printed_config_loads_to_the_same_run(recipe, path):
    config = load_config(path, [r"policy.generation.stop_strings=['\${é}', '1e5', 'no']"])
    again = load_config(recipe(to_yaml(config)))
    assert again.policy.generation.stop_strings == ["${é}", "1e5", "no"]
    assert again.policy == config.policy
    assert to_yaml(again) == to_yaml(config)


@pytest.mark.parametrize(
    ("cluster", "resources", "policy", "generation"),
    [
        ((1, 3), "{gpus_per_node: 1}", [(0, 0), (0, 1)], [(0, 2)]),
        ((2, 2), "{gpus_per_node: 2, num_nodes: 1}", [(0, 0), (0, 1)], [(1, 0), (1, 1)]),
    ],
)
def test_generation_devices_come_out_of_the_cluster(cluster, resources, policy, generation):
    overrides = [
        f"cluster={{num_nodes: {cluster[0]}, gpus_per_node: {cluster[1]}}}",
        f"policy.generation.colocated={{enabled: false, resources: {resources}}}",
    ]
    config = load_config(BASE, overrides)
    assert (config.policy_devices, config.generation_devices) == (policy, generation)


def test_keys_that_a_switch_leaves_idle_get_a_notice(capsys):
    idle = [
        "policy.dynamic_batching.train_mb_tokens",
        "policy.generation.colocated.resources.num_nodes",
    ]
    assert main(["config", *(f"{key}=512" for key in idle)]) == 0
    assert capsys.readouterr().err.endswith(", ".join(idle) + "\n")


@pytest.mark.filterwarnings("error")
def test_the_quick_start_loads_without_a_word(capsys):
    assert main(["config", "logger.log_dir=2026"]) == 0
    assert capsys.readouterr().err == ""


def test_a_printed_config_is_utf8_in_any_locale():
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)) as out:
        assert main(["config", "logger.log_dir=café"]) == 0
    assert "log_dir: café".encode() in out.buffer.getvalue()
