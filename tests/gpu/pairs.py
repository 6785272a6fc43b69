"""These helpers write the preference pairs that DPO and the reward model learn from.

The task is "pick the larger number" or "pick the smaller number", of two with two digits. The
chosen reply is the right number, and the rejected one is the other. Each reply is chosen for one
prompt and rejected for another, so a model that ignores the prompt gets 50%. No held-out pair of
numbers is in any training row.
"""

from fixtures import tiny
from nemo_rl.data.sources.larger_number import larger_number_rows
from tests.functional.jobs import QUICK_START_MODEL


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
