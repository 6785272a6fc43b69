"""The GRPO loss and its gradient match values worked out by hand."""

import itertools
import math

import pytest
import torch

from nemo_rl.batch.batch import Batch
from nemo_rl.config.grpo_sections import LossConfig
from nemo_rl.kernels.logprobs_chunked import Logprobs
from nemo_rl.losses.grpo import GRPOLoss, grpo_loss_metrics
from nemo_rl.policy.runner import Update
from nemo_rl.rollouts.mismatch import mismatch_metrics
from nemo_rl.run.metrics import update_metrics

GSPO = {"sequence_level_importance_ratios": True, "token_level_loss": False}


def truncation(kind, low, high):
    return {
        "use_importance_sampling_correction": True,
        "truncated_importance_sampling_type": kind,
        "truncated_importance_sampling_ratio_min": low,
        "truncated_importance_sampling_ratio": high,
    }


def above(*ratios):
    """Log-probabilities that are `ratios` times as likely as -3."""
    return [-3 + math.log(it) for it in ratios]


def evaluate(cur, advantages, sizes=None, inside=None, unfiltered=None, threshold=None, **given):
    """The loss, its gradient by `cur`, and the metrics. Lists are for each target."""
    cur = torch.tensor(cur, requires_grad=True)
    names = {"gen": "generation_logprobs", "old": "old_logprobs", "ref": "reference_logprobs"}
    extra = {"generation_logprobs": cur.detach()} | {
        field: torch.tensor(given.pop(name)) for name, field in names.items() if name in given
    }
    responses = [torch.zeros(size) for size in sizes or [1] * len(cur)]
    batch = Batch.of([torch.zeros(1)] * len(responses), responses)
    extra["advantages"] = batch.for_each_target(torch.tensor(advantages))
    batch = batch.with_columns("target", **extra)
    for name in given.keys() & {"excluded", "episode_share"}:
        batch = batch.with_columns("sample", **{name: torch.tensor(given.pop(name))})
    logprobs = Logprobs(
        cur,
        cur if unfiltered is None else torch.tensor(unfiltered),
        torch.tensor(inside or [True] * len(cur)),
    )
    loss = GRPOLoss(LossConfig(**given), threshold)(logprobs, batch)
    mean = loss.total / loss.weight.clamp(min=1)
    mean.backward()
    sums = {name: value.item() for name, value in loss.sums.items()}
    metrics = update_metrics([Update(mean.item(), 0, 0, True, 0, sums)])
    metrics |= grpo_loss_metrics(sums) | mismatch_metrics(sums)
    metrics = {name.removeprefix("train/"): value for name, value in metrics.items()}
    return mean.item(), cur.grad.tolist(), metrics


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "gradient"),
    [
        (1.1, 2.0, -2.2, -2.2),
        (1.5, 2.0, -2.6, 0),
        (1.5, -2.0, 3.0, 3.0),
        (0.5, 2.0, -1.0, -1.0),
        (0.5, -2.0, 1.6, 0),
    ],
)
def test_the_ratio_is_clipped_only_where_that_is_worse(ratio, advantage, loss, gradient):
    result = evaluate([-1 + math.log(ratio)], [advantage], old=[-1.0], ratio_clip_max=0.3)
    assert (result[0], *result[1]) == pytest.approx((loss, gradient))


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "gradient"),
    [(2.5, -2.0, 5.0, 5.0), (4, -2.0, 6.0, 0), (4, 2.0, -2.4, 0), (0.5, -2.0, 1.6, 0)],
)
def test_dual_clipping_bounds_only_a_negative_advantage(ratio, advantage, loss, gradient):
    result = evaluate(above(ratio), [advantage], old=[-3.0], ratio_clip_c=3)
    assert (result[0], *result[1]) == pytest.approx((loss, gradient))


@pytest.mark.parametrize(("ratio", "weight"), [(1.1, 1.1), (2, 1.2), (0.5, 0.8)])
def test_cispo_keeps_the_gradient_of_a_clipped_token(ratio, weight):
    loss, gradient, _ = evaluate([-1.0], [2.0], old=[-1 - math.log(ratio)], use_cispo=True)
    assert (loss, *gradient) == pytest.approx((2 * weight, -2 * weight))


def test_gspo_clips_a_samples_geometric_mean_and_not_its_tokens():
    """The ratios are sqrt(2.42 x 0.5) = 1.1, and cbrt(1 x 1 x 8) = 2, which is clipped to 1.2."""
    cur = above(2.42, 0.5, 1, 1, 8)
    loss, gradient, metrics = evaluate(cur, [2.0, 1.0], sizes=[2, 3], old=[-3.0] * 5, **GSPO)
    assert metrics["probs_ratio_clamped_rate"] == 3 / 5
    assert (loss, *gradient) == pytest.approx((-(2.2 + 1.2) / 2, -0.55, -0.55, 0, 0, 0))


@pytest.mark.parametrize(("high", "weight"), [(10, 6), (4, 4)])
def test_gspo_weights_a_sample_by_the_product_of_its_tokens_weights(high, weight):
    settings = GSPO | truncation("tis", None, high)
    loss, gradient, metrics = evaluate(above(2, 3), [1.0], sizes=[2], gen=[-3.0] * 2, **settings)
    assert metrics["importance_weight"] == pytest.approx(weight)
    assert LossConfig(**settings).weights_may_vanish
    assert not LossConfig(**GSPO | truncation("tis", 0.5, high)).weights_may_vanish
    assert (loss, *gradient) == pytest.approx((-weight, -weight / 2, -weight / 2))


@pytest.mark.parametrize(
    ("kind", "low", "weights", "rate"),
    [
        ("tis", 0.5, [0.5, 2, 1.5, 2], 0.75),
        (None, None, [0.25, 2, 1.5, 2], 0.5),
        ("icepop", 0.5, [0, 0, 1.5, 0], 0.75),
        ("seq-mask-tis", 0.5, [0.25, 4, 0, 0], 0.5),
    ],
)
def test_truncated_importance_sampling(kind, low, weights, rate):
    """The two samples' geometric means are 1 and 3."""
    batch = {"sizes": [2, 2], "gen": [-3.0] * 4, **truncation(kind, low, 2)}
    _, gradient, metrics = evaluate(above(0.25, 4, 1.5, 6), [1.0, 1.0], **batch)
    assert gradient == pytest.approx([-it / 4 for it in weights])
    assert metrics["importance_truncation_rate"] == rate


def test_an_excluded_sample_leaves_the_loss_its_denominator_and_the_kl():
    batch = {"sizes": [1, 2], "ref": [-1.0, -2.0, -2.0], "gen": [-1.0, -1.0, -3.0]}
    loss, gradient, metrics = evaluate([-1.0] * 3, [1.0, 5.0], excluded=[False, True], **batch)
    assert (loss, gradient, metrics["num_valid_samples"]) == (-1.0, [-1.0, 0, 0], 1)
    assert metrics["token_mult_prob_error"] == pytest.approx((2 + math.e**2) / 3)


def test_without_an_old_pass_the_ratio_is_one_and_still_has_a_gradient():
    loss, gradient, metrics = evaluate([-1.0], [2.0], gen=[-3.0])
    assert (loss, gradient, metrics["probs_ratio"]) == (-2.0, [-2.0], 1.0)


def test_importance_sampling_weights_by_the_gap_to_the_generator():
    gen = [-1 - math.log(1.5)]
    loss, gradient, _ = evaluate([-1.0], [2.0], gen=gen, use_importance_sampling_correction=True)
    assert (loss, *gradient) == pytest.approx((-3.0, -3.0))


@pytest.mark.parametrize(
    ("kind", "value", "gradient"),
    [("k1", 0.5, 1.5), ("k2", 0.125, 0.625), ("k3", math.exp(-0.5) - 0.5, 0.5)],
)
def test_kl_estimators_and_their_gradients(kind, value, gradient):
    settings = {"reference_policy_kl_type": kind, "reference_policy_kl_penalty": 0.1}
    loss, grads, metrics = evaluate([-1.0], [0.0], ref=[-1.5], **settings)
    expected = (0.1 * value, 0.1 * gradient, value)
    assert (loss, *grads, metrics["kl_penalty"]) == pytest.approx(expected, rel=1e-5)


def test_kl_is_clamped_going_in_and_coming_out():
    k1 = {"reference_policy_kl_type": "k1", "kl_output_clamp_value": None}
    assert evaluate([-1.0], [0.0], ref=[-51.0], **k1)[2]["kl_penalty"] == 20
    assert evaluate([-9.0], [0.0], ref=[-1.0])[2]["kl_penalty"] == 10


def test_on_policy_kl_is_weighted_by_the_ratio_to_the_generator():
    settings = {"reference_policy_kl_type": "k1", "use_on_policy_kl_approximation": True}
    metrics = evaluate([-1.0], [0.0], ref=[-1.5], gen=[-1 - math.log(3)], **settings)[2]
    assert metrics["kl_penalty"] == pytest.approx(1.5)


def test_kl_uses_the_unfiltered_distribution():
    """Top-p raises the sampled log-probability, which is not a move from the reference."""
    assert evaluate([-0.3133], [1.0], unfiltered=[-0.4076], ref=[-0.4076])[2]["kl_penalty"] == 0


def test_sequence_level_loss_gives_each_sample_the_same_weight():
    batch = {"cur": [-1.0] * 4, "advantages": [-4.0, 0.0], "sizes": [1, 3]}
    assert evaluate(**batch)[0] == 1.0
    assert evaluate(**batch, token_level_loss=False)[0] == 2.0


def test_mismatch_metrics_match_values_worked_by_hand():
    metrics = evaluate([-1.0, -2.0], [0.0, 0.0], gen=[-1.5, -1.9])[2]
    assert metrics["token_mult_prob_error"] == pytest.approx((1.648721 + 1.105171) / 2, rel=1e-5)
    assert metrics["gen_kl_error"] == pytest.approx((0.148721 + 0.004837) / 2, rel=1e-4)
    assert metrics["policy_kl_error"] == pytest.approx((0.106531 + 0.005171) / 2, rel=1e-4)


def test_a_sample_past_the_error_threshold_leaves_the_loss_but_not_the_mismatch():
    loss, gradient, metrics = evaluate(
        [-1.0] * 3, [1.0, 5.0], sizes=[1, 2], gen=[-1.0, -1.0, -3.0], threshold=2
    )
    assert (loss, gradient, metrics["num_valid_samples"]) == (-1.0, [-1.0, 0, 0], 1)
    assert metrics["token_mult_prob_error"] == pytest.approx((2 + math.e**2) / 3)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize(
    "objective",
    [
        {"ratio_clip_c": 3},
        {"token_level_loss": False},
        {"use_cispo": True},
        GSPO,
        *(truncation(kind, 0.9, 1.1) for kind in ("tis", "icepop", "seq-mask-tis")),
    ],
)
def test_a_bad_value_at_a_masked_position_changes_nothing(bad, objective):
    clean = {"cur": [-1.0, -2.0], "old": [-1.1, -2.0], "gen": [-1.2, -1.9], "ref": [-1.5, -2.5]}
    settings = {
        "advantages": [2.0],
        **objective,
        "use_importance_sampling_correction": True,
        "use_on_policy_kl_approximation": True,
    }
    loss, gradient, metrics = evaluate(**clean, sizes=[2], **settings)
    spoiled = {name: [*values, bad] for name, values in clean.items()}
    assert evaluate(**spoiled, sizes=[3], inside=[True, True, False], **settings) == (
        loss,
        [*gradient, 0],
        metrics | {"tokens_outside_nucleus": 1},
    )


def test_a_generator_that_only_samples_outside_the_nucleus_is_still_a_mismatch():
    loss, _, metrics = evaluate([-9.0], [1.0], gen=[-1.0], inside=[False])
    assert (loss, metrics["global_valid_toks"]) == (0, 0)
    assert metrics["gen_kl_error"] == pytest.approx(7, abs=1e-3)


@pytest.mark.parametrize("old", [-100.0, -1e30, -math.inf])
@pytest.mark.parametrize(
    ("settings", "advantage", "loss", "gradient"),
    [
        ({}, 1.0, -1.2, 0),
        ({}, 0.0, 0, 0),
        ({}, -1.0, math.exp(20), math.exp(20)),
        ({"ratio_clip_c": 3}, -1.0, 3, 0),
        ({"use_cispo": True}, 1.0, 1.2, -1.2),
        ({"use_cispo": True}, -1.0, -1.2, 1.2),
        (GSPO, 1.0, -1.2, 0),
        (GSPO, 0.0, 0, 0),
        (GSPO | {"ratio_clip_c": 3}, -1.0, 3, 0),
    ],
)
def test_a_ratio_that_overflows_is_clipped_like_any_other(old, settings, advantage, loss, gradient):
    result = evaluate([-1.0], [advantage], old=[old], **settings)
    assert (result[0], *result[1]) == pytest.approx((loss, gradient))


@pytest.mark.parametrize(
    "settings",
    [
        {"use_on_policy_kl_approximation": True, "kl_input_clamp_value": None},
        {"use_importance_sampling_correction": True, "use_on_policy_kl_approximation": True},
        {"kl_input_clamp_value": None, "kl_output_clamp_value": None, "use_cispo": True},
        {"reference_policy_kl_type": "k2", "kl_input_clamp_value": None, "ratio_clip_c": 3},
        GSPO | {"use_importance_sampling_correction": True, "reference_policy_kl_type": "k1"},
        GSPO | truncation("seq-mask-tis", None, 2),
        truncation("icepop", 0.5, 2),
    ],
)
def test_no_log_probabilities_make_the_loss_its_gradient_or_a_metric_overflow(settings):
    levels = [0.0, -1.0, -100.0, -1000.0, -3e38, -math.inf]
    tokens = list(itertools.product(levels, repeat=4)) * 3
    cur, old, gen, ref = map(list, zip(*tokens, strict=True))
    advantages = [sign for sign in (8.0, 0.0, -8.0) for _ in range(len(tokens) // 6)]
    sizes = [2] * len(advantages)
    loss, gradient, metrics = evaluate(
        cur, advantages, sizes, old=old, gen=gen, ref=ref, **settings
    )
    assert math.isfinite(loss) and torch.tensor(gradient).norm().isfinite()
    assert [name for name, value in metrics.items() if not math.isfinite(value)] == []


def test_a_generator_that_rules_out_its_own_token_is_past_any_limit_on_mismatch():
    assert evaluate([-1.0], [1.0], gen=[-math.inf])[2]["gen_kl_error"] > 1e100


def test_a_nan_from_the_model_still_spoils_the_gradient_so_that_the_update_is_skipped():
    assert math.isnan(evaluate([math.nan], [1.0], old=[-1.0], gen=[-1.0])[1][0])


def test_an_episode_gains_no_weight_by_branching():
    """The first episode's three targets are one sample, or two."""
    cur, settings = [-1.0] * 4, {"token_level_loss": False}
    whole = evaluate(cur, [1.0, -2.0], sizes=[3, 1], **settings)
    split = evaluate(cur, [1.0, 1.0, -2.0], [2, 1, 1], episode_share=[2 / 3, 1 / 3, 1], **settings)
    assert split[1] == pytest.approx(whole[1]) and whole[1] == pytest.approx([-1 / 6] * 3 + [1])
    assert split[2]["num_valid_samples"] == 2
