"""A model that is built only to answer questions takes no memory for its weights."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fixtures import tiny
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.models.causal_lm import CausalLM
from nemo_rl.models.families import tower_of


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            if not tensor.is_meta:
                self.elements = max(self.elements, tensor.numel())
        return result


@pytest.mark.parametrize("family", tiny.WITH_EXPERTS)
def test_reading_a_config_allocates_no_weight(tmp_path, family):
    changes = {"global_head_dim": 64} if family == "gemma4" else {}  # Its rotary table is real.
    tiny.model_config(family, **changes).save_pretrained(tmp_path)
    with LargestTensor() as largest:
        ModelConfig.read(tmp_path, {})
    assert 0 < largest.elements <= 64


@pytest.mark.parametrize("family", [*tiny.FAMILIES, "olmo2", "phi3", "gemma"])
def test_buffers_have_the_values_that_transformers_gives_them(family):
    config = tiny.model_config(family)
    buffers = list(tiny.from_config(config).named_buffers())
    expected = tiny.text_tensors(buffers) | (
        tiny.tower_tensors(buffers) if tower_of(config) else {}
    )
    built = dict(CausalLM(config, tower="frozen").named_buffers())
    torch.testing.assert_close(built, expected, rtol=0, atol=0)
