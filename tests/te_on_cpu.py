"""Stand-ins for Transformer Engine's modules, so that the code around them runs without a GPU.

They keep its rules on shapes, and compute exactly. tests/gpu/test_backends.py has the real ones.
"""

import types
from collections import Counter
from contextlib import contextmanager
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn

from nemo_rl.kernels import te

calls = Counter()
_recipes = [None]


@contextmanager
def _autocast(enabled, recipe):
    _recipes.append(recipe if enabled else None)
    try:
        yield
    finally:
        _recipes.pop()


def _linear(kind, rows, weight):
    calls[kind, _recipes[-1]] += 1
    if _recipes[-1]:
        assert not any(size % 32 for size in (*rows.shape, *weight.shape))
    return F.linear(rows, weight)


class _Linear(nn.Linear):
    def __init__(self, inputs, outputs, bias, params_dtype, device):
        super().__init__(inputs, outputs, bias, device, params_dtype)

    def forward(self, rows):
        assert self.weight.shape == (self.out_features, self.in_features)
        return _linear("linear", rows, self.weight)


class _GroupedLinear(nn.Module):
    def __init__(self, groups, inputs, outputs, bias, device, params_dtype=None, **options):
        super().__init__()
        self.delays, self.delayed = options.get("delay_wgrad_compute"), []
        self.shapes = [(outputs, inputs)] * groups
        for group in range(groups):
            weight = nn.Parameter(torch.empty(outputs, inputs, device=device))
            self.register_parameter(f"weight{group}", weight)

    def forward(self, rows, counts):
        weights = [getattr(self, f"weight{group}") for group in range(len(counts))]
        assert [weight.shape for weight in weights] == self.shapes
        sizes = [*map(int, counts)]
        if self.delays:
            weights = [weight.detach() for weight in weights]
        groups = zip(rows.split(sizes), weights, strict=True)
        output = torch.cat([_linear("experts", *group) for group in groups])
        if self.delays and output.requires_grad:
            inputs = rows.detach().split(sizes)
            output.register_hook(lambda grad: self.delayed.append((inputs, grad.split(sizes))))
        return output

    def backward_dw(self):
        calls["delayed weight gradients", None] += 1
        for weight, rows, grad in zip(self.parameters(), *self.delayed.pop(), strict=True):
            weight.grad = grad.T @ rows


class _RMSNorm(nn.Module):
    def __init__(self, width, eps, zero_centered_gamma, device):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width, device=device))
        self.eps, self.offset = eps, int(zero_centered_gamma)

    def forward(self, rows):
        calls["rms_norm", None] += 1
        return F.rms_norm(rows, self.weight.shape, self.weight + self.offset, self.eps)


def _swiglu(interleave):
    def run(rows, scales):
        gate, up = (half.flatten(1) for half in rows.unflatten(1, (-1, 2, interleave)).unbind(2))
        return F.silu(gate) * up * scales[:, None]

    return run


def _sequential(first, activation, second):
    def run(rows, first_counts, scales, second_counts):
        calls["fused", _recipes[-1]] += 1
        assert not (first_counts % 256).any()
        return second(activation(first(rows, first_counts), scales), second_counts)

    return run


def _attention(heads, head_dim, num_gqa_groups, softmax_scale, **_):
    def run(query, key, value, cu_seqlens_q, cu_seqlens_kv, window_size, **options):
        calls["attn", None] += 1
        assert (query.shape[1:], key.shape[1]) == ((heads, head_dim), num_gqa_groups)
        left, right = (len(key) if side < 0 else side for side in window_size)
        visible = torch.zeros(len(query), len(key), dtype=torch.bool)
        for queries, keys in zip(pairwise(cu_seqlens_q), pairwise(cu_seqlens_kv), strict=True):
            end = int(options["bottom_right_diagonal"])
            behind = (
                torch.arange(*queries)[:, None] - queries[end] + keys[end] - torch.arange(*keys)
            )
            visible[slice(*queries), slice(*keys)] = (behind <= left) & (-behind <= right)
        states = (tensor.transpose(0, 1) for tensor in (query, key, value))
        output = F.scaled_dot_product_attention(
            *states, visible, scale=softmax_scale, enable_gqa=True
        )
        return output.transpose(0, 1).flatten(1)

    return run


def install():
    space = types.SimpleNamespace
    ops = space(
        RMSNorm=_RMSNorm,
        GroupedLinear=_GroupedLinear,
        ScaledSwiGLU=_swiglu,
        Sequential=_sequential,
        fused=space(GroupedMLP_CuTeGEMMGLU=space(is_supported=lambda: True)),
    )
    pytorch = space(
        Linear=_Linear,
        GroupedLinear=_GroupedLinear,
        DotProductAttention=_attention,
        autocast=_autocast,
        get_cudnn_version=lambda: (9, 19, 0),
        ops=ops,
    )
    recipes = space(**{name: lambda name=name: name for name in te._RECIPES.values()})
    te._library = lambda: space(pytorch=pytorch, common=space(recipe=recipes))
