"""What an optimizer step needs from a model whose parameters lie on several meshes."""

from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from nemo_rl.parallel.fsdp import reshard
from nemo_rl.parallel.parallelize import Parallelizable
from nemo_rl.parallel.shards import local


def parameter_groups(model: Parallelizable) -> list[dict[str, Any]]:
    """For an optimizer, whose fused steps cannot mix meshes."""
    reshard(model)
    groups = defaultdict(list)
    for weight in model.parameters():
        assert isinstance(weight, DTensor)
        if weight.requires_grad:
            groups[weight.device_mesh].append(weight)
    return [{"params": weights} for weights in groups.values()]


def squared_norms(model: Parallelizable) -> dict[str, float]:
    """Of each whole gradient, with every element counted once. Every rank must call this."""
    gradients = _gradients(model)
    parts = [*map(local, gradients.values())]
    # A CPU adds float32 in one long run, which loses 0.5% over 60 million elements.
    norms = torch.stack(torch._foreach_norm(parts, 2, torch.float64 if parts[0].is_cpu else None))
    holders = [
        model.shard_specs[name].replica_count(gradient, model.mesh.stage.size)
        for name, gradient in gradients.items()
    ]
    squares = norms.to(model.mesh.device_type, torch.float64).square()
    squares /= squares.new_tensor(holders)
    dist.all_reduce(squares, group=model.mesh.stage.group)
    return dict(zip(gradients, squares.tolist(), strict=True))


def scale_gradients(model: Parallelizable, factor: float) -> None:
    torch._foreach_mul_([*map(local, _gradients(model).values())], factor)


def _gradients(model: Parallelizable) -> dict[str, Tensor]:
    reshard(model)
    return {name: it.grad for name, it in model.named_parameters() if it.grad is not None}
