"""DPO's loss equals values worked by hand, and its config keeps room for a whole pair."""

import math
from dataclasses import replace

import pytest
import torch

from fixtures.configs import DPO_EXAMPLE
from nemo_rl.batch.batch import Batch
from nemo_rl.batch.microbatches import plan_for
from nemo_rl.checkpoint.store import ranking_metric
from nemo_rl.config.dpo_run import DPOConfig
from nemo_rl.config.load import load_config
from nemo_rl.errors import UserError
from nemo_rl.kernels.logprobs_chunked import Logprobs
from nemo_rl.losses.dpo import DPOLoss
from nemo_rl.losses.pairs import pair_metrics
from nemo_rl.policy.memory import token_budgets
from tests.oracle import pair_batch

# The four replies have 2, 1, 1 and 3 tokens, whose log-ratios add up to 1, -1, -2 and 1.5.
POLICY = torch.tensor([-1.0, -2.0, -3.0, -4.0, -1.0, -1.0, -1.0])
REFERENCE = torch.tensor([-1.5, -2.5, -2.0, -2.0, -1.5, -1.5, -1.5])
BATCH = Batch.of([torch.ones(2)] * 4, [torch.ones(length) for length in (2, 1, 1, 3)])
BATCH = replace(BATCH, group_ids=[0, 0, 1, 1]).with_columns("target", reference_logprobs=REFERENCE)


def loss_of(batch=BATCH, logprobs=POLICY, **settings):
    config = DPOConfig(reference_policy_kl_penalty=0.5, **settings)
    return DPOLoss(config)(Logprobs(logprobs * math.nan, logprobs, logprobs > 0), batch)


def softplus(number):
    return math.log(1 + math.exp(number))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, softplus(-1) + softplus(1.75)),
        ({"preference_average_log_probs": True}, softplus(-0.75) + softplus(1.25)),
        ({"preference_loss_weight": 0, "sft_loss_weight": 2}, 2 * (3 + 4)),
        (
            {"preference_loss_weight": 3, "sft_loss_weight": 1, "sft_average_log_probs": True},
            3 * (softplus(-1) + softplus(1.75)) + 1.5 + 4,
        ),
        (
            {"preference_average_log_probs": True, "sft_loss_weight": 1},
            softplus(-0.75) + softplus(1.25) + 1.5 + 4,
        ),
    ],
)
def test_the_loss(settings, expected):
    loss = loss_of(**settings)
    assert (loss.total.item(), loss.weight.item()) == (pytest.approx(expected), 2)


def test_the_metrics_are_means_over_pairs_and_rewards_are_not_scaled():
    sums = {name: value.item() for name, value in loss_of().sums.items()}
    assert pair_metrics(sums, "train") == {
        "train/preference_loss": pytest.approx((softplus(-1) + softplus(1.75)) / 2),
        "train/sft_loss": 3.5,
        "train/accuracy": 0.5,
        "train/rewards_chosen_mean": -0.5,
        "train/rewards_rejected_mean": 0.25,
        "train/num_valid_samples": 2,
    }
    assert (sums["num_valid_samples"], sums["global_valid_toks"]) == (2, 7)


def test_an_empty_micro_batch_has_a_loss_of_zero_that_can_be_differentiated():
    loss = loss_of(BATCH.select([]), torch.zeros(0, requires_grad=True))
    assert (loss.total.item(), loss.weight.item(), loss.total.requires_grad) == (0, 0, True)


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("budget", [1, 150, 10_000])
def test_every_micro_batch_has_whole_pairs_with_the_chosen_first(ranks, budget):
    for micro_batches in plan_for(pair_batch(11), ranks, budget, 1):
        for samples in micro_batches:
            assert [sample + 1 for sample in samples[::2]] == samples[1::2]
            assert all(sample % 2 == 0 for sample in samples[::2])


def test_a_micro_batch_has_room_for_a_pair_of_full_length():
    policy = load_config(DPO_EXAMPLE).policy
    assert token_budgets(policy, fitting=1) == (2048, 2048)
    assert token_budgets(policy, fitting=None).train == 2 * 2048


def test_nemo_rls_name_for_a_validation_metric_ranks_the_checkpoints():
    config = load_config(DPO_EXAMPLE, ["checkpointing.metric_name=val:validation-default_loss"])
    assert ranking_metric(config.checkpointing) == "validation/loss"


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("policy.sequence_packing.train_mb_tokens=2047", "cannot hold a row's 2 samples"),
        ("dpo.preference_loss_weight=0", "are both 0"),
        ("dpo.reference_policy_kl_penalty=0", "greater than 0"),
        ("policy.router_aux_loss_coef=0.01", "is for SFT"),
        ("data.train.output_key=answer", "set chosen_key and rejected_key"),
        ("data.train={input_key: a, prompt_key: b}", "set only one of them"),
        ("data.train.split_validation_size=null", "dpo.val_period=0"),
    ],
)
def test_a_bad_setting_is_named(override, cause):
    with pytest.raises(UserError, match=cause):
        load_config(DPO_EXAMPLE, [override])
