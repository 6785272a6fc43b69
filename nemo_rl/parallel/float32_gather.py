"""This module keeps a few weights of an FSDP unit in float32, while FSDP casts the rest.

A unit is a module whose weights FSDP all-gathers together. torch 2.14 has one dtype setting for a
whole unit, although its all-gather can carry a mix of dtypes. Giving these weights a unit of their
own would rename them, and put FSDP's hooks inside a compiled block.
"""

from collections.abc import Set
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

from nemo_rl.parallel.fsdp import fsdp_params

_UNCAST = MixedPrecisionPolicy(param_dtype=None, reduce_dtype=torch.float32)


def gather_in_float32(
    unit: nn.Module, float32_weights: Set[tuple[nn.Module, str]], compute_dtype: torch.dtype
) -> None:
    """Make a sharded `unit` gather `float32_weights` without casting them to `compute_dtype`.

    Each weight is given as a (module, attribute), and those of other units are ignored. Their
    gradients are still rounded to `compute_dtype` before they are reduced.
    """
    exempt = [
        weight
        for weight in fsdp_params(unit)
        if (weight._module_info.module, weight._module_info.param_name) in float32_weights
    ]
    if not exempt or compute_dtype == torch.float32:
        return
    for weight in exempt:
        weight.init_dtype_attrs = partial(_without_cast, weight.init_dtype_attrs)

    def match_gradient_dtypes(*_: object) -> None:
        """Make the gradients of the float32 weights have `compute_dtype`, like all the others.

        FSDP needs one dtype for the gradients that it reduces together. This runs in the first
        forward pass, as the gathered weights do not exist before it.
        """
        for weight in exempt:
            weight.unsharded_param.grad_dtype = compute_dtype
        first_pass.remove()

    first_pass = unit.register_forward_pre_hook(match_gradient_dtypes)


def _without_cast(init_dtype_attrs: Any, unit_policy: MixedPrecisionPolicy) -> None:
    init_dtype_attrs(_UNCAST)
