"""The comparison with stock transformers fails when any one mechanism is taken out."""

from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch

from fixtures import tiny
from nemo_rl.batch import packing
from nemo_rl.batch.document_tree import DocumentTree
from nemo_rl.kernels import logprobs_chunked
from nemo_rl.models.layers import attention, recurrent
from nemo_rl.parallel import context, fsdp, recurrences, shards, tensor, vocabulary
from nemo_rl.parallel.dispatch import all_to_all
from tests.distributed.cases import axes, case
from tests.distributed.ranks import assert_equal_to_hf, run_on_ranks
from tests.oracle import batch_of, random_batch


def swap(owner, name, stand_in):
    """Replace an attribute for the rest of a rank's life. A name that is gone raises an error."""
    patch.object(owner, name, stand_in).start()


def state_passing():
    starting_states = recurrences._starting_states

    def zeros(*inputs):
        return {document: 0 * state for document, state in starting_states(*inputs).items()}

    swap(recurrences, "_starting_states", zeros)


def transitions():
    for kind in (recurrent.DeltaRule, recurrent.Mamba2Scan):

        def carries(self, documents, carries=kind.carries):
            return [it._replace(transition=0 * it.transition) for it in carries(self, documents)]

        swap(kind, "carries", carries)


def halo():
    def alone(inputs, weight, bias, tree, _):
        return recurrences.causal_convolution(inputs, weight, bias, tree.documents(tree.own))

    swap(recurrent, "tree_convolution", alone)


def document_bounds():
    def as_one(row, rank, size):
        return DocumentTree([len(row.tokens)], [-1], rank, size, row.tokens.device)

    swap(packing.PackedRow, "document_tree", as_one)


def sliding_window():
    attend = attention.packed_attention
    swap(attention, "packed_attention", lambda *arguments: attend(*arguments[:-1], window=None))


def order_of_repeated_kv_heads():
    def interleaved(attend, query, key, value, cp):
        return context.ulysses_attention(
            attend, query, key.repeat(1, 2, 1), value.repeat(1, 2, 1), cp
        )

    swap(attention, "ulysses_attention", interleaved)


def sum_over_copies():
    swap(fsdp, "_all_reduce_gradient", lambda copies, grad: grad)


def sum_over_repeated_kv_heads():
    all_reduce = fsdp._all_reduce_gradient

    def only_over_all_of_tp(copies, grad):
        return all_reduce(copies, grad) if copies.size == 4 else grad

    swap(fsdp, "_all_reduce_gradient", only_over_all_of_tp)


def bias_added_once():
    swap(tensor.RowParallelLinear, "forward", torch.nn.Linear.forward)


def loss_counted_once():
    swap(vocabulary, "counted_once", lambda result, axis: result)


def padding_masked():
    masked = logprobs_chunked.logits_of

    def unmasked(*inputs):
        return masked(*inputs[:-1], replace(inputs[-1], vocab_size=999))

    swap(logprobs_chunked, "logits_of", unmasked)


def padding_token_has_no_gradient():
    swap(vocabulary, "nn", type("nn", (), {"Embedding": type(None)}))


def experts_regrouped_on_arrival():
    sorting, dispatch = all_to_all._sorting, all_to_all._compute_on_their_ranks

    def as_they_arrive(*inputs):
        with patch.object(all_to_all, "_sorting", lambda keys: sorting(0 * keys)):
            return dispatch(*inputs)

    swap(all_to_all, "_compute_on_their_ranks", as_they_arrive)


def copies_counted_once_in_the_norm():
    swap(shards.ShardSpec, "replica_count", lambda *_: 1)


def without(removed, family, ranks, quick=False, **sizes):
    name = f"{removed.__name__}-{family}-{ranks}"
    return case(removed, family, ranks, axes(**sizes), quick=quick, id=name)


REMOVALS = [
    without(state_passing, "nemotron_h", 2, cp=2),
    without(state_passing, "qwen3_5_moe", 2, tp=2),
    *(without(transitions, family, 4, cp=4) for family in ("nemotron_h", "qwen3_5_moe")),
    *(without(halo, family, 2, cp=2) for family in ("nemotron_h", "qwen3_5_moe")),
    *(  # On one rank, only a shared prefix needs these.
        without(removed, family, 1)
        for removed in (state_passing, halo)
        for family in ("nemotron_h", "qwen3_5_moe")
    ),
    *(without(document_bounds, family, 1) for family in ("nemotron_h", "qwen3_5_moe")),
    without(sliding_window, "gemma3_text", 2, cp=2),
    without(order_of_repeated_kv_heads, "llama", 4, cp=4),
    without(sum_over_copies, "gemma3_text", 2, tp=2, quick=True),
    without(sum_over_repeated_kv_heads, "qwen3", 4, tp=4),
    without(bias_added_once, "llama", 2, tp=2),
    without(loss_counted_once, "qwen3_moe", 2, tp=2, ep=2),
    without(padding_masked, "gemma3_text", 2, tp=2),
    without(padding_token_has_no_gradient, "qwen3", 2, tp=2),
    without(experts_regrouped_on_arrival, "qwen3_moe", 2, ep=2),
    without(copies_counted_once_in_the_norm, "qwen3_moe", 2, replicas=2),
]


def _apply_every_removal():
    for removal in REMOVALS:
        removal.values[0]()


def test_every_removal_names_something_that_exists():
    """Most removals are in the slow tier, where a stale name would be found late."""
    run_on_ranks(1, _apply_every_removal)


@pytest.mark.parametrize(("removed", "family", "ranks", "settings"), REMOVALS)
def test_the_comparison_fails_without(tmp_path, removed, family, ranks, settings):
    # A sample that spans whole slices, and then some that share a prompt.
    batch = batch_of([(10, 100), (3, 15)]) if removed is transitions else random_batch(4, 2, 0, 40)
    folder = tiny.save_model(tmp_path, family)
    compare = partial(assert_equal_to_hf, folder, batch, ranks, 160, settings)
    compare()
    with pytest.raises(AssertionError):
        compare(first=removed)
