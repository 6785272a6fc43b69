"""This check of async TP's two operations runs on CPU ranks and on GPUs."""

from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.nn.functional as F

from nemo_rl.parallel import fused_matmuls
from nemo_rl.parallel.layout import Layout
from nemo_rl.parallel.mesh import Mesh

WIDTH = 64
WORKSPACE_BYTES = 32 * WIDTH * 4
# In float32, the all-gather fits 32 of a rank's tokens at once, and the reduce-scatter 16.
LENGTHS = (5, 1, 16, 17, 32, 33, 75, 3)


def _plain(tp, shard, first, second, last):
    hidden = F.linear(tp.all_gather(shard), torch.cat([first, second]))
    return tp.reduce_scatter(F.linear(hidden.tanh(), last))


def _fused(tp, shard, first, second, last):
    hidden = fused_matmuls.all_gather_linear(shard, [first, second], tp)
    return fused_matmuls.linear_reduce_scatter(hidden.tanh(), last, tp)


def check_rows_of_changing_length(device_type):
    """Compare the output and gradients of an MLP with those from plain collectives."""
    layout = Layout(tensor_parallel_size=dist.get_world_size(), sequence_parallel=True)
    mesh = Mesh.build(layout, device_type, dist.group.WORLD)
    device = torch.empty(0, device=device_type).device
    torch.manual_seed(dist.get_rank())
    with patch.object(fused_matmuls, "WORKSPACE_BYTES", WORKSPACE_BYTES), device:
        fused_matmuls.reserve_workspace(mesh, device)
        for length in LENGTHS:
            shapes = (length, WIDTH), (24, WIDTH), (8, WIDTH), (WIDTH, 32)
            inputs = [(0.3 * torch.randn(shape)).requires_grad_() for shape in shapes]
            grad = torch.randn(length, WIDTH)
            outputs = [mlp(mesh.tp, *inputs) for mlp in (_fused, _plain)]
            fused, plain = ([it, *torch.autograd.grad(it, inputs, grad)] for it in outputs)
            torch.testing.assert_close(fused, plain, rtol=1e-4, atol=1e-4)
