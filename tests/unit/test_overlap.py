"""A step trains while it generates only where that gives the same update."""

import logging

import pytest

from nemo_rl.config.load import load_config
from nemo_rl.generation.engine import EngineAllocation
from nemo_rl.rollouts.overlap import trains_while_generating
from tests.functional.jobs import APART, overlapping

ON, OFF = "grpo.train_while_generating=true", "grpo.train_while_generating=false"


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [(APART, True), ((*APART, OFF), False), ((), False), ((ON,), True), (overlapping(0), True)],
)
def test_it_is_on_by_default_only_on_devices_apart(config_file, overrides, expected):
    config = load_config(config_file, overrides)
    assert trains_while_generating(config, EngineAllocation()) is expected


@pytest.mark.parametrize(
    ("overrides", "sleeps", "reason"),
    [
        ((), True, "must sleep"),
        (("grpo.use_dynamic_sampling=true",), False, "grpo.use_dynamic_sampling"),
        (("policy.train_global_batch_size=8",), False, "gives it 2 updates"),
        (("grpo.adv_estimator.name=reinforce_plus_plus",), False, "grpo.adv_estimator"),
        (("grpo.adv_estimator.path=own.py:advantages",), False, "grpo.adv_estimator"),
        (overlapping(1), False, "grpo.async_grpo"),
    ],
)
def test_an_obstacle_turns_it_off_and_is_named(config_file, caplog, overrides, sleeps, reason):
    config = load_config(config_file, [ON, *overrides])
    with caplog.at_level(logging.INFO, "nemo_rl"):
        assert not trains_while_generating(config, EngineAllocation(sleeps=sleeps))
    assert reason in caplog.text
