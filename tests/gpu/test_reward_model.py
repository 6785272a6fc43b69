"""These tests train a reward model from real weights on one GPU, and use it as a reward.

The task is "pick the larger number" or "pick the smaller number", of two with two digits. The
chosen reply is the right number, and the rejected one is the other. Each reply is chosen for one
prompt and rejected for another, so a model that ignores the prompt gets 50%. No held-out pair of
numbers is in any training row.
"""

import pytest

from fixtures import tiny
from nemo_rl.cli import main
from nemo_rl.data.sources.larger_number import larger_number_rows
from tests.functional.command import metrics, read_lines
from tests.functional.jobs import QUICK_START_MODEL
from tests.functional.launching import IN_PROCESS, call_main, cli
from tests.reward_models import conversation, hf_classifier, hf_pair_scores, hf_scores

pytestmark = pytest.mark.slow
STEPS = 300


def number_pairs(split):
    rows = []
    for _, row in larger_number_rows(split):
        small, large = sorted(word for word in row["input"].split() if word.isdigit())
        rows.append({"prompt": row["input"], "chosen": large, "rejected": small})
        opposite = row["input"].replace("larger", "smaller")
        rows.append({"prompt": opposite, "chosen": small, "rejected": large})
    return rows


def pair_task(folder):
    """Write the task's rows, and return the overrides that train SmolLM2-135M on them."""
    train = tiny.write_rows(folder / "train.jsonl", number_pairs("train"))
    held_out = tiny.write_rows(folder / "held_out.jsonl", number_pairs("validation"))
    return (
        "policy.model_name=HuggingFaceTB/SmolLM2-135M-Instruct",
        *QUICK_START_MODEL,
        "policy={train_global_batch_size: 32, max_total_sequence_length: 128}",
        "policy.optimizer.kwargs.lr=5e-5",
        f"data.train={{_override_: true, data_path: {train}}}",
        f"data.validation.data_path={held_out}",
    )


def test_it_passes_90_percent_of_held_out_pairs_and_serves_as_a_reward(tmp_path):
    schedule = f"rm={{max_num_steps: {STEPS}, val_period: 50}}", "checkpointing.save_period=1000"
    cli("rm", *pair_task(tmp_path), *schedule, IN_PROCESS, cwd=tmp_path)
    log = metrics(tmp_path)
    assert log[0]["validation/accuracy"] < 0.6 and log[STEPS]["validation/accuracy"] >= 0.9

    step_folder, export = tmp_path / f"results/rm/step_{STEPS}", tmp_path / "exported"
    call_main(main, "export", step_folder, export, cwd=tmp_path)
    model = hf_classifier(export).requires_grad_(False)
    chosen, rejected = hf_pair_scores(model, export, number_pairs("validation"))
    assert (chosen > rejected).float().mean() >= 0.9

    entry = f"{{path: reward_model, kwargs: {{model_name: {step_folder}}}}}"
    reward = (
        "data.default={env_name: task, system_prompt_file: null}",
        f"env.task.rewards=[{entry}]",
    )
    short = "grpo={max_num_steps: 2, val_at_start: false, val_at_end: false}"
    cli("grpo", *QUICK_START_MODEL, *reward, short, "checkpointing.enabled=false", cwd=tmp_path)
    samples = read_lines(tmp_path / "logs/exp_002/train_data_step2.jsonl")
    said = [conversation(sample["prompt"], sample["response"]) for sample in samples]
    expected = hf_scores(model, export, said).tolist()
    # The reward ran in bfloat16, and the oracle in float32.
    rounding = 0.1 * (chosen - rejected).mean().item()
    assert [sample["reward"] for sample in samples] == pytest.approx(expected, abs=rounding)
