"""The GPU tests share these marks and helpers."""

import importlib.util

import pytest

from fixtures import tiny
from tests import oracle

HAS_TE = importlib.util.find_spec("transformer_engine") is not None
needs_te = pytest.mark.skipif(not HAS_TE, reason="needs Transformer Engine")
# fla takes minutes to tune its kernels for each new shape.
REAL_HEADS = {
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}


def assert_near(actual, expected, tolerance):
    print(f"largest error {oracle.assert_near(actual, expected, tolerance):.4f}")


def assert_same_outcome(outcome, expected):
    """Compare the loss, the gradients and the norm that a trainer reports, in float32."""
    (loss, gradients, norm), (hf_loss, hf_gradients, hf_norm) = outcome, expected
    assert_near(gradients, hf_gradients, 1e-4)
    assert (loss, norm) == pytest.approx((hf_loss, hf_norm), rel=1e-4)


def save_model(tmp_path, family, **changes):
    if family in tiny.WITH_DELTA_RULE:
        changes |= REAL_HEADS
    if family in tiny.WITH_EXPERTS:  # All of them, or rounding would change some choices.
        changes["num_experts_per_tok"] = 8
    return tiny.save_model(tmp_path / "model", family, **changes)
