"""A stand-in for CUDA graphs replays traces on a CPU."""

from collections import Counter

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from nemo_rl.kernels import attention, cuda_graphs, grouped, selection
from tests import flash_on_cpu

calls = Counter()


def _traced(work):
    """Like a capture, a trace fixes every address and host value, and runs no Python again."""
    traced = make_fx(lambda: work() and None)()
    calls["captured"] += 1

    def replay():
        calls["replayed"] += 1
        with torch.no_grad():
            traced()

    return replay


def install():
    selection.captures_graphs = attention.has_fast_kernels = lambda *_: True
    flash_on_cpu.install()
    cuda_graphs._record = _traced


def install_with_experts():
    """Let a whole block's graph take its experts too, which then need torch's grouped matmul."""
    install()
    selection.captures_grouped_matmuls = grouped.has_fast_kernels = lambda *_: True
