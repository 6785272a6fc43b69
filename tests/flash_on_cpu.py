"""These CPU stand-ins for torch's two flash kernels let the code around them run without a GPU."""

from itertools import pairwise

import torch


def _scores(query, key, cu_seqlens_q, cu_seqlens_k, settings, options):
    """Return the scores [heads, queries, keys], with -inf where a query does not see a key.

    A segment's last query is aligned with its last key.
    """
    *max_seqlens, _, is_causal = settings
    assert (
        max_seqlens[0] >= cu_seqlens_q.diff().max() and max_seqlens[1] >= cu_seqlens_k.diff().max()
    )
    assert (cu_seqlens_q[-1], cu_seqlens_k[-1]) == (len(query), len(key))
    left, right = (options[f"window_size_{side}"] % len(key) for side in ("left", "right"))
    right = 0 if is_causal else right
    visible = torch.zeros(len(query), len(key), dtype=torch.bool)
    for queries, keys in zip(pairwise(cu_seqlens_q), pairwise(cu_seqlens_k), strict=True):
        distance = torch.arange(*queries)[:, None] - queries[1] + keys[1] - torch.arange(*keys)
        visible[slice(*queries), slice(*keys)] = (-right <= distance) & (distance <= left)
    scores = torch.einsum("qhd,khd->hqk", query, key) * options["scale"]
    return scores.masked_fill(~visible, -torch.inf)


def _by_head(*states):
    return [
        tensor.float().repeat_interleave(states[0].shape[1] // tensor.shape[1], 1)
        for tensor in states
    ]


def _forward(query, key, value, cu_seqlens_q, cu_seqlens_k, *rest, **options):
    q, k, v = _by_head(query, key, value)
    scores = _scores(q, k, cu_seqlens_q, cu_seqlens_k, rest[:4], options)
    output = torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).to(query.dtype).contiguous()
    return output, scores.logsumexp(-1), *(torch.empty(0) for _ in range(3))


def _backward(grad, query, key, value, output, lse, cu_seqlens_q, cu_seqlens_k, *rest, **options):
    """Like the kernel, this takes the softmax's normalizer from `lse`."""
    q, k, v, grad, output = _by_head(query, key, value, grad, output)
    weights = (_scores(q, k, cu_seqlens_q, cu_seqlens_k, rest[:4], options) - lse[..., None]).exp()
    dweights = torch.einsum("qhd,khd->hqk", grad, v) - (grad * output).sum(-1).T[..., None]
    dscores = weights * dweights * options["scale"]
    grads = (
        torch.einsum("hqk,khd->qhd", dscores, k),
        torch.einsum("hqk,qhd->khd", dscores, q),
        torch.einsum("hqk,qhd->khd", weights, grad),
    )
    return tuple(
        tensor.unflatten(1, (like.shape[1], -1)).sum(2).to(like.dtype).contiguous()
        for tensor, like in zip(grads, (query, key, value), strict=True)
    )


def install():
    torch.library.impl("aten::_flash_attention_forward", "cpu", _forward)
    torch.library.impl("aten::_flash_attention_backward", "cpu", _backward)
