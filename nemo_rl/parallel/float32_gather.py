"""Keeps a few weights of an FSDP unit in float32 while the rest are cast to the compute dtype.

torch 2.11 takes one dtype for a whole unit, although it can gather a mix. A unit of their own would
rename these weights, and put FSDP's hooks inside a compiled block.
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
    unit: nn.Module, places: Set[tuple[nn.Module, str]], compute_dtype: torch.dtype
) -> None:
    """Exempt from the cast those weights of a sharded `unit` that `places` names."""
    exempt = [
        weight
        for weight in fsdp_params(unit)
        if (weight._module_info.module, weight._module_info.param_name) in places
    ]
    if not exempt or compute_dtype == torch.float32:
        return
    for weight in exempt:
        weight.init_dtype_attrs = partial(_without_cast, weight.init_dtype_attrs)

    def match_gradient_dtypes(*_: object) -> None:
        """FSDP reduces gradients of one dtype. The gathered weights first exist in a pass."""
        for weight in exempt:
            weight.unsharded_param.grad_dtype = compute_dtype
        first_pass.remove()

    first_pass = unit.register_forward_pre_hook(match_gradient_dtypes)


def _without_cast(init_dtype_attrs: Any, units_policy: MixedPrecisionPolicy) -> None:
    init_dtype_attrs(_UNCAST)
