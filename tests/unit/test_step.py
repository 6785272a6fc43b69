"""What a GRPO step asks of the policy ahead of its updates."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from nemo_rl.algorithms.grpo import batches_for_updates
from nemo_rl.config.load import load_config
from nemo_rl.environments.types import Score
from nemo_rl.kernels.logprobs_chunked import Logprobs
from nemo_rl.losses.grpo import GRPOLoss
from nemo_rl.rollouts.buffer import ScoredGroups
from nemo_rl.rollouts.types import Rollout, Turn
from nemo_rl.run.objective import GRPOObjective
from nemo_rl.sampling import Sampling
from tests.oracle import random_batch


def targets(batch):
    return batch.tokens[batch.loss_mask].float()


def rollout_of(tokens):
    reply = SimpleNamespace(tokens=np.array(tokens), logprobs=np.zeros(len(tokens)), experts=None)
    return Rollout(None, [Turn(np.array([9]), reply)], "", Score(0.0), False, 0)


def test_the_batch_has_the_references_unfiltered_logprobs_and_their_penalty(config_file):
    def logprobs(batch, sampling, model):
        assert sampling == Sampling(0.5)
        return Logprobs(
            None, -targets(batch) if model == "reference" else -targets(batch) / 2, None
        )

    kl = "use_kl_in_reward: true, reference_policy_kl_type: k1, reference_policy_kl_penalty: 2"
    overrides = (
        "grpo.adv_estimator={name: reinforce_plus_plus, minus_baseline: false}",
        f"loss_fn={{{kl}, entropy_coef: 0.1}}",
        "policy.generation={temperature: 0.5, top_p: 0.9}",
    )
    objective = GRPOObjective.of(load_config(config_file, overrides))
    rollouts = [rollout_of([1, 0, 2]), rollout_of([3])]
    groups = ScoredGroups([0], rollouts, torch.tensor([[3.0, 5.0]]).double(), [0, 0])
    batch, _ = objective.batch(SimpleNamespace(logprobs=logprobs), groups)
    assert batch["reference_logprobs"].tolist() == [-1, 0, -2, -3]
    assert batch["rewards"].tolist() == [3, 5]
    # Each token's penalty is its id, so the returns are 0, 1, 1 and 2.
    assert batch["advantages"].tolist() == pytest.approx([-(2**0.5), 0, 0, 2**0.5])


def test_a_loss_that_reads_rewards_gets_none_that_is_missing_or_raised_by_a_failure(config_file):
    own = config_file.with_name("own.py")
    own.write_text("def plain(logprobs, rewards): return -rewards * logprobs")
    settings = f"loss_fn={{path: '{own}:plain', reference_policy_kl_penalty: 0}}"
    opd = "grpo.adv_estimator.name=opd", "teacher.model_name=any"
    objective = GRPOObjective.of(load_config(config_file, [settings, *opd]))
    scores = Score(-3.0), Score(0.0, unscored=True), *[Score(0.0, "too long")] * 2
    rollouts = [replace(rollout_of([1]), score=score) for score in scores]
    groups = ScoredGroups([0, 1], rollouts, torch.tensor([[-3, torch.nan], [0, 0]]), [0] * 4)
    batch = objective.scored_batch(None, groups)
    assert batch["rewards"][~batch["excluded"]].tolist() == [-3, -3, -3]


@pytest.mark.parametrize("size", [4, 16])
def test_only_later_updates_take_old_logprobs_from_a_pass_of_their_own(config_file, size):
    asked = []

    def old_logprobs(batch, sampling, loss_fn):
        asked.extend(batch.lengths.tolist())
        return Logprobs(targets(batch), -targets(batch), targets(batch) > 20)

    config = load_config(config_file, [f"policy.train_global_batch_size={size}"])
    policy = SimpleNamespace(old_logprobs=old_logprobs)
    batch = random_batch(4, 4)
    batch = batch.with_columns("target", reference_logprobs=-targets(batch))
    sizes = [size] * (16 // size)
    batches = batches_for_updates(policy, batch, sizes, Sampling(), GRPOLoss(config.loss_fn))
    first, *later = batches

    assert [len(it) for it in batches] == sizes
    assert torch.equal(torch.cat([it["reference_logprobs"] for it in batches]), -targets(batch))
    assert "old_logprobs" not in first and "in_old_nucleus" not in first
    assert asked == batch.lengths[size:].tolist()
    for it in later:
        assert torch.equal(it["old_logprobs"], targets(it))
        assert torch.equal(it["in_old_nucleus"], targets(it) > 20)
