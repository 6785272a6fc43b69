"""The parent of all test ranks imports this, so that no rank imports a model again."""

import gc

import torch.distributed.fsdp  # noqa: F401

from fixtures import tiny
from nemo_rl.models.causal_lm import CausalLM

for family in tiny.FAMILIES:
    CausalLM(tiny.model_config(family))

# A collection in a forked rank would otherwise walk, and so copy, all that has been imported.
gc.freeze()
