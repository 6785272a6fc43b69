"""These tests check the recipes and their scripts, without training."""

import math
import os
import re

import pytest
from omegaconf import OmegaConf

from fixtures import tiny
from nemo_rl import cli
from nemo_rl.config.load import load_config
from tests.functional.command import ROOT, run
from tests.test_suites import rehearsal, suite
from tests.test_suites.checks import Check
from tests.test_suites.scripts import RECIPES, SCRIPTS, suite_arguments, write_echo

ONE_GPU = "grpo-smollm2-360m-instruct-1n1g-fsdp2tp1"
each_recipe = pytest.mark.parametrize("name", RECIPES)


def test_recipes_and_scripts_pair_up_and_each_is_documented():
    assert RECIPES and {name: path.parent.name for name, path in RECIPES.items()} == {
        name: path.parent.name for name, path in SCRIPTS.items()
    }
    page = (ROOT / "docs/reference/recipes.md").read_text()
    assert [name for name in RECIPES if f"[{name}]" not in page] == []


@each_recipe
def test_a_recipe_loads_without_a_word_and_its_name_is_true(name, capsys):
    assert cli.main(["config", "--config", str(RECIPES[name])]) == 0
    assert capsys.readouterr().err == ""
    config = load_config(RECIPES[name])
    layout, cluster = config.policy.layout, config.cluster
    algorithm, nodes, gpus, axes, modifiers = re.fullmatch(
        r"(\w+)-.+-(\d+)n(\d+)g-fsdp2(\w+)(.*)", name
    ).groups()
    assert algorithm == ("pretrain" if config.policy.init == "random" else config.algorithm)
    assert ("-mxfp8" in modifiers) == config.policy.fp8_cfg.enabled
    assert not cluster.gpu_type or modifiers.endswith(f"-{cluster.gpu_type.lower()}")
    assert (int(nodes), int(gpus)) == (cluster.num_nodes, cluster.gpus_per_node)
    named = {"tp": "1", "cp": "1", "ep": "1"} | dict(re.findall(r"([tce]p)(\d+)", axes))
    sizes = (layout.tensor_parallel_size, layout.context_parallel_size, layout.expert_parallel_size)
    assert tuple(map(int, named.values())) == sizes
    assert axes.endswith("sp") == layout.sequence_parallel
    assert ("-hsdp" in modifiers) == (layout.dp_replicate_size > 1)
    assert "-actckpt" not in modifiers or layout.activation_checkpointing
    assert config.checkpointing.checkpoint_dir.name == config.logger.log_dir.name == name


def settings(tree, prefix=""):
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from settings(value, f"{prefix}{key}.")
        elif key != "_override_":
            yield f"{prefix}{key}", value


def test_the_two_recipes_with_images_differ_only_in_precision_kernels_and_nodes():
    bf16, fp8 = (
        dict(settings(load_config(RECIPES[name]).model_dump()))
        for name in (
            "pretrain-qwen3.5-vl-35ba3b-4n4g-fsdp2ep8-gb300",
            "pretrain-qwen3.5-vl-35ba3b-2n4g-fsdp2ep8-mxfp8-gb300",
        )
    )
    assert {key for key in bf16 | fp8 if bf16.get(key) != fp8.get(key)} == {
        "policy.backend.dispatcher",
        "policy.backend.dispatcher_num_sms",
        "policy.backend.gdn",
        "policy.backend.te_op_fuser",
        "policy.backend.glu_interleave_size",
        "policy.dtensor_cfg.env_vars.NVTE_CUTEDSL_FUSED_GROUPED_MLP",
        "policy.fp8_cfg.enabled",
        "policy.fp8_cfg.recipe",
        "policy.fp8_cfg.param_all_gather",
        "cluster.num_nodes",
        "checkpointing.checkpoint_dir",
        "logger.log_dir",
    }


def environments(tree):
    for key, value in tree.items():
        if key == "env_vars":
            yield value
        elif isinstance(value, dict):
            yield from environments(value)


def hidden_variables(recipe):
    """Return the variables that the recipe does not show, though its workers may get them."""
    raw = list(environments(OmegaConf.to_container(OmegaConf.load(recipe))))
    shown = [variables.keys() - {"_override_"} for variables in raw]
    hidden = []
    for variables in raw:
        if variables.get("_override_") is not True:
            hidden += variables
    for variables in environments(load_config(recipe).model_dump()):
        if variables.keys() not in shown:
            hidden += variables
    return hidden


@each_recipe
def test_a_recipe_shows_its_whole_environment(name):
    assert hidden_variables(RECIPES[name]) == [], "state them all, with `_override_: true`"


@pytest.mark.parametrize(
    ("own", "hidden"),
    [("{env_vars: {_override_: true, B: 2}}", ""), ("{env_vars: {B: 2}}", "AB"), ("{}", "A")],
)
def test_a_merged_or_inherited_environment_is_noticed(tmp_path, own, hidden):
    recipe = "defaults: {}\npolicy: {{dtensor_cfg: {}}}"
    (tmp_path / "base.yaml").write_text(recipe.format(RECIPES[ONE_GPU], "{env_vars: {A: 1}}"))
    (tmp_path / "recipe.yaml").write_text(recipe.format("base.yaml", own))
    assert set(hidden_variables(tmp_path / "recipe.yaml")) == set(hidden)


@each_recipe
def test_a_recipe_restates_no_value_of_its_base(name):
    """Its environment is the exception, since a recipe states that whole."""
    raw = OmegaConf.to_container(OmegaConf.load(RECIPES[name]))
    base = load_config(RECIPES[name].parent / raw.pop("defaults")).model_dump(mode="json")
    # Unless a recipe states it, this follows the recipe's own length.
    base["data"]["max_input_seq_length"] = load_config(
        RECIPES[name]
    ).policy.max_total_sequence_length
    (base["data"]["train"],) = base["data"]["train"]
    inherited = [(key, value) for key, value in settings(base) if ".env_vars." not in key]
    assert [setting for setting in settings(raw) if setting in inherited] == []


@each_recipe
def test_a_script_agrees_with_its_recipe(name):
    script = suite.parser().parse_args(suite_arguments(name))
    config = load_config(script.recipe)
    assert script.recipe == RECIPES[name].resolve()
    assert (script.nodes, script.steps) == (config.cluster.num_nodes, config.schedule.max_num_steps)
    assert script.check
    for text in script.check + script.trained_model_check:
        Check.parse(text, script.steps)


@each_recipe
def test_a_rehearsal_has_the_recipes_axes_at_size_two(name, tmp_path):
    def sizes(config):
        layout, engine = config.policy.layout, config.policy.generation.vllm_cfg
        stage = len(config.policy_devices) // layout.pipeline_parallel_size
        shards = stage // layout.dp_replicate_size
        axes = [shards // layout.tensor_parallel_size, engine.tensor_parallel_size]
        not_axes = ("precision", "max_length", "dispatcher", "dispatcher_num_sms")
        return axes + [size for key, size in vars(layout).items() if key not in not_axes]

    full = load_config(RECIPES[name])
    small = load_config(RECIPES[name], rehearsal.prepare(full, tmp_path, "cpu"))
    assert sizes(small) == [min(size, 2) for size in sizes(full)]

    on_a_gpu = load_config(RECIPES[name], rehearsal.prepare(full, tmp_path, "cuda"))
    assert sizes(on_a_gpu) == sizes(small) and on_a_gpu.cluster.emulate_gpus
    for key in ("precision", "cuda_graph_scope", "router_replay"):
        assert getattr(on_a_gpu.policy, key) == getattr(full.policy, key)
    assert on_a_gpu.policy.backend.experts == full.policy.backend.experts
    assert not on_a_gpu.policy.fp8_cfg.is_native


def test_a_rehearsal_has_two_stages_that_each_keep_the_other_axes():
    recipe = RECIPES["pretrain-qwen3-235b-a22b-16n4g-fsdp2ep32-mxfp8-gb200"]
    settings = rehearsal.shrunk(load_config(recipe), "cpu")
    small = load_config(recipe, rehearsal.as_overrides(settings))
    layout = small.policy.layout
    assert (layout.pipeline_parallel_size, layout.expert_parallel_size) == (2, 2)
    assert len(small.policy_devices) == 4


def test_a_script_uses_uv_by_default_and_passes_its_arguments_whole(tmp_path):
    (tmp_path / "a folder").mkdir()
    echo = write_echo(tmp_path / "a folder/uv")
    (tmp_path / "link.sh").symlink_to(SCRIPTS[ONE_GPU])
    env = {"PATH": f"{echo.parent}:{os.environ['PATH']}", "NEMO_RL_PYTHON": ""}
    overrides = ["a=[1, 2]", "b=${c} *", "~d"]
    words = run("bash", "link.sh", *overrides, cwd=tmp_path, env=env).stdout.splitlines()
    assert words[:4] == ["run", "--project", str(ROOT.resolve()), "python"]
    assert words[-3:] == overrides


@pytest.fixture
def run_suite(tmp_path, monkeypatch, capsys):
    """Run a script of three steps, whose training only logs `rewards` and ends with `status`."""
    monkeypatch.chdir(tmp_path)

    def run(rewards, *words, status=0):
        def train(argv):
            run.config = load_config(argv[2], argv[3:])
            folder = run.config.logger.log_dir / "exp_001"
            folder.mkdir(parents=True)
            lines = [{"step": step, "train/reward": value} for step, value in enumerate(rewards, 1)]
            tiny.write_rows(folder / "metrics.jsonl", lines)
            return status

        monkeypatch.setattr(cli, "main", train)
        script = [f"--recipe={RECIPES[ONE_GPU]}", "--nodes=2", "--steps=3", "--minutes=90"]
        script += ["--check=min(train/reward) > 0", "--trained-model-check=max(train/reward) > 2"]
        return suite.main([*script, *words]), "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(
    ("rewards", "ended_with", "status", "line"),
    [
        ([1, 2, 3], 0, 0, "PASS  max(train/reward, 1..3) > 2.0: 3 against 2"),
        ([0, 2, 3], 0, 1, "FAIL  min(train/reward, 1..3) > 0.0: 0 against 0"),
        ([1, 2, 2], 0, 1, "FAIL  max(train/reward, 1..3) > 2.0: 2 against 2"),
        ([1, math.nan, 3], 0, 1, "train/reward is not finite at step 2"),
        ([1, 3], 0, 1, "FAIL  the log ends at step 2 of 3"),
        ([], 0, 1, "FAIL  the log ends at step 0 of 3"),
        ([1, 2, 3], 2, 2, "FAIL  the run ended with status 2"),
    ],
)
def test_only_a_whole_run_that_meets_every_mark_passes(
    run_suite, rewards, ended_with, status, line
):
    ended, output = run_suite(rewards, status=ended_with)
    assert ended == status and line in output


def test_the_scripts_settings_reach_the_run_and_overrides_come_last(run_suite):
    assert run_suite([1, 2, 3], "logger.log_dir=other place", "cluster.num_nodes=4")[0] == 0
    config = run_suite.config
    assert (config.grpo.max_num_steps, config.checkpointing.time_limit_seconds) == (3, 5400)
    assert (config.logger.log_dir.name, config.cluster.num_nodes) == ("other place", 4)


def test_a_broken_check_is_refused_before_the_run(run_suite):
    status, output = run_suite([1, 2, 3], "--check=avg(train/reward) > 0")
    assert status == 2 and "cannot read 'avg(train/reward)'" in output
    assert not hasattr(run_suite, "config")


def test_a_rehearsal_names_the_marks_that_it_skips(run_suite):
    _, output = run_suite([1] * rehearsal.STEPS, "--rehearse")
    assert "SKIP  max(train/reward, 1..3) > 2.0" in output
    assert "PASS  min(train/reward, 1..6) > 0.0" in output
