"""These tests run the variants of GRPO: DAPO, GSPO, CISPO and the importance corrections."""

from itertools import groupby
from statistics import fmean

import pytest

from fixtures import tiny
from tests.functional.command import metrics
from tests.functional.launching import IN_PROCESS, TWO_WORKERS, grpo, in_process_and_on_ray
from tests.functional.outputs import assert_each_token_has_both_logprobs, samples

STEPS = 10
TWO_UPDATES = (f"grpo.max_num_steps={STEPS}", "policy.train_global_batch_size=8")
# No reply to a prompt that ends in 3, 6 or 9 is ever right.
PARTLY_HOPELESS = """def digits(prompt, response, answer):
    return (prompt[-1] not in "369") * sum(map(str.isdigit, response)) / max(len(response), 1)
"""


def test_dapo_learns_from_groups_that_differ(config_file, tmp_path):
    (tmp_path / "reward.py").write_text(PARTLY_HOPELESS)
    grpo(
        config_file,
        IN_PROCESS,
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
    assert max(line["train/dynamic_sampling_num_gen_batches"] for line in log.values()) > 1
    assert log[6]["train/reward"] < log[6]["train/filtered_reward"], "it counts the dropped too"
    for step, line in log.items():
        kept = samples(tmp_path, step)
        assert len(kept) == line["train/num_valid_samples"] == 32
        for start in range(0, 32, 8):
            assert len({sample["reward"] for sample in kept[start : start + 8]}) > 1
        assert fmean(sample["shaped_reward"] for sample in kept) == pytest.approx(
            line["train/filtered_reward"]
        )
        for sample in kept:
            longest = min(6, 18 - len(f"_u:{sample['prompt']}\na:"))
            penalty = 0.1 * max(sample["response_tokens"] - (longest - 2), 0)
            assert sample["shaped_reward"] == pytest.approx(2 * sample["reward"] - 1 - penalty)


def test_dynamic_sampling_that_finds_too_few_groups_says_so(config_file, tmp_path):
    (tmp_path / "reward.py").write_text("def digits(prompt, response, answer): return 1")
    settings = "grpo={use_dynamic_sampling: true, dynamic_sampling_max_gen_batches: 4}"
    done = grpo(config_file, settings, IN_PROCESS, status=1)
    assert "4 draws gave 0 of the 4 groups" in done.stderr and "Traceback" not in done.stderr


def test_overlong_filtering_leaves_truncated_samples_in_the_baseline_only(config_file, tmp_path):
    ends = f"policy.generation.stop_token_ids={[*range(tiny.VOCAB - 6, tiny.VOCAB)]}"
    grpo(config_file, "grpo.overlong_filtering=true", ends, IN_PROCESS)
    first, line = samples(tmp_path, 1), metrics(tmp_path)[1]
    whole = [sample for sample in first if not sample["truncated"]]
    assert 0 < len(whole) == line["train/num_valid_samples"] < len(first)
    assert line["train/global_valid_toks"] == sum(sample["response_tokens"] for sample in whole)
    assert_each_token_has_both_logprobs(tmp_path, 1)  # The truncated samples ran forward only.
    assert [sample["excluded"] for sample in first] == [sample["truncated"] for sample in first]
    for _, members in groupby(first, lambda sample: sample["prompt"]):
        group = list(members)
        baseline = fmean(sample["reward"] for sample in group)
        for sample in group:
            assert (sample["advantage"] > 0) == (sample["reward"] > baseline + 1e-9)


@in_process_and_on_ray(TWO_WORKERS, "policy.dtensor_cfg.context_parallel_size=2")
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
def test_reward_rises_under_each_objective(config_file, tmp_path, objective, layout):
    grpo(config_file, *TWO_UPDATES, *layout, f"loss_fn={{{objective}}}")
    log = metrics(tmp_path)
    assert log[1]["train/reward"] < 0.4 and log[STEPS]["train/reward"] > 0.7
