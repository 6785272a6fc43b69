"""The shipped configs of fla's kernels still match the installed fla."""

import pytest
import torch

from nemo_rl.kernels import fla_tuning
from nemo_rl.kernels.delta_rule import DeltaRule
from nemo_rl.kernels.recurrence import Documents


@pytest.mark.parametrize(("key_heads", "heads"), [(16, 32), (8, 16)])
def test_the_heads_of_qwen3_5_need_no_tuning(monkeypatch, key_heads, heads):
    from fla.ops import gated_delta_rule  # noqa: F401
    from triton import knobs

    if not fla_tuning.shipped_configs():
        pytest.skip("no configs are shipped for this GPU")
    for tuner in fla_tuning.autotuners():
        tuner.cache.clear()
    tuned = []
    monkeypatch.setattr(knobs.autotuning, "listener", lambda fn, **_: tuned.append(fn))
    with torch.device("cuda"):
        states = [
            torch.randn(256, count, 128).bfloat16() for count in (key_heads, key_heads, heads)
        ]
        inputs = [*states, -torch.rand(256, heads), torch.rand(256, heads).bfloat16()]
    rule = DeltaRule(*(tensor.requires_grad_() for tensor in inputs))
    torch.autograd.grad(rule.scan(Documents.of([200, 56], rule.key.device)), inputs, rule.value)
    assert not tuned and any(tuner.cache for tuner in fla_tuning.autotuners())
