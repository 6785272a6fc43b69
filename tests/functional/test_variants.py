"""DAPO, GSPO and CISPO through the real command."""

from itertools import groupby
from statistics import fmean

import pytest

from fixtures import tiny
from tests.functional.command import grpo, metrics, read_lines

STEPS = 10
TWO_UPDATES = (f"grpo.max_num_steps={STEPS}", "policy.train_global_batch_size=8")
# No reply to a prompt that ends in 3, 6 or 9 is ever right.
PARTLY_HOPELESS = """def digits(prompt, response, answer):
    return (prompt[-1] not in "369") * sum(map(str.isdigit, response)) / max(len(response), 1)
"""


def samples(folder, step):
    return read_lines(folder / f"logs/exp_001/train_data_step{step}.jsonl")


def test_dapo_learns_from_groups_that_differ(config_file, tmp_path):
    (tmp_path / "reward.py").write_text(PARTLY_HOPELESS)
    grpo(
        config_file,
        "grpo={max_num_steps: 6, num_generations_per_prompt: 8, use_dynamic_sampling: true}",
        "grpo.batch_multiplier=1.25",
        "policy.max_total_sequence_length=18",  # The longest prompts leave room for 5 tokens.
        "grpo.reward_scaling={enabled: true, target_min: -1}",
        "grpo.reward_shaping={enabled: true, overlong_buffer_length: 2}",
        "grpo.reward_shaping.overlong_buffer_penalty=0.2",
        "loss_fn={reference_policy_kl_penalty: 0, ratio_clip_max: 0.28, ratio_clip_c: 10}",
    )
    log = metrics(tmp_path)
    assert log[1]["train/filtered_reward"] < -0.3 and log[6]["train/filtered_reward"] > 0.2
    assert max(it["train/dynamic_sampling_num_gen_batches"] for it in log.values()) > 1
    assert log[6]["train/reward"] < log[6]["train/filtered_reward"], "it counts the dropped too"
    for step, line in log.items():
        kept = samples(tmp_path, step)
        assert len(kept) == line["train/num_valid_samples"] == 32
        assert all(len({it["reward"] for it in kept[at : at + 8]}) > 1 for at in range(0, 32, 8))
        assert fmean(it["shaped_reward"] for it in kept) == pytest.approx(
            line["train/filtered_reward"]
        )
        for it in kept:
            longest = min(6, 18 - len(f"_u:{it['prompt']}\na:"))
            penalty = 0.1 * max(it["response_tokens"] - (longest - 2), 0)
            assert it["shaped_reward"] == pytest.approx(2 * it["reward"] - 1 - penalty)


@pytest.mark.slow
def test_dynamic_sampling_that_finds_too_few_groups_says_so(config_file, tmp_path):
    (tmp_path / "reward.py").write_text("def digits(prompt, response, answer): return 1")
    settings = "grpo={use_dynamic_sampling: true, dynamic_sampling_max_gen_batches: 4}"
    done = grpo(config_file, settings, status=1)
    assert "4 draws gave 0 of the 4 groups" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.slow
def test_overlong_filtering_leaves_truncated_samples_in_the_baseline_only(config_file, tmp_path):
    ends = f"policy.generation.stop_token_ids={[*range(tiny.VOCAB - 6, tiny.VOCAB)]}"
    grpo(config_file, "grpo.overlong_filtering=true", ends)
    first, line = samples(tmp_path, 1), metrics(tmp_path)[1]
    whole = [it for it in first if not it["truncated"]]
    assert 0 < len(whole) == line["train/num_valid_samples"] < len(first)
    assert line["train/global_valid_toks"] == sum(it["response_tokens"] for it in whole)
    for _, group in groupby(first, lambda it: it["prompt"]):
        rewards, advantages = zip(*((it["reward"], it["advantage"]) for it in group), strict=True)
        assert [it > 0 for it in advantages] == [it > fmean(rewards) + 1e-9 for it in rewards]


@pytest.mark.slow
@pytest.mark.parametrize(
    "objective",
    [
        "sequence_level_importance_ratios: true, token_level_loss: false",
        "use_cispo: true",
        *(
            "use_importance_sampling_correction: true, truncated_importance_sampling_ratio: 2, "
            f"truncated_importance_sampling_type: {kind}"
            for kind in ("tis", "icepop", "seq-mask-tis")
        ),
    ],
    ids=["gspo", "cispo", "tis", "icepop", "seq-mask-tis"],
)
def test_reward_rises_under_each_objective(config_file, tmp_path, objective):
    axis = ("cluster.gpus_per_node=2", "policy.dtensor_cfg.context_parallel_size=2")
    grpo(config_file, *TWO_UPDATES, *axis, f"loss_fn={{{objective}}}")
    log = metrics(tmp_path)
    assert log[1]["train/reward"] < 0.4 and log[STEPS]["train/reward"] > 0.7
