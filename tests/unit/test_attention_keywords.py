"""Packed attention refuses a keyword that would make it compute another model."""

from types import SimpleNamespace

import pytest
import torch
from transformers import AttentionInterface

from nemo_rl.batch.packing import pack
from nemo_rl.errors import UserError
from nemo_rl.models.layers.attention import PACKED_ATTENTION
from tests.oracle import batch_of


def attend(**options):
    segments = pack(*batch_of([(1, 32)]).samples(), torch.device("cpu")).segments
    row = SimpleNamespace(segments=segments, is_whole=True, bidirectional=None)
    states = torch.randn(3, 1, 2, 32, 8, generator=torch.Generator().manual_seed(0))
    attention = AttentionInterface()[PACKED_ATTENTION]
    return attention(torch.nn.Module(), *states, None, row=row, scaling=0.3, **options)[0]


@pytest.mark.parametrize(
    ("name", "value"),
    [("indices", torch.zeros(2)), ("is_causal", False), ("unheard_of", 0)],
)
def test_a_keyword_that_is_not_implemented_is_refused(name, value):
    with pytest.raises(UserError, match=f"`{name}`, which packed attention does not implement"):
        attend(**{name: value})


def test_keywords_that_are_off_or_have_no_bearing_change_nothing():
    off = {"s_aux": None, "softcap": None, "is_causal": True, "output_attentions": False}
    usual = {"dropout": 0.0, "position_ids": torch.arange(32)[None], "use_cache": False}
    assert torch.equal(attend(**off, **usual), attend())
