"""Asynchronous rollouts through the real command."""

from statistics import fmean

import pytest

from tests.functional.command import WITHHOLDING_SYNCS, grpo, metrics, read_lines

STEPS = 24
APART = (
    "cluster.gpus_per_node=2",
    "policy.generation.colocated={enabled: false, resources: {gpus_per_node: 1}}",
    "loss_fn.use_importance_sampling_correction=true",
    "grpo.num_prompts_per_step=4",
)


def overlapping(age, in_flight=False):
    keys = f"max_trajectory_age_steps: {age}, in_flight_weight_updates: {in_flight}"
    return (*APART, f"grpo.async_grpo={{enabled: true, {keys}}}")


def samples(folder, experiment, steps):
    logs = folder / f"logs/exp_00{experiment}"
    return [it for step in steps for it in read_lines(logs / f"train_data_step{step}.jsonl")]


@pytest.mark.parametrize(
    ("age", "in_flight", "backend"),
    [
        (2, True, "transformers"),
        pytest.param(1, False, "transformers", marks=pytest.mark.slow),
        pytest.param(1, True, "vllm", marks=pytest.mark.slow),
    ],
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
    assert fmean(log[STEPS - it]["train/reward"] for it in range(6)) > 0.7
    assert log[20]["validation/accuracy"] > 0.5
    for step, line in log.items():
        ages = {it["age"] for it in samples(tmp_path, 1, [step])}
        assert ages == {min(step - 1, age)} == {line["train/max_trajectory_age"]}
        assert line["train/token_mult_prob_error"] < 1.001
    assert max(line.get("train/stale_kl_error", 0) for line in log.values()) > 0.01


@pytest.mark.slow
def test_age_zero_is_the_synchronous_run(config_file, tmp_path):
    common = ("grpo.max_num_steps=4", "checkpointing.enabled=false")
    grpo(config_file, *APART, *common)
    grpo(config_file, *overlapping(0, in_flight=True), *common)
    assert samples(tmp_path, 1, range(1, 5)) == samples(tmp_path, 2, range(1, 5))
    for plain, line in zip(*(metrics(tmp_path, it).values() for it in (1, 2)), strict=True):
        assert all(line[name] == plain[name] for name in plain if name.startswith("train/"))


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_resume_neither_repeats_nor_skips_a_prompt(config_file, tmp_path, dynamic):
    """The first part ends with later draws under way. Its prompt decides if a group is kept."""
    (tmp_path / "reward.py").write_text(
        "import random\ndef digits(prompt, response, answer):\n"
        "    return random.random() * (prompt[-1] not in '369')\n"
    )
    common = (f"grpo={{max_num_steps: 5, use_dynamic_sampling: {dynamic}}}",)
    grpo(config_file, *APART, *common, "checkpointing.enabled=false")
    hurry = "checkpointing.checkpoint_must_save_by=00:00:00:01"
    grpo(config_file, *overlapping(2), *common, hurry)
    grpo(config_file, *overlapping(2), *common)
    parts = samples(tmp_path, 2, [1]) + samples(tmp_path, 3, range(2, 6))
    assert [it["prompt"] for it in parts] == [
        it["prompt"] for it in samples(tmp_path, 1, range(1, 6))
    ]
    assert 0 < max(it["age"] for it in parts) <= 2


@pytest.mark.slow
def test_a_generator_left_on_old_weights_is_told_from_samples_that_are_old(config_file, tmp_path):
    command = (*WITHHOLDING_SYNCS, 4)
    done = grpo(config_file, *overlapping(2), "grpo.max_num_steps=12", command=command, status=1)
    log = metrics(tmp_path)
    assert all(log[step]["train/gen_kl_error"] < 1e-6 for step in range(1, 5))
    assert log[5]["train/gen_kl_error"] > 1e-3 and "past grpo.max_gen_kl_error" in done.stderr
