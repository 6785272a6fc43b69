"""These tests train a reward model from real weights on one GPU, and use it as a reward."""

import pytest

from nemo_rl.cli import main
from tests.functional.command import metrics, read_lines
from tests.functional.jobs import QUICK_START_MODEL
from tests.functional.launching import IN_PROCESS, call_main, cli
from tests.gpu.pairs import number_pairs, pair_task
from tests.reward_models import conversation, hf_classifier, hf_pair_scores, hf_scores

pytestmark = pytest.mark.slow
STEPS = 300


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
