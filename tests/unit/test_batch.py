"""A batch's named columns follow their samples, and its groups stay together."""

import random
from dataclasses import replace

import pytest
import torch

from nemo_rl.batch.batch import Batch
from nemo_rl.batch.microbatches import plan_for, split_forward_only
from nemo_rl.batch.packing import pack
from nemo_rl.config.grpo_sections import LossConfig
from nemo_rl.kernels.logprobs_chunked import Logprobs
from nemo_rl.losses.grpo import GRPOLoss
from tests.oracle import random_batch


def three_samples():
    prompts = [torch.tensor(ids) for ids in ([1], [2, 3], [4])]
    return Batch.of(prompts, [torch.tensor(ids) for ids in ([5, 6], [7], [8, 9, 10])])


def test_columns_of_each_unit_follow_their_samples():
    batch = three_samples()
    batch = batch.with_columns("token", doubled=2 * batch.tokens)
    batch = batch.with_columns("target", target=batch.tokens[batch.loss_mask])
    batch = batch.with_columns("sample", number=torch.arange(3))
    part = batch.select([2, 0]).to(torch.device("cpu"))
    assert part["doubled"].tolist() == [8, 16, 18, 20, 2, 10, 12]
    assert part["target"].tolist() == [8, 9, 10, 5, 6]
    assert part.for_each_target(part["number"]).tolist() == [2, 2, 2, 0, 0]
    assert part.sum_each_sample(part["target"]).tolist() == [27, 11]


def test_a_column_of_the_wrong_length_or_name_is_refused():
    with pytest.raises(ValueError, match="'advantages' has 3 entries, but the batch has 6 targets"):
        three_samples().with_columns("target", advantages=torch.zeros(3))
    with pytest.raises(KeyError, match="no column 'advantages'"):
        three_samples()["advantages"]


def test_a_first_token_that_carries_loss_and_an_uneven_split_are_refused():
    with pytest.raises(ValueError, match="first token cannot carry loss"):
        Batch.of([torch.arange(2), torch.arange(0)], [torch.arange(3)] * 2)
    with pytest.raises(ValueError, match="3 samples cannot be split into batches of 2"):
        three_samples().split(2)


def test_each_token_is_trained_by_its_own_advantage():
    advantages = torch.tensor([1.0, -1.0, 0.0, 0.0, 0.0, 3.0])
    logprobs = torch.full([6], -1.0, requires_grad=True)
    batch = three_samples().with_columns(
        "target", advantages=advantages, generation_logprobs=logprobs.detach()
    )
    loss_fn = GRPOLoss(LossConfig(reference_policy_kl_penalty=0))
    loss_fn(Logprobs(logprobs, logprobs, torch.ones(6).bool()), batch).total.backward()
    assert logprobs.grad.tolist() == (-advantages).tolist()
    assert loss_fn.zero_gradient(batch).tolist() == [False, True, False]


@pytest.mark.parametrize("seed", range(30))
def test_a_group_stays_in_one_micro_batch_within_the_budget(seed):
    chance = random.Random(seed)
    batch = random_batch(6, 4, seed, longest=20)
    neighbours = [sample // 2 for sample in range(24)]
    batch = replace(batch, group_ids=chance.sample(neighbours, 24) if seed % 2 else neighbours)
    plan = plan_for(batch, chance.randint(1, 4), 96, min_shared_prefix=1)
    micro_batches = [samples for rank in plan for samples in rank]
    assert sorted(sample for samples in micro_batches for sample in samples) == [*range(24)]
    for samples in micro_batches:
        part = batch.select(samples)
        assert all(len(group) == 2 for group in part.groups())
        assert len(pack(*part.samples(), torch.device("cpu")).tokens) <= 96


def test_only_whole_groups_skip_the_backward_pass_or_go_to_another_update():
    batch = Batch.of([torch.arange(5)] * 6, [torch.arange(5)] * 6)
    batch = replace(batch, group_ids=[0, 0, 1, 1, 2, 2])
    zero_gradient = torch.tensor([False, True, True, True, True, False])
    assert split_forward_only(batch, zero_gradient) == ([0, 1, 4, 5], [2, 3])
    assert split_forward_only(batch, torch.ones(6).bool()) == ([0, 1], [2, 3, 4, 5])
    assert [part.group_ids for part in batch.split(2)] == [[0, 0], [1, 1], [2, 2]]
    with pytest.raises(ValueError, match="would part samples with one group id"):
        batch.split(3)
