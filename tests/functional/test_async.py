"""These tests run GRPO with asynchronous rollouts, which need two devices and therefore Ray."""

from statistics import fmean

import pytest

from tests.functional.command import metrics
from tests.functional.jobs import APART, overlapping
from tests.functional.launching import grpo
from tests.functional.outputs import samples

STEPS = 24


def samples_of_steps(folder, experiment, steps):
    return [sample for step in steps for sample in samples(folder, step, experiment)]


def assert_samples_have_the_age(folder, age):
    """Check that each step trained on samples of `age`, or as old as they could be by then."""
    log = metrics(folder)
    for step, line in log.items():
        ages = {sample["age"] for sample in samples(folder, step)}
        assert ages == {min(step - 1, age)} == {line["train/max_trajectory_age"]}
        assert line["train/token_mult_prob_error"] < 1.001
    assert max(line.get("train/stale_kl_error", 0) for line in log.values()) > 0.01


def test_conversations_have_a_bounded_age(finished_async):
    assert_samples_have_the_age(finished_async.folder, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("age", "in_flight", "backend"),
    [(2, True, "transformers"), (1, False, "transformers"), (1, True, "vllm")],
)
def test_reward_rises_on_samples_of_a_bounded_age(config_file, tmp_path, age, in_flight, backend):
    grpo(
        config_file,
        *overlapping(age, in_flight),
        f"grpo={{max_num_steps: {STEPS}, val_period: 5}}",
        "data.train.split_validation_size=0.25",
        f"policy.generation.backend={backend}",
    )
    log = metrics(tmp_path)
    assert log[1]["train/reward"] < 0.4
    assert fmean(log[STEPS - back]["train/reward"] for back in range(6)) > 0.7
    assert log[20]["validation/accuracy"] > 0.5
    assert_samples_have_the_age(tmp_path, age)


@pytest.mark.slow
def test_age_zero_is_the_synchronous_run(config_file, tmp_path):
    common = ("grpo.max_num_steps=4", "checkpointing.enabled=false")
    grpo(config_file, *APART, *common)
    grpo(config_file, *overlapping(0, in_flight=True), *common)
    assert samples_of_steps(tmp_path, 1, range(1, 5)) == samples_of_steps(tmp_path, 2, range(1, 5))
    synchronous, asynchronous = metrics(tmp_path, 1), metrics(tmp_path, 2)
    for plain, line in zip(synchronous.values(), asynchronous.values(), strict=True):
        assert all(line[name] == plain[name] for name in plain if name.startswith("train/"))


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_resume_neither_repeats_nor_skips_a_prompt(config_file, tmp_path, dynamic):
    """The first part ends with later draws under way. A group's prompt decides if it is kept."""
    (tmp_path / "reward.py").write_text(
        "import random\ndef digits(prompt, response, answer):\n"
        "    return random.random() * (prompt[-1] not in '369')\n"
    )
    common = (f"grpo={{max_num_steps: 5, use_dynamic_sampling: {dynamic}}}",)
    grpo(config_file, *APART, *common, "checkpointing.enabled=false")
    hurry = "checkpointing.checkpoint_must_save_by=00:00:00:01"
    grpo(config_file, *overlapping(2), *common, hurry)
    grpo(config_file, *overlapping(2), *common)
    parts = samples_of_steps(tmp_path, 2, [1]) + samples_of_steps(tmp_path, 3, range(2, 6))
    unbroken = samples_of_steps(tmp_path, 1, range(1, 6))
    assert [sample["prompt"] for sample in parts] == [sample["prompt"] for sample in unbroken]
    assert 0 < max(sample["age"] for sample in parts) <= 2


@pytest.mark.slow
def test_a_generator_left_on_old_weights_is_told_from_samples_that_are_old(config_file, tmp_path):
    done = grpo(config_file, *overlapping(2), "grpo.max_num_steps=12", mismatch="stale 4", status=1)
    log = metrics(tmp_path)
    assert all(log[step]["train/gen_kl_error"] < 1e-6 for step in range(1, 5))
    assert log[5]["train/gen_kl_error"] > 1e-3 and "past grpo.max_gen_kl_error" in done.stderr
