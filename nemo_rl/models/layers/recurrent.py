"""The recurrent mixers. transformers' own would leak state from one packed sample to the next."""

from typing import Any, ClassVar

import torch.nn.functional as F
from torch import Tensor, nn

from nemo_rl.kernels.compiling import graph_break
from nemo_rl.kernels.delta_rule import DeltaRule
from nemo_rl.kernels.mamba2 import Mamba2Scan
from nemo_rl.kernels.recurrence import Recurrence
from nemo_rl.models.layers.packed_metadata import PackedMetadata
from nemo_rl.parallel.context import context_parallel_convolution, context_parallel_scan


class RecurrentMixer(nn.Module):
    """Takes over the parameters and submodules of a stock mixer, under their names."""

    operation: ClassVar[str]
    kept_per_value: ClassVar[int]
    """The numbers that its convolution and scan keep for the backward pass, as measured."""

    def __init__(
        self, stock: Any, heads: int, key_heads: int, key_dim: int, value_dim: int
    ) -> None:
        super().__init__()
        if stock.activation not in ("silu", "swish"):
            raise ValueError(f"{self.operation} needs a SiLU, not {stock.activation}")
        self.heads, self.key_heads = heads, key_heads
        self.key_dim, self.value_dim = key_dim, value_dim
        self.state_size = heads * key_dim * value_dim
        self.A_log, self.dt_bias = stock.A_log, stock.dt_bias
        self.conv1d, self.norm, self.out_proj = stock.conv1d, stock.norm, stock.out_proj

    @graph_break
    def _convolved(self, inputs: Tensor, row: PackedMetadata) -> Tensor:
        weight, bias = self.conv1d.weight.squeeze(1), self.conv1d.bias
        return context_parallel_convolution(inputs, weight, bias, row.documents, row.mesh.cp_tp)

    @graph_break
    def _scanned(self, recurrence: Recurrence, row: PackedMetadata) -> Tensor:
        return context_parallel_scan(recurrence, row.documents, row.mesh.cp_tp)


class GatedDeltaNet(RecurrentMixer):
    operation = "Gated DeltaNet"
    kept_per_value = 4

    def __init__(self, stock: Any) -> None:
        heads = (stock.num_v_heads, stock.num_k_heads)
        super().__init__(stock, *heads, stock.head_k_dim, stock.head_v_dim)
        self.in_proj_qkv, self.in_proj_z = stock.in_proj_qkv, stock.in_proj_z
        self.in_proj_b, self.in_proj_a = stock.in_proj_b, stock.in_proj_a

    def forward(self, hidden_states: Tensor, *, row: PackedMetadata, **_: Any) -> Tensor:
        """[1, tokens, width] in and out."""
        hidden = hidden_states.squeeze(0)
        keys, values = self.key_heads * self.key_dim, self.heads * self.value_dim
        mixed = self._convolved(self.in_proj_qkv(hidden), row)
        query, key, value = mixed.split([keys, keys, values], dim=1)
        step = F.softplus(self.in_proj_a(hidden).float() + self.dt_bias)
        rule = DeltaRule(
            query.unflatten(1, (self.key_heads, -1)),
            key.unflatten(1, (self.key_heads, -1)),
            value.unflatten(1, (self.heads, -1)),
            decay=-self.A_log.float().exp() * step,
            write=self.in_proj_b(hidden).sigmoid(),
        )
        output = self._scanned(rule, row)
        output = self.norm(output, self.in_proj_z(hidden).view(output.shape))
        projected: Tensor = self.out_proj(output.flatten(1))
        return projected[None]


class Mamba2(RecurrentMixer):
    operation = "Mamba2"
    kept_per_value = 10

    def __init__(self, stock: Any) -> None:
        heads = (stock.num_heads, stock.n_groups)
        super().__init__(stock, *heads, stock.ssm_state_size, stock.head_dim)
        self.in_proj, self.D, self.step_limits = stock.in_proj, stock.D, stock.time_step_limit

    def forward(self, hidden_states: Tensor, *, row: PackedMetadata, **_: Any) -> Tensor:
        """[1, tokens, width] in and out."""
        keys, values = self.key_heads * self.key_dim, self.heads * self.value_dim
        fused = self.in_proj(hidden_states.squeeze(0))
        gate, mixed, step = fused.split([values, values + 2 * keys, self.heads], dim=1)
        value, key, query = self._convolved(mixed, row).split([values, keys, keys], dim=1)
        value = value.unflatten(1, (self.heads, -1))
        step = F.softplus(step.float() + self.dt_bias).clamp(*self.step_limits)
        scan = Mamba2Scan(
            query.unflatten(1, (self.key_heads, -1)),
            key.unflatten(1, (self.key_heads, -1)),
            (value * step[..., None]).to(value.dtype),
            decay=-self.A_log.float().exp() * step,
        )
        output = self._scanned(scan, row).addcmul(value, self.D[:, None]).to(value.dtype)
        projected: Tensor = self.out_proj(self.norm(output.flatten(1), gate))
        return projected[None]
