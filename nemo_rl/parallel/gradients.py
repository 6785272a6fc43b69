"""These functions group parameters, and measure and scale gradients, across device meshes."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from nemo_rl.parallel.fsdp import reshard
from nemo_rl.parallel.parallelize import Parallelizable
from nemo_rl.parallel.shards import local


def parameter_groups(model: Parallelizable) -> list[dict[str, Any]]:
    """Return the trained parameters as an optimizer's groups, one for each device mesh.

    A fused optimizer step cannot mix meshes.
    """
    reshard(model)
    groups = defaultdict(list)
    for weight in model.parameters():
        assert isinstance(weight, DTensor)
        if weight.requires_grad:
            groups[weight.device_mesh].append(weight)
    return [{"params": weights} for weights in groups.values()]


def squared_norms(model: Parallelizable) -> dict[str, float]:
    """Return the squared norm of each parameter's full gradient, by the parameter's name.

    An element that several ranks hold counts once, and a parameter with no gradient is left out.
    Every rank must call this.
    """
    gradients = _gradients(model)
    shards = [*map(local, gradients.values())]
    # On a CPU the norm is taken in float64. A float32 sum is sequential there, and loses 0.5% over
    # 60 million elements.
    norms = torch.stack(torch._foreach_norm(shards, 2, torch.float64 if shards[0].is_cpu else None))
    replica_counts = [
        model.shard_specs[name].replica_count(gradient, model.mesh.stage.size)
        for name, gradient in gradients.items()
    ]
    squares = norms.to(model.mesh.device_type, torch.float64).square()
    squares /= squares.new_tensor(replica_counts)
    dist.all_reduce(squares, group=model.mesh.stage.group)
    by_stage = model.mesh.pp.gather_objects(dict(zip(gradients, squares.tolist(), strict=True)))
    # A tied weight has one name on both of its stages, and so counts once.
    return {name: square for of_stage in by_stage for name, square in of_stage.items()}


def scale_gradients(
    model: Parallelizable, factor: float, names: Collection[str] | None = None
) -> None:
    """Multiply every gradient by `factor` in place, or only those of the parameters in `names`."""
    gradients = _gradients(model).items()
    if chosen := [local(it) for name, it in gradients if names is None or name in names]:
        torch._foreach_mul_(chosen, factor)


def _gradients(model: Parallelizable) -> dict[str, Tensor]:
    reshard(model)
    return {
        name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None
    }
