"""Attention is priced by the kernel that would run it."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from fixtures import real_shapes
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.kernels import attention_chunked
from nemo_rl.kernels.attention import Segments
from nemo_rl.models.costs import AttentionCosts
from nemo_rl.plan.attention_time import MATMUL_EFFICIENCY, attention_work

aten = torch.ops.aten


class Traffic(TorchDispatchMode):
    """This adds up the bytes that operations read and write."""

    moved = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        touched = args, result
        if operation is aten.index_select.default:  # These two touch only the indexed rows.
            touched = [result] * 2
        elif operation is aten.index_add_.default:
            touched = [args[3]] * 3
        elif operation.name().startswith("aten::new_"):  # It reads none of its argument.
            touched = result
        elif operation.is_view or operation is aten._unsafe_view.default:
            touched = ()
        self.moved += sum(it.nbytes for it in tree_leaves(touched) if torch.is_tensor(it))
        return result


@pytest.mark.slow
@pytest.mark.parametrize(("window", "cap", "head_dim"), [(None, None, 264), (1500, 5.0, 8)])
def test_chunks_are_priced_by_their_own_matmuls_and_bytes(monkeypatch, window, cap, head_dim):
    def product_as_on_a_gpu(left, right):
        return torch.bmm(left, right, out_dtype=torch.float32)

    monkeypatch.setattr(attention_chunked, "_product", product_as_on_a_gpu)
    length, heads = 16384, 8
    states = [
        torch.empty(length, count, head_dim, dtype=torch.bfloat16, device="meta").requires_grad_()
        for count in (heads, 2, 2)
    ]
    segments = Segments([length], [length], torch.arange(length, device="meta"))
    with FlopCounterMode(display=False) as counter, Traffic() as traffic:
        output = attention_chunked.chunked_attention(*states, segments, 1, window, cap)
        output.backward(torch.empty_like(output))
    sizes = 2 * heads * head_dim, 4 * head_dim, heads, head_dim
    work = attention_work(AttentionCosts(window, *sizes, caps_scores=bool(cap)), length, 1, 1, True)
    flops = 2 * work.products * MATMUL_EFFICIENCY * length
    assert flops == pytest.approx(counter.get_total_flops(), rel=0.01)
    assert work.moved * length == pytest.approx(traffic.moved, rel=0.05)


@pytest.mark.parametrize(
    ("shape", "gains", "in_chunks"),
    [
        ("GPT_OSS_SLICE", [False, True], [False, False]),
        ("DEEPSEEK_V3_SLICE", [False, False], [False, False]),
        ("GEMMA2_SLICE", [False, False], [True, True]),
        ("GEMMA4_SLICE", [False, False], [False, True]),
    ],
)
def test_each_layer_is_priced_by_its_own_kernel(shape, gains, in_chunks):
    """Hopper's kernels take neither a short window nor a head of 192."""
    layers = ModelConfig.of(getattr(real_shapes, shape), {}, shape).costs.attentions
    on_hopper, elsewhere = (
        [attention_work(layer, 8192, 1, 1, is_hopper) for layer in layers]
        for is_hopper in (True, False)
    )
    assert [new < old for new, old in zip(on_hopper, elsewhere, strict=True)] == gains
    assert [work.moved > 0 for work in on_hopper] == in_chunks
