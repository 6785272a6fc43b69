import torch
from torch.distributed.checkpoint import FileSystemReader

from nemo_rl.checkpoint.dcp import read_weights
from tests.functional.command import grpo, metrics, read_lines

# Six prompts a step, so that step 2 ends an epoch.
SETTINGS = (
    "grpo={num_prompts_per_step: 6, max_num_epochs: 2, max_num_steps: 99}",
    "policy.train_global_batch_size=12",
    "policy.scheduler=[{name: torch.optim.lr_scheduler.LinearLR, kwargs: {total_iters: 3}}, "
    "{name: torch.optim.lr_scheduler.ExponentialLR, kwargs: {gamma: 0.5}}, {milestones: [2]}]",
    "loss_fn.reference_policy_kl_penalty=0.1",
    "cluster.gpus_per_node=2",
)


def tensors(folder):
    names = FileSystemReader(folder).read_metadata().state_dict_metadata.keys() - {"group_steps"}
    return read_weights(folder, names)


def test_a_run_in_three_parts_equals_an_unbroken_one(config_file, tmp_path):
    """C1 and C2. The first part ends with its epoch, and the second runs out of time."""
    grpo(config_file, *SETTINGS, "checkpointing.checkpoint_dir=unbroken")
    grpo(config_file, *SETTINGS, "grpo.max_num_steps=2")
    hurried = grpo(config_file, *SETTINGS, "checkpointing.checkpoint_must_save_by=00:00:00:01")
    grpo(config_file, *SETTINGS)

    unbroken, *parts = (metrics(tmp_path, experiment) for experiment in (1, 2, 3, 4))
    assert [list(part) for part in parts] == [[1, 2], [3], [4]]
    assert "Run the same command to go on" in hurried.stdout
    assert unbroken[4]["train/kl_penalty"] > 0.01
    assert len({line["train/lr"] for line in unbroken.values()}) == 4
    for experiment, part in enumerate(parts, 2):
        for step, line in part.items():
            names = [name for name in line if name.startswith("train/")]
            assert [line[name] for name in names] == [unbroken[step][name] for name in names]
            first, again = (
                read_lines(tmp_path / f"logs/exp_00{it}/train_data_step{step}.jsonl")
                for it in (1, experiment)
            )
            assert first == again
    for kind in ("weights", "optimizer"):
        first, again = (
            tensors(tmp_path / it / "step_4/policy" / kind) for it in ("unbroken", "results")
        )
        torch.testing.assert_close(again, first, rtol=0, atol=0)
