"""Any common prefix is laid out once, and micro-batches are planned so that they have some."""

import random
from dataclasses import replace

import pytest
import torch

from nemo_rl.batch.batch import Batch
from nemo_rl.batch.document_tree import DocumentTree
from nemo_rl.batch.images import Image
from nemo_rl.batch.microbatches import Pipeline, plan_for
from nemo_rl.batch.packing import ALIGNMENT, pack
from nemo_rl.batch.prefixes import BLOCK, PrefixTrie
from tests.oracle import agent_batch, with_experts_by_token

CPU = torch.device("cpu")
TEXT, OTHER = torch.arange(1000), torch.arange(1000, 2000)


def shared_prefixes(samples, masks, **options):
    return PrefixTrie(samples, masks, **options).shared_among(range(len(samples)))


def shared(contexts, **options):
    batch = Batch.of(contexts, [TEXT[:5]] * len(contexts))
    return [(it.source, it.length) for it in shared_prefixes(*batch.samples(), **options)]


def test_an_equal_prompt_is_taken_whole_and_any_other_in_blocks():
    forked = torch.cat([TEXT[:150], OTHER[:50]])
    contexts = [TEXT[:200], OTHER[:200], TEXT[:200], forked, TEXT[:60], TEXT[:129]]
    assert shared(contexts) == [(None, 0), (None, 0), (0, 199), (2, 128), (None, 0), (3, 128)]


def test_a_branch_takes_what_an_earlier_one_sampled_but_computes_its_own_predictors():
    batch = Batch.of([TEXT[:10], TEXT[:128], TEXT[:300]], [TEXT[10:193], TEXT[128:140], TEXT[:1]])
    assert [it.length for it in shared_prefixes(*batch.samples())] == [0, 64, 192]


def test_a_sample_offers_only_its_inputs():
    batch = Batch.of([TEXT[:10], TEXT[:300]], [TEXT[10:128], TEXT[:1]])
    assert shared_prefixes(*batch.samples())[1].length == 64


def test_a_prefix_that_is_too_short_is_not_shared():
    assert shared([TEXT[:128]] * 2, shortest=128)[1] == (None, 0)
    assert shared([TEXT[:129]] * 2, shortest=128)[1] == (0, 128)
    assert shared([TEXT[:129]] * 2, shortest=None)[1] == (None, 0)


def test_part_of_a_prompt_is_shared_up_to_an_image_that_differs_or_would_be_cut():
    def with_image(start, digest):
        return [Image(start, (4, 4), digest, torch.empty)]

    contexts = [TEXT[:250], torch.cat([TEXT[:200], OTHER[:50]])]
    for start, digest, length in (130, b"a", 192), (130, b"b", 128), (180, b"a", 128):
        images = [with_image(start, b"a"), with_image(start, digest)]
        assert shared(contexts, images=images)[1] == (0, length)


@pytest.mark.parametrize("seed", range(20))
def test_each_sample_can_be_read_back_from_its_keys_and_from_the_tree(seed):
    batch = agent_batch(3, seed)
    samples, masks = batch.samples()
    row = pack(samples, masks, CPU, slices=1 + seed % 4)
    assert len(row.tokens) < 0.7 * len(batch.tokens)
    assert row.targets.tolist() == batch.tokens[batch.loss_mask].tolist()
    tree = row.document_tree(0, 1 + seed % 4)
    documents = torch.arange(len(row.tokens)).split(tree.lengths)
    ending_with = {int(document[-1]): number for number, document in enumerate(documents)}
    by_segment = row.segments.key_index.split(row.segments.key_lengths)
    for sample, keys in zip(samples, by_segment, strict=False):
        assert row.tokens[keys].tolist() == sample[:-1].tolist()
        assert row.positions[keys].tolist() == [*range(len(keys))]
        path, document = [], ending_with[int(keys[-1])]
        while document is not None:
            path[:0] = documents[document].tolist()
            document = tree.parents[document]
        assert path == keys.tolist()


def packed_lengths(batch, plan):
    def length(part):
        return len(pack(*part.samples(), CPU, routed_experts=part.routed_experts()).tokens)

    return [[length(batch.select(samples)) for samples in of_rank] for of_rank in plan]


@pytest.mark.parametrize("seed", range(20))
def test_a_plan_of_branches_holds_each_once_within_the_budget(seed):
    chance = random.Random(seed)
    batch = agent_batch(chance.randint(1, 8), seed)
    if seed % 2:
        batch = with_experts_by_token(batch, 1)
    if seed % 3 == 0:
        batch = replace(batch, group_ids=[it % (len(batch) // 2) for it in range(len(batch))])
    ranks, budget = chance.randint(1, 5), chance.choice([640, 960, 3200])
    plan = plan_for(batch, ranks, budget, min_shared_prefix=1)
    assert len(plan) == ranks and len({len(of_rank) for of_rank in plan}) == 1
    micro_batches = [samples for of_rank in plan for samples in of_rank]
    assert sorted(it for samples in micro_batches for it in samples) == [*range(len(batch))]
    assert all(any({*group} <= {*it} for it in micro_batches) for group in batch.groups())
    assert max(map(max, packed_lengths(batch, plan))) <= budget


def test_the_turns_of_an_episode_stay_together():
    """Each call of an episode rewrites the last reply, and adds a turn of the same length."""
    calls = [10, 6, 9, 7, 8, 8, 5, 11]
    histories = torch.arange(len(calls) * max(calls) * BLOCK).view(len(calls), -1)
    contexts = [
        history[: turn * BLOCK + 1]
        for history, count in zip(histories, calls, strict=True)
        for turn in range(count)
    ]
    batch = Batch.of(contexts, [OTHER[:BLOCK]] * len(contexts))
    lengths = packed_lengths(batch, plan_for(batch, 4, 4096, min_shared_prefix=1))
    assert sum(map(sum, lengths)) == sum(2 * count - 1 for count in calls) * BLOCK
    assert [*map(len, lengths)] == [1] * 4


def test_a_system_prompt_leaves_the_ranks_balanced():
    chance = random.Random(0)
    prompts = [torch.cat([TEXT[:256], torch.tensor([it, it])]) for it in range(512)]
    batch = Batch.of(prompts, [OTHER[: chance.randint(1, 1000)] for _ in prompts])
    lengths = packed_lengths(batch, plan_for(batch, 32, 16_384, min_shared_prefix=1))
    loads = [*map(sum, lengths)]
    assert max(loads) < 1.05 * sum(loads) / len(loads) + ALIGNMENT


def test_a_pipeline_gets_enough_micro_batches_after_sharing():
    prompts = [prompt for prompt in torch.arange(8 * 4096).view(8, -1) for _ in range(16)]
    batch = Batch.of(prompts, [OTHER[:256]] * len(prompts))
    (micro_batches,) = plan_for(batch, 1, 65_536, min_shared_prefix=1, pipeline=Pipeline(4, 4096))
    assert len(micro_batches) >= 32


def test_recurrent_states_count_towards_the_budget():
    """Each sample has 2 tokens of its own, and is charged 16 for keys and 64 for states."""
    batch = Batch.of([TEXT[:129]] * 400, [OTHER[:2]] * 400)
    (micro_batches,) = plan_for(batch, 1, 4096, min_shared_prefix=128)
    assert max(map(len, micro_batches)) <= 4096 // 82


def test_a_slice_takes_only_the_states_of_its_own_ancestors():
    """Two episodes fill two slices each, and the first has a fork in its first slice."""
    lengths, follows = [32, 32, 64], [-1, 15, -1]
    trees = [DocumentTree(lengths, follows, rank, 4, CPU) for rank in range(4)]
    assert trees[0].parents == [None, 0, 0, None, 3]
    assert [tree.imported for tree in trees] == [set(), {0}, set(), {3}]
    assert trees[0].exported == [[0], [2], [3], [4]]
