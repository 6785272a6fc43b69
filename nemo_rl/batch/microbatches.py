"""This module divides a batch into micro-batches of similar size, the same number for each rank.

A rank here is a data-parallel rank, which stands for all the TP x CP workers that get the same
micro-batches.

A group here is a set of samples with the same id in `Batch.group_ids`, which must stay in one
micro-batch. It need not be a GRPO group.
"""

import heapq
import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from nemo_rl.batch.batch import Batch
from nemo_rl.batch.prefixes import PrefixTrie, SharedPrefix

Plan = list[list[list[int]]]
"""A plan gives, for each data-parallel rank, the sample indices of each of its micro-batches."""

# A shared prefix is not free: attention copies its keys for each sample. So a sample that reuses a
# prefix is charged one token of the budget for every this many tokens of the prefix.
_KEYS_PER_TOKEN = 8
# A second plan is tried only if it might spare at least this fraction of the tokens.
_MIN_FRACTION_SPARED = 1 / 16
# A separate forward-only pass pays only if it takes at least this fraction of an update's tokens.
_MIN_FORWARD_ONLY_FRACTION = 1 / 8
_MICRO_BATCHES_PER_STAGE = 8


class Pipeline(NamedTuple):
    """Micro-batches are made smaller to fill these `stages`, but not below `fast_budget` tokens.

    Of M micro-batches on P stages, each stage waits for as long as P - 1 take.
    """

    stages: int = 1
    fast_budget: int = 1

    def budget(self, budget: int, tokens: int) -> int:
        """Lower `budget`, so that one rank's `tokens` make enough micro-batches."""
        if self.stages == 1:
            return budget
        filling = tokens // (_MICRO_BATCHES_PER_STAGE * self.stages)
        return min(budget, max(filling, self.fast_budget))

    def tokens_to_fill(self, budget: int) -> int:
        """Return the fewest tokens that give one rank a full micro-batch, or a full pipeline."""
        if self.stages == 1:
            return budget
        return _MICRO_BATCHES_PER_STAGE * self.stages * min(budget, self.fast_budget)


_ONE_STAGE = Pipeline()


@dataclass
class _Bundle:
    """These samples will go into one micro-batch, where they take this many tokens."""

    tokens: int
    samples: list[int]


def plan_for(
    batch: Batch,
    ranks: int,
    budget: int,
    min_shared_prefix: int | None,
    pipeline: Pipeline = _ONE_STAGE,
) -> Plan:
    """Divide `batch` into micro-batches, the same number for each of `ranks` data-parallel ranks.

    A micro-batch may be empty. It holds up to `budget` tokens, or as many as the largest sample or
    group if that is more. Neither padding nor a sample's last token is counted. A `pipeline` of
    several stages may first lower the budget.

    A sample may reuse a prefix of an earlier sample in its micro-batch, which spares most of those
    tokens. `packing.pack` shares at least as much on the worker, as it too asks a `PrefixTrie`.

    The usual plan joins only neighbors with the same prompt, which leaves it free to balance the
    ranks. Where samples have much more in common, as an agent's branches do, a plan that keeps the
    batch's order is tried too, and the one that should finish sooner is returned.
    """
    trie = PrefixTrie(*batch.samples(), min_shared_prefix, batch.images, batch.routed_experts())
    # A sample's last token is only a target, and is not an input.
    sizes, groups = (batch.lengths - 1).tolist(), batch.groups()
    prefixes = trie.shared_among(range(len(batch)))
    saved = [_saved_tokens(prefix, min_shared_prefix) for prefix in prefixes]
    budget = pipeline.budget(budget, (sum(sizes) - sum(saved)) // ranks)

    by_neighbors = [
        saved[sample] if prefix.is_whole and prefix.source == sample - 1 else 0
        for sample, prefix in enumerate(prefixes)
    ]
    usual = plan_micro_batches(sizes, by_neighbors, ranks, budget, groups)
    if sum(saved) - sum(by_neighbors) <= _MIN_FRACTION_SPARED * (sum(sizes) - sum(by_neighbors)):
        return usual

    def tokens(samples: list[int]) -> int:
        spared = (_saved_tokens(it, min_shared_prefix) for it in trie.shared_among(samples))
        return sum(sizes[sample] for sample in samples) - sum(spared)

    def duration(plan: Plan) -> int:
        return sum(max(map(tokens, of_round)) for of_round in zip(*plan, strict=True))

    sources = [prefix.source for prefix in prefixes]
    return min(usual, _plan_in_order(sizes, saved, sources, ranks, budget, groups), key=duration)


def _saved_tokens(prefix: SharedPrefix, min_shared_prefix: int | None) -> int:
    """Return how many fewer tokens of the budget a sample takes because it reuses `prefix`.

    Besides attention's copies of the keys, the sample is charged half of `min_shared_prefix` for
    the states that recurrent layers keep for it. That is nothing in a model without such layers.
    """
    if not (prefix.length and min_shared_prefix):
        return 0
    return prefix.length - prefix.length // _KEYS_PER_TOKEN - min_shared_prefix // 2


def _plan_in_order(
    sizes: Sequence[int],
    saved: Sequence[int],
    sources: Sequence[int | None],
    ranks: int,
    budget: int,
    groups: Sequence[Sequence[int]],
) -> Plan:
    """Cut `groups` into consecutive micro-batches: as few as fit, and then as even as can be.

    Sample i takes `sizes[i]` tokens, or `saved[i]` fewer if `sources[i]` is in its micro-batch.
    """

    def tokens_beside(others: set[int], group: Sequence[int]) -> int:
        return sum(
            sizes[it] - (saved[it] if sources[it] in others or sources[it] in group else 0)
            for it in group
        )

    def filled(limit: int) -> list[_Bundle]:
        bins, members = [_Bundle(0, [])], set[int]()
        for group in groups:
            added = tokens_beside(members, group)
            if members and bins[-1].tokens + added > limit:
                bins.append(_Bundle(0, []))
                members.clear()
                added = tokens_beside(members, group)
            bins[-1].tokens += added
            bins[-1].samples += group
            members.update(group)
        return bins

    count = ranks * math.ceil(len(filled(budget)) / ranks)
    # The search returns a limit that it has found to work, or else `budget`.
    bins = filled(bisect_left(range(budget), True, key=lambda limit: len(filled(limit)) <= count))
    bins += [_Bundle(0, [])] * (count - len(bins))
    return _in_rounds(sorted(bins, key=lambda bin: -bin.tokens), ranks)


def _in_rounds(bins: Sequence[_Bundle], ranks: int) -> Plan:
    """Deal out `bins`, which go from fullest to emptiest.

    A round is one micro-batch on each rank. Ranks wait for each other in every round, so bins of
    similar size go in the same one.
    """
    return [[sorted(bin.samples) for bin in bins[rank::ranks]] for rank in range(ranks)]


def split_forward_only(batch: Batch, zero_gradient: Tensor | None) -> tuple[list[int], list[int]]:
    """Return the indices of the samples that need a backward pass, and of those that do not.

    `zero_gradient` [samples] marks the samples to which the loss will give no gradient. The second
    list is empty if `zero_gradient` is None, or if the marked samples hold too few of the batch's
    tokens to be worth a pass of their own. Samples with the same id in `group_ids` go into the
    second list only if all of them are marked. If every sample of the batch is marked, the first
    sample and any with its id still get a backward pass, since the optimizer must step on a zero
    gradient too.
    """
    everything = list(range(len(batch)))
    if zero_gradient is None:
        return everything, []
    is_zero = zero_gradient.tolist()
    groups = batch.groups()
    skipped_groups = [group for group in groups if all(is_zero[sample] for sample in group)]
    skipped = {sample for group in skipped_groups for sample in group}
    if batch.lengths[[*skipped]].sum() < _MIN_FORWARD_ONLY_FRACTION * len(batch.tokens):
        return everything, []
    if len(skipped) == len(batch):
        skipped -= set(groups[0])
    return [sample for sample in everything if sample not in skipped], sorted(skipped)


def plan_micro_batches(
    sizes: Sequence[int],
    reusable: Sequence[int],
    ranks: int,
    budget: int,
    groups: Sequence[Sequence[int]] | None = None,
) -> Plan:
    """Assign the samples to micro-batches, the same number for each rank. Some may be empty.

    Sample i takes `sizes[i]` tokens, or `reusable[i]` fewer if sample i - 1 is in its micro-batch.
    Each of `groups` lists samples that must stay in one micro-batch; by default every sample is on
    its own. If a group is larger than `budget`, the largest group's size becomes the budget of all
    micro-batches.
    """
    whole_groups = [
        _Bundle(_tokens_of(group, sizes, reusable), list(group))
        for group in groups or [[sample] for sample in range(len(sizes))]
    ]
    total = sum(sizes) - sum(reusable)
    # With more rounds than the groups can fill, some would be empty on every rank.
    rounds = max(1, math.ceil(min(total / (ranks * budget), len(whole_groups) / ranks)))
    budget = max(budget, *(group.tokens for group in whole_groups))
    while True:
        even_size = min(budget, math.ceil(total / (ranks * rounds)))
        bins = _spread(_join_by_prefix(whole_groups, reusable, even_size), ranks * rounds)
        if bins[0].tokens <= budget:
            return _in_rounds(bins, ranks)
        rounds += math.ceil(rounds / 16)


def _tokens_of(group: Sequence[int], sizes: Sequence[int], reusable: Sequence[int]) -> int:
    members = set(group)
    saved = sum(reusable[sample] for sample in group if sample - 1 in members)
    return sum(sizes[sample] for sample in group) - saved


def _join_by_prefix(
    groups: Sequence[_Bundle], reusable: Sequence[int], limit: int
) -> list[_Bundle]:
    """Join neighboring groups that share a prefix, as long as they stay within `limit` tokens."""
    bundles: list[_Bundle] = []
    for group in groups:
        first = group.samples[0]
        follows_prefix = reusable[first] > 0 and bundles[-1].samples[-1] == first - 1
        added = group.tokens - reusable[first]
        if follows_prefix and bundles[-1].tokens + added <= limit:
            bundles[-1].tokens += added
            bundles[-1].samples += group.samples
        else:
            bundles.append(_Bundle(group.tokens, list(group.samples)))
    return bundles


def _spread(bundles: list[_Bundle], count: int) -> list[_Bundle]:
    """Put each bundle, largest first, into the emptiest of `count` bins.

    Return the bins from fullest to emptiest.
    """
    bins: list[tuple[int, int, list[int]]] = [(0, number, []) for number in range(count)]
    for bundle in sorted(bundles, key=lambda bundle: -bundle.tokens):
        tokens, number, samples = bins[0]
        samples += bundle.samples
        heapq.heapreplace(bins, (tokens + bundle.tokens, number, samples))
    return [_Bundle(tokens, samples) for tokens, _, samples in sorted(bins, reverse=True)]
