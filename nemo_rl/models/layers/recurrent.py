"""These recurrent layers replace those of transformers, which leak state between packed samples.

A mixer is the part of a block that mixes information across tokens, as attention does.
"""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nemo_rl.kernels.compiling import graph_break
from nemo_rl.kernels.delta_rule import DeltaRule, Library
from nemo_rl.kernels.mamba2 import Mamba2Scan
from nemo_rl.models.layers.packed_metadata import PackedMetadata
from nemo_rl.parallel.recurrences import tree_convolution, tree_scan


class RecurrentMixer(nn.Module):
    """This takes over the parameters and submodules of a Hugging Face mixer, under their names."""

    operation: ClassVar[str]
    """This is the recurrence's name in the log of kernels."""
    activation_key: ClassVar[str] = "hidden_act"
    """This key of the model's config names the convolution's activation."""
    saved_per_value: ClassVar[int]
    """This estimates the memory that the convolution and the scan save for the backward pass.

    It was measured, in saved elements for each element of the scan's `value` input.
    """

    def __init__(
        self, hf_module: Any, heads: int, key_heads: int, key_dim: int, value_dim: int
    ) -> None:
        super().__init__()
        if hf_module.activation not in ("silu", "swish"):
            setting = f"{self.activation_key}={hf_module.activation}"
            raise ValueError(f"{self.operation} needs a SiLU, not {setting}")
        self.heads = heads
        self.key_heads = key_heads
        self.key_dim = key_dim
        self.value_dim = value_dim
        self.key_width = key_heads * key_dim
        self.value_width = heads * value_dim
        self.state_size = heads * key_dim * value_dim
        self.A_log = hf_module.A_log
        self.dt_bias = hf_module.dt_bias
        self.conv1d = hf_module.conv1d
        self.norm = hf_module.norm
        self.out_proj = hf_module.out_proj

    def _convolved(self, inputs: Tensor, row: PackedMetadata) -> Tensor:
        """Convolve `inputs` [tokens, channels] along each sample.

        A subclass calls this and the scan in one graph break, since each break costs the host time.
        """
        weight, bias = self.conv1d.weight.squeeze(1), self.conv1d.bias
        return tree_convolution(inputs, weight, bias, row.tree, row.mesh.cp_tp)

    def _by_head(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        keys = self.key_heads, self.key_dim
        return (
            query.unflatten(1, keys),
            key.unflatten(1, keys),
            value.unflatten(1, (self.heads, -1)),
        )


class GatedDeltaNet(RecurrentMixer):
    """This is Qwen3.5's linear attention: a short convolution, then the gated delta rule."""

    operation = "Gated DeltaNet"
    saved_per_value = 4
    library: Library = "fla"
    projections: ClassVar[tuple[str, ...]] = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")

    def __init__(self, hf_module: Any) -> None:
        heads = (hf_module.num_v_heads, hf_module.num_k_heads)
        super().__init__(hf_module, *heads, hf_module.head_k_dim, hf_module.head_v_dim)
        for name in self.projections:
            self.add_module(name, hf_module.get_submodule(name))

    def forward(self, hidden_states: Tensor, *, row: PackedMetadata, **_: Any) -> Tensor:
        """Mix `hidden_states` [1, tokens, width] along each sample, and keep their shape."""
        inputs, gate, beta, step = self._project(hidden_states.squeeze(0))
        step = F.softplus(step.float() + self.dt_bias)
        output = self._mixed(inputs, -self.A_log.float().exp() * step, beta.sigmoid(), row)
        output = self.norm(output, gate.view(output.shape))
        projected: Tensor = self.out_proj(output.flatten(1))
        return projected[None]

    def _project(self, hidden: Tensor) -> list[Tensor]:
        """Return the convolution's inputs, the output's gate, and the logits of beta and the step.

        Each is [tokens, channels]. The inputs are all queries, then all keys, then all values.
        """
        return [getattr(self, name)(hidden) for name in self.projections]

    @graph_break
    def _mixed(
        self, inputs: Tensor, log_decay: Tensor, beta: Tensor, row: PackedMetadata
    ) -> Tensor:
        widths = [self.key_width, self.key_width, self.value_width]
        query, key, value = self._convolved(inputs, row).split(widths, dim=1)
        rule = DeltaRule(*self._by_head(query, key, value), log_decay, beta, self.library)
        return tree_scan(rule, row.tree, row.mesh.cp_tp)


class FusedGatedDeltaNet(GatedDeltaNet):
    """This is Qwen3-Next's form of `GatedDeltaNet`, whose four projections are fused into two.

    The outputs of each are grouped by key head.
    """

    projections = ("in_proj_qkvz", "in_proj_ba")
    in_proj_qkvz: nn.Module
    in_proj_ba: nn.Module

    @property
    def qkvz_widths(self) -> tuple[int, ...]:
        """These are the widths of one key head's query, key, values and gates."""
        values = self.value_width // self.key_heads
        return self.key_dim, self.key_dim, values, values

    def _project(self, hidden: Tensor) -> list[Tensor]:
        qkvz = self.in_proj_qkvz(hidden).unflatten(1, (self.key_heads, -1))
        ba = self.in_proj_ba(hidden).unflatten(1, (self.key_heads, -1))
        parts = (*qkvz.split(self.qkvz_widths, dim=2), *ba.chunk(2, dim=2))
        query, key, value, gate, beta, step = [part.flatten(1) for part in parts]
        return [torch.cat([query, key, value], dim=1), gate, beta, step]


class Mamba2(RecurrentMixer):
    """This is NemotronV3's state-space layer: a short convolution, then Mamba2's scan."""

    operation = "Mamba2"
    activation_key = "mamba_hidden_act"
    saved_per_value = 4

    def __init__(self, hf_module: Any) -> None:
        heads = (hf_module.num_heads, hf_module.n_groups)
        super().__init__(hf_module, *heads, hf_module.ssm_state_size, hf_module.head_dim)
        self.in_proj = hf_module.in_proj
        self.D = hf_module.D
        self.step_limits = hf_module.time_step_limit

    def forward(self, hidden_states: Tensor, *, row: PackedMetadata, **_: Any) -> Tensor:
        """Mix `hidden_states` [1, tokens, width] along each sample, and keep their shape."""
        widths = [self.value_width, self.value_width + 2 * self.key_width, self.heads]
        gate, inputs, step = self.in_proj(hidden_states.squeeze(0)).split(widths, dim=1)
        step = F.softplus(step.float() + self.dt_bias).clamp(*self.step_limits)
        output, value = self._mixed(inputs, -self.A_log.float().exp() * step, step, row)
        output = output.addcmul(value, self.D[:, None]).to(value.dtype)
        projected: Tensor = self.out_proj(self.norm(output.flatten(1), gate))
        return projected[None]

    @graph_break
    def _mixed(
        self, inputs: Tensor, log_decay: Tensor, step: Tensor, row: PackedMetadata
    ) -> tuple[Tensor, Tensor]:
        """Return the scan's outputs and its values."""
        widths = [self.value_width, self.key_width, self.key_width]
        value, key, query = self._convolved(inputs, row).split(widths, dim=1)
        scan = Mamba2Scan(*self._by_head(query, key, value), log_decay, step)
        return tree_scan(scan, row.tree, row.mesh.cp_tp), scan.value
