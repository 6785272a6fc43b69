"""This is distillation written out over whole logits, with plain transformers."""

import torch


def hf_logits(model, batch, temperature=1.0):
    """Return the logits [targets, vocab] in the targets' places, one sample at a time."""
    parts = []
    for tokens, mask in zip(*batch.samples(), strict=True):
        logits = model(tokens[None].long(), use_cache=False).logits[0, :-1]
        parts.append(logits[mask[1:]] / temperature)
    return torch.cat(parts)


def _with_rest(logprobs, ids):
    rest = logprobs.scatter(1, ids, -torch.inf).logsumexp(1, keepdim=True)
    return torch.cat([logprobs.gather(1, ids), rest], 1)


def top_k_kl(student, teacher, k, forward_share, zero_outside_topk):
    """Return the mean loss, from logits [targets, vocab] whose vocabularies may differ in size."""
    values, ids = teacher.detach()[:, : student.shape[1]].topk(k)
    log_q = values.log_softmax(1)
    if zero_outside_topk:
        log_p = student.log_softmax(1)
        everywhere = torch.full_like(log_p, -100).scatter(1, ids, log_q)
        reverse = (log_p.exp() * (log_p - everywhere)).sum(1)
        log_p = log_p.gather(1, ids)
    elif zero_outside_topk is None:
        log_p, log_q = (
            _with_rest(logits.log_softmax(1), ids) for logits in (student, teacher.detach())
        )
        reverse = (log_p.exp() * (log_p - log_q)).sum(1)
    else:
        log_p = student.gather(1, ids).log_softmax(1)
        reverse = (log_p.exp() * (log_p - log_q)).sum(1)
    forward = (log_q.exp() * (log_q - log_p)).sum(1)
    return (forward_share * forward + (1 - forward_share) * reverse).mean()
