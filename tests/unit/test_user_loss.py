"""A user's loss gets the right tokens, is normalized like ours, and fails with a clear error."""

import math
import pickle

import pytest
import torch

from nemo_rl.batch.batch import Batch
from nemo_rl.config.grpo_sections import LossConfig
from nemo_rl.errors import RunStopped, UserError
from nemo_rl.kernels.logprobs_chunked import Logprobs
from nemo_rl.losses.grpo import GRPOLoss, grpo_loss_metrics
from nemo_rl.losses.user_loss import UserLoss
from nemo_rl.run.objective import load_user_loss
from nemo_rl.sampling import Sampling, SamplingWithEntropy

# There are three samples, of 3, 1 and 2 targets.
BATCH = (
    Batch.of([torch.zeros(1)] * 3, torch.arange(10, 16).split([3, 1, 2]))
    .with_columns("sample", rewards=torch.tensor([1.0, 0.5, 0.0]))
    .with_columns(
        "target",
        advantages=torch.tensor([1.0, 1, 1, 0, -2, -2]),
        generation_logprobs=-torch.arange(1.0, 7),
    )
)


def loss_with(function=None, kwargs=None, **settings):
    own = function and UserLoss.of("mine", function, kwargs or {}, ["advantages", "rewards"])
    return GRPOLoss(LossConfig(**settings), user_loss=own)


def evaluate(loss_fn, batch=BATCH, shift=0.0, in_nucleus=None):
    """Return the mean loss, its gradients by the log-probabilities and the entropy, and metrics."""
    current = (batch["generation_logprobs"] + shift).requires_grad_()
    entropy = (-batch["generation_logprobs"] / 10).requires_grad_()
    inside = torch.tensor(in_nucleus or [True] * len(current), dtype=torch.bool)
    loss = loss_fn(Logprobs(current, current, inside, entropy), batch)
    mean = loss.total / loss.weight.clamp(min=1)
    gradients = torch.autograd.grad(mean, [current, entropy], materialize_grads=True)
    metrics = grpo_loss_metrics({name: value.item() for name, value in loss.sums.items()})
    return mean.item(), *(gradient.tolist() for gradient in gradients), metrics


def reinforce(logprobs, advantages):
    return -advantages * logprobs


@pytest.mark.parametrize(
    ("token_level", "loss", "gradient"),
    [
        (True, (1 + 2 + 3 - 10 - 12) / 6, [-1 / 6] * 3 + [0] + [2 / 6] * 2),
        (False, (2 + 0 - 11) / 3, [-1 / 9] * 3 + [0] + [2 / 6] * 2),
    ],
)
def test_the_run_takes_the_mean(token_level, loss, gradient):
    found = evaluate(loss_with(reinforce, token_level_loss=token_level))
    assert found[:2] == (pytest.approx(loss), pytest.approx(gradient))


def test_each_call_gets_only_the_valid_tokens_of_one_sample():
    calls = []

    def recording(logprobs, tokens, rewards, entropy, scale):
        calls.append((tokens.tolist(), rewards.tolist()))
        return {"loss": scale * logprobs.mean() * entropy, "late": tokens > 11}

    loss_fn = loss_with(recording, {"scale": 10})
    calls.clear()
    batch = BATCH.with_columns("sample", excluded=torch.tensor([False, True, False]))
    shift = torch.tensor([0, math.nan, 0, math.nan, 0, 0])
    loss, gradient, _, metrics = evaluate(loss_fn, batch, shift, [True, False] + [True] * 4)
    assert calls == [([10, 12], [1, 1]), ([14, 15], [0, 0])]
    assert loss == pytest.approx((-2 * (1 + 3) - 5.5 * (5 + 6)) / 4)
    assert gradient == pytest.approx([2 / 4, 0, 2 / 4, 0, 5.5 / 4, 5.5 / 4])
    assert metrics["train/loss_fn/late"] == 0.75
    assert metrics["train/entropy"] == pytest.approx(1.5 / 4)


def test_a_rank_with_no_sample_has_the_same_sums_and_a_backward_pass():
    loss_fn = loss_with(lambda logprobs: {"loss": logprobs, "mine": logprobs})
    loss, gradient, _, metrics = evaluate(loss_fn, BATCH.select([]))
    assert (loss, gradient) == (0, []) and metrics.keys() == evaluate(loss_fn)[3].keys()


def test_the_clipped_loss_written_by_a_user_gets_the_same_weights_and_kl_penalty():
    def clipped(logprobs, old_logprobs, advantages):
        ratio = (logprobs - old_logprobs).exp()
        return torch.maximum(-advantages * ratio, -advantages * ratio.clamp(0.8, 1.2))

    generation = BATCH["generation_logprobs"]
    batch = BATCH.with_columns(
        "target", old_logprobs=generation + 0.3, reference_logprobs=generation - 1
    )
    settings = {"use_importance_sampling_correction": True, "reference_policy_kl_penalty": 0.5}
    shift = torch.linspace(0, 0.7, 6)
    theirs, ours = (evaluate(loss_with(it, **settings), batch, shift) for it in (clipped, None))
    assert theirs == ours and ours[3]["train/importance_weight"] > 1.3


def test_the_entropy_bonus_is_subtracted_at_each_valid_token():
    loss_fn = loss_with(entropy_coef=0.5)
    loss, _, by_entropy, metrics = evaluate(loss_fn, in_nucleus=[False] + [True] * 5)
    assert metrics["train/entropy"] == pytest.approx(0.4)
    assert loss == pytest.approx((-1 - 1 + 0 + 2 + 2) / 5 - 0.5 * 0.4)
    assert by_entropy == pytest.approx([0] + [-0.1] * 5)


def test_the_entropy_is_computed_only_for_a_loss_that_reads_it():
    plain, current = Sampling(0.7, 0.9, 5), BATCH["generation_logprobs"]
    for loss_fn in (loss_with(), loss_with(reinforce)):
        assert loss_fn.sampling_for(plain) == plain and "train/entropy" not in evaluate(loss_fn)[3]
    for loss_fn in (loss_with(entropy_coef=0.1), loss_with(lambda entropy: entropy)):
        assert loss_fn.sampling_for(plain) == SamplingWithEntropy(0.7, 0.9, 5)
        with pytest.raises(ValueError, match="needs the entropy"):
            loss_fn(Logprobs(current, current, current < 0), BATCH)


def test_a_sample_with_no_advantage_skips_its_backward_pass_only_under_our_own_loss():
    batch = BATCH.with_columns("sample", excluded=torch.tensor([True, False, False]))
    assert loss_with().zero_gradient(batch).tolist() == [True, True, False]
    for loss_fn in (loss_with(reinforce), loss_with(entropy_coef=0.1)):
        assert loss_fn.zero_gradient(batch).tolist() == [True, False, False]


def test_a_kl_penalty_in_the_reward_is_not_in_the_loss_too():
    batch = BATCH.with_columns("target", reference_logprobs=BATCH["generation_logprobs"] - 1)
    found = evaluate(loss_with(use_kl_in_reward=True), batch)
    assert found[:2] == evaluate(loss_with())[:2]
    assert found[3]["train/kl_penalty"] == pytest.approx(math.exp(-1))


@pytest.mark.parametrize(
    ("function", "kwargs", "message"),
    [
        (lambda logprobs: logprobs.mean(), {}, r"a single number.*shape \[5\]"),
        (lambda logprobs: logprobs[:, None] * logprobs, {}, r"shape \[5, 5\]"),
        (lambda logprobs: None, {}, "returned None"),
        (lambda logprobs: {"total": logprobs}, {}, "one must be 'loss'"),
        (lambda logprobs: {"loss": logprobs, "size": 3}, {}, "type int as 'size'"),
        (lambda logprobs: logprobs.detach(), {}, "has no gradient"),
        (lambda logprobs: logprobs.log(), {}, "returned nan"),
        (lambda logprobs: (0 * logprobs).sqrt(), {}, "gradient that is not finite"),
        (lambda logprobs: logprobs.exp().mul_(2), {}, "inplace operation"),
        (lambda logprobs: 1 / 0, {}, r"ZeroDivisionError.*test_user_loss.py"),
        (lambda logprob: logprob, {}, "did you mean logprobs"),
        (reinforce, {"beta": 1}, "unexpected keyword argument 'beta'"),
        (reinforce, {"advantages": 1}, "advantages is an input"),
    ],
)
def test_a_faulty_function_is_refused_by_its_trial(function, kwargs, message):
    with pytest.raises(UserError, match=f"(?s)mine.*{message}"):
        loss_with(function, kwargs)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda logprobs, advantages: logprobs / advantages, "returned -inf"),
        (lambda logprobs: (logprobs + 4).abs().sqrt(), "gradient that is not finite"),
        (lambda logprobs: logprobs * logprobs[1], "raised IndexError"),
        (lambda logprobs: {"loss": logprobs, str(len(logprobs) > 1): logprobs}, "the same keys"),
    ],
)
def test_a_fault_that_only_real_samples_show_stops_the_run(function, message):
    loss_fn = loss_with(function)
    with pytest.raises(RunStopped, match=f"mine .*{message}"):
        evaluate(loss_fn)


def test_a_nan_from_the_model_is_left_to_skip_the_update():
    loss_fn = loss_with(lambda logprobs: logprobs.square())
    assert math.isnan(evaluate(loss_fn, shift=torch.tensor([math.nan, 0, 0, 0, 0, 0]))[1][0])


def test_a_file_is_imported_once_for_a_run_and_anew_for_the_next(tmp_path):
    file, notes = tmp_path / "mine.py", tmp_path / "imports"
    config = LossConfig(path=f"{file}:loss")
    for factor in (2, 30):
        file.write_text(
            f"with open('{notes}', 'a') as notes: notes.write('.')\n"
            f"def loss(logprobs): return {factor} * logprobs"
        )
        sent = pickle.dumps(GRPOLoss(config, user_loss=load_user_loss(config)))
        assert [evaluate(pickle.loads(sent))[0] for _ in range(2)] == [-3.5 * factor] * 2
    assert notes.read_text() == ".."


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("absent.py:loss", "FileNotFoundError"),
        ("mine.py", "write path/to/file.py:function"),
        ("mine.py:absent", "no attribute 'absent'"),
        ("mine.py:number", "must be a plain function"),
        ("mine.py:own_kl", "set loss_fn.load_reference=true"),
    ],
)
def test_a_bad_path_is_refused(tmp_path, monkeypatch, path, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(
        "number = 1\ndef own_kl(logprobs, reference_logprobs): return logprobs - reference_logprobs"
    )
    with pytest.raises(UserError, match=f"loss_fn.path={path}.*{message}"):
        load_user_loss(LossConfig(path=path, reference_policy_kl_penalty=0))
