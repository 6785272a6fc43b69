"""A new algorithm needs only a config class, a module and a line in the table."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
import yaml

from nemo_rl.cli import main
from nemo_rl.config.algorithms import ALGORITHMS, Algorithm
from nemo_rl.config.base_run import Config, RolloutSizes
from nemo_rl.config.common_sections import CheckpointingConfig, ScheduleConfig
from nemo_rl.config.grpo_run import GRPORun
from nemo_rl.config.load import QUICK_START, load_config
from nemo_rl.config.section import Count, Feature
from nemo_rl.plan.planning import make_plan
from nemo_rl.run.experiment import rewards_of
from nemo_rl.run.preflight import TokenizedRow


class Filtering(Feature):
    keep: Count = 1


class BestOfConfig(ScheduleConfig):
    candidates: Count = 4
    filtering: Filtering = Filtering()


class BestOfRun(Config):
    algorithm = "best_of"
    rankings = ("train:loss",)
    generates = True

    best_of: BestOfConfig = BestOfConfig()
    checkpointing: CheckpointingConfig = CheckpointingConfig(metric_name=None)

    @property
    def generation_devices(self):
        return self.devices

    @property
    def frozen_models(self):
        return ("reference",)

    @property
    def rollout_sizes(self):
        return RolloutSizes(8, 8, self.best_of.candidates, 1, 0)


@pytest.fixture
def runs():
    return []


@pytest.fixture
def recipe(runs, tmp_path, model_folder, monkeypatch):
    """Add the algorithm to the table, and return its default config file."""
    path = tmp_path / "best_of.yaml"
    sections = {
        "best_of": {"candidates": 3},
        "policy": {"model_name": str(model_folder)},
        "data": {"train": {"dataset_name": "larger_number"}},
        "cluster": {"gpu_type": "H100"},
    }
    path.write_text(yaml.safe_dump(sections))
    module = SimpleNamespace(
        run=lambda config, started: runs.append(config),
        first_rows=lambda *_: [TokenizedRow(np.array([4, 5]), np.zeros(2, bool), "its answer")],
    )
    monkeypatch.setitem(sys.modules, "best_of_module", module)
    entry = Algorithm(BestOfRun, "train on the best sample", path, "best_of_module")
    monkeypatch.setitem(ALGORITHMS, "best_of", entry)
    return path


def test_it_becomes_a_command_with_its_own_config_and_warnings(recipe, runs, capsys):
    assert main(["best_of", "best_of.filtering.keep=2"]) == 0
    (config,) = runs
    assert type(config) is BestOfRun and config.best_of.candidates == 3
    assert "no effect, given the others: best_of.filtering.keep" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main(["--help"])
    assert "train on the best sample" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("command", "status", "shown"),
    [
        ("config", 0, "best_of:\n  max_num_epochs"),
        ("preview", 0, "its answer"),
        ("plan", 0, "It fits on H100"),
        ("grpo", 2, "run nemo-rl best_of"),
    ],
)
def test_the_other_commands_know_its_config_by_its_section(recipe, capsys, command, status, shown):
    assert main([command, "--config", str(recipe)]) == status
    assert shown in "".join(capsys.readouterr())


def test_the_plan_counts_its_engines_and_its_frozen_model(recipe):
    plan = make_plan(load_config(recipe))
    assert plan.allocation.samples == 8 * 3 and plan.phases["training"].reference > 0


class ExtendedRun(GRPORun):
    algorithm = "extended"

    extended: BestOfConfig = BestOfConfig()


def test_an_algorithm_that_extends_grpos_config_is_told_from_grpo(monkeypatch):
    monkeypatch.setitem(ALGORITHMS, "extended", Algorithm(ExtendedRun, "", QUICK_START, ""))
    assert type(load_config(QUICK_START)) is GRPORun
    assert type(load_config(QUICK_START, ["extended.candidates=2"])) is ExtendedRun


def test_its_reward_and_shaping_are_part_of_its_experiment():
    def rewards(target, enabled):
        config = {
            "best_of": {"reward_shaping": {"enabled": enabled}},
            "data": {"train": {"env_name": "python"}},
            "env": {"python": {"reward": target}},
        }
        return rewards_of(config, str)

    assert rewards("a.py:f", False) != rewards("b.py:f", False) != rewards("b.py:f", True)
