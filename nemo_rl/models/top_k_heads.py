"""These are distillation's heads: one picks a teacher's top k, and one scores them in a student."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from nemo_rl.batch.packing import PackedRow
from nemo_rl.kernels.candidates import candidate_scores, over_all_shards, top_logits
from nemo_rl.kernels.logits import HeadSlice
from nemo_rl.models.causal_lm import CausalLM
from nemo_rl.models.heads import LogprobHead, logit_cap
from nemo_rl.parallel.vocabulary import join_targets, predictor_states
from nemo_rl.sampling import Sampling


class TopK(NamedTuple):
    """These are the likeliest tokens in each target's place, the likeliest first.

    All log-probabilities are over the whole vocabulary, at the sampling temperature.
    """

    logprobs: Tensor
    """[targets, k]"""
    ids: Tensor
    """[targets, k]"""
    of_targets: Tensor
    """[targets] These are the log-probabilities of the targets themselves."""


class CandidateLogprobs(NamedTuple):
    """This describes a model's distribution in each target's place, at the sampling temperature."""

    candidates: Tensor
    """[targets, k] These are the candidates' log-probabilities, over the whole vocabulary."""
    entropy: Tensor
    """[targets] This is the entropy over the whole vocabulary, in nats."""
    unfiltered: Tensor
    """[targets] This is `Logprobs.unfiltered`, for metrics. It has no gradient."""
    sampled: Tensor
    """[targets] This is `Logprobs.sampled`, to compare with the generator. It has no gradient."""


@dataclass(frozen=True)
class TopKHead:
    """This head gives the `k` likeliest of the first `id_limit` ids. It has no gradient.

    `k` must not be above `id_limit`, nor `id_limit` above the model's vocabulary.
    """

    k: int
    id_limit: int

    def __call__(
        self,
        model: CausalLM,
        hidden: Tensor,
        row: PackedRow,
        sampling: Sampling,
        chunk_size: int | None,
    ) -> TopK:
        mesh, (head, head_slice) = model.mesh, _shard_of(model)
        hidden = predictor_states(hidden, row, mesh)
        targets = row.targets[row.targets_in_slice(mesh.cp.rank, mesh.cp.size)]
        settings = self.k, self.id_limit, sampling.temperature, chunk_size
        *own, scores = top_logits(hidden, head, targets, *settings, head_slice)
        target_logit, lse = mesh.tp.all_gather(scores[None]).logsumexp(0).split(1, dim=1)
        logits, ids = (mesh.tp.all_gather(it.T).T for it in own)
        logits, best = logits.topk(self.k)
        logprobs = join_targets(torch.cat([logits, target_logit], 1) - lse, row, mesh)
        ids = join_targets(ids.gather(1, best).int(), row, mesh)
        return TopK(logprobs[:, :-1], ids, logprobs[:, -1])


class CandidateHead:
    """This head scores the `candidates` of a row. A row that has none gets no such scores."""

    def __call__(
        self,
        model: CausalLM,
        hidden: Tensor,
        row: PackedRow,
        sampling: Sampling,
        chunk_size: int | None,
    ) -> CandidateLogprobs:
        mesh, (head, head_slice) = model.mesh, _shard_of(model)
        ids = row.targets[:, None]
        if row.candidates is not None:
            ids = torch.cat([row.candidates.long(), ids], 1)
        ids = ids[row.targets_in_slice(mesh.cp.rank, mesh.cp.size)]
        states = predictor_states(hidden, row, mesh)
        own = candidate_scores(states, head, ids, sampling.temperature, chunk_size, head_slice)
        scores = join_targets(over_all_shards(mesh.tp.all_gather(own[None])), row, mesh)
        sampled = unfiltered = scores[:, -2].detach()
        if sampling.filters:  # The generator normalizes over the nucleus, which takes another pass.
            with torch.no_grad():
                sampled = LogprobHead()(model, hidden, row, sampling, chunk_size).sampled
        fields = scores[:, :-2], scores[:, -1], unfiltered, sampled
        # FSDP warns of an output that is a view.
        return CandidateLogprobs(*(field.clone() for field in fields))


def _shard_of(model: CausalLM) -> tuple[Tensor, HeadSlice]:
    """Return this TP rank's shard of the output embedding, and which ids it covers."""
    head = model.vocabulary_tables[-1].weight
    assert isinstance(head, Tensor)
    first_id, config = model.mesh.tp.rank * len(head), model.config
    return head, HeadSlice(first_id, config.vocab_size, cap=logit_cap(config))
