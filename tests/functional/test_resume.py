"""This test stops and resumes a GRPO run, which must change nothing."""

from tests.functional.command import metrics
from tests.functional.launching import TWO_WORKERS, grpo, in_process_and_on_ray
from tests.functional.outputs import assert_same_state, samples

# A step takes six prompts, so that step 2 ends an epoch.
SETTINGS = (
    "grpo={num_prompts_per_step: 6, max_num_epochs: 2, max_num_steps: 99}",
    "policy.train_global_batch_size=12",
    "policy.scheduler=[{name: torch.optim.lr_scheduler.LinearLR, kwargs: {total_iters: 3}}, "
    "{name: torch.optim.lr_scheduler.ExponentialLR, kwargs: {gamma: 0.5}}, {milestones: [2]}]",
    "loss_fn.reference_policy_kl_penalty=0.1",
)


@in_process_and_on_ray(TWO_WORKERS)
def test_a_run_in_three_parts_equals_an_unbroken_one(config_file, tmp_path, layout):
    """The first part ends with its epoch, and the second runs out of time."""
    job = (config_file, *SETTINGS, *layout)
    grpo(*job, "checkpointing.checkpoint_dir=unbroken")
    grpo(*job, "grpo.max_num_steps=2")
    hurried = grpo(*job, "checkpointing.checkpoint_must_save_by=00:00:00:01")
    grpo(*job)

    unbroken, *parts = (metrics(tmp_path, experiment) for experiment in (1, 2, 3, 4))
    assert [list(part) for part in parts] == [[1, 2], [3], [4]]
    assert "Run the same command to go on" in hurried.stdout
    assert unbroken[4]["train/kl_penalty"] > 0.01
    assert len({line["train/lr"] for line in unbroken.values()}) == 4
    for experiment, part in enumerate(parts, 2):
        for step, line in part.items():
            names = [name for name in line if name.startswith("train/")]
            assert [line[name] for name in names] == [unbroken[step][name] for name in names]
            assert samples(tmp_path, step, experiment) == samples(tmp_path, step, 1)
    assert_same_state(tmp_path / "results/step_4", tmp_path / "unbroken/step_4")
