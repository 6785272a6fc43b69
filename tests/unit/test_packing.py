"""Samples are packed into rows and micro-batches without loss or excess."""

import random

import pytest
import torch

from nemo_rl.batch.batch import Batch
from nemo_rl.batch.microbatches import plan_for, plan_micro_batches
from nemo_rl.batch.packing import ALIGNMENT, pack
from tests.oracle import random_batch

CPU = torch.device("cpu")


def test_a_shared_prompt_is_laid_out_once():
    prompts = [torch.tensor(ids) for ids in ([1, 2, 3], [1, 2, 3], [1, 9, 3])]
    responses = [torch.tensor(ids) for ids in ([4, 5], [6, 7], [8])]
    row = pack(*Batch.of(prompts, responses).samples(), CPU)
    assert row.tokens[:9].tolist() == [1, 2, 3, 4, 3, 6, 1, 9, 3]
    assert row.positions[:9].tolist() == [0, 1, 2, 3, 2, 3, 0, 1, 2]
    assert row.segments.key_index[:11].tolist() == [0, 1, 2, 3, 0, 1, 4, 5, 6, 7, 8]
    assert (row.predictors.tolist(), row.targets.tolist()) == ([2, 3, 4, 5, 8], [4, 5, 6, 7, 8])
    assert len(row.tokens) == ALIGNMENT


@pytest.mark.parametrize("seed", range(30))
def test_a_plan_holds_each_sample_once_within_the_budget(seed):
    chance = random.Random(seed)
    batch = random_batch(chance.randint(1, 9), chance.randint(1, 6), seed, longest=17)
    ranks, budget = chance.randint(1, 5), chance.choice([32, 64, 320])
    sharing = 1 if seed % 3 else None
    plan = plan_for(batch, ranks, budget, sharing)
    micro_batches = [samples for share in plan for samples in share]
    assert len(plan) == ranks and len({len(share) for share in plan}) == 1
    assert sorted(i for samples in micro_batches for i in samples) == list(range(len(batch)))
    for samples in micro_batches:
        part = batch.select(samples)
        row = pack(*part.samples(), CPU, min_shared_prefix=sharing)
        assert len(row.tokens) <= budget
        assert row.targets.tolist() == part.tokens[part.loss_mask].tolist()


def test_the_copies_of_a_shared_prompts_keys_count_towards_the_budget():
    """Shared, all 64 samples would take 1,500 tokens, and 64,000 keys."""
    batch = Batch.of([torch.arange(1000)] * 64, [torch.arange(8)] * 64)
    (share,) = plan_for(batch, 1, 4096, min_shared_prefix=1)
    rows = [pack(*batch.select(samples).samples(), CPU) for samples in share]
    assert max(len(row.segments.key_index) for row in rows) < 8 * 4096


def test_ranks_get_like_loads_from_skewed_lengths():
    chance = random.Random(0)
    sizes = [min(int(chance.paretovariate(1.2) * 50), 2000) for _ in range(512)]
    plan = plan_micro_batches(sizes, [0] * 512, 8, 4096)
    loads = [sum(sizes[i] for samples in share for i in samples) for share in plan]
    assert max(loads) < 1.05 * min(loads)


def test_selecting_samples_keeps_their_own_values():
    batch = random_batch(3, 2)
    by_sample = batch["generation_logprobs"].split(batch.target_counts.tolist())
    part = batch.select([4, 1])
    assert torch.equal(part["generation_logprobs"], torch.cat([by_sample[4], by_sample[1]]))
    assert torch.equal(part.samples()[0][0], batch.samples()[0][4])
