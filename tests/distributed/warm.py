"""Imported by the parent of all test ranks, so that none of them imports a model again."""

import torch.distributed.fsdp  # noqa: F401

from fixtures import tiny
from nemo_rl.models.causal_lm import CausalLM

for family in tiny.FAMILIES:
    CausalLM(tiny.model_config(family))
