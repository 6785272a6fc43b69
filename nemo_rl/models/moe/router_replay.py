"""Router replay sends each token to the experts that the generator chose for it.

The weights that mix those experts come from the scores that the trainer's router gives them, so the
router still learns.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from nemo_rl.batch.packing import PackedRow
from nemo_rl.kernels.compiling import graph_break
from nemo_rl.models.moe.routers import RouterInfo
from nemo_rl.parallel.collectives import Axis


def with_routed_experts(row: PackedRow, experts: Sequence[Tensor], cp_tp: Axis) -> PackedRow:
    """Return `row` with the experts to replay for this rank's slice of its tokens.

    `experts` has [tokens, routed layers, top_k] for each whole sample. `row` must have been packed
    with them, so that its shared prefixes have the same experts in all of their samples.
    """
    # A sample's last token is not an input, and the padding's segment has no sample.
    with_segments = (sample[:-1] for sample in experts if len(sample) > 1)
    inputs = [
        sample[-length:]
        for sample, length in zip(with_segments, row.segments.query_lengths, strict=False)
    ]
    padding = len(row.tokens) - sum(map(len, inputs))
    layers, top_k = experts[0].shape[1:]
    filler = torch.arange(top_k).to(experts[0]).expand(padding, layers, top_k)
    local_experts = cp_tp.local_chunk(torch.cat([*inputs, filler]))
    return replace(row, routed_experts=local_experts.to(row.tokens.device, non_blocking=True))


def replay_routing(blocks: Sequence[nn.Module], routers: Mapping[nn.Module, RouterInfo]) -> None:
    """Make `routers` follow the `routed_experts` of any row that has them.

    Call this before the first pass, since compiled code does not notice a new hook.
    """
    for block in blocks:
        for module in block.modules():
            if module in routers:
                replay = _RouterReplay(routers[module])
                block.register_forward_pre_hook(replay.read_row, with_kwargs=True)
                module.register_forward_hook(graph_break(replay.route), prepend=True)


class _RouterReplay:
    """These two hooks replay one router.

    transformers gives the row to a block, but not to its router. So the block's hook hands the
    experts over at each call, including the call that activation checkpointing repeats with the
    original row. That hook lies outside the compiled `forward`, and adds nothing to its trace.
    """

    def __init__(self, info: RouterInfo) -> None:
        self._info = info
        self._routed_experts: Tensor | None = None

    def read_row(self, block: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self._routed_experts = kwargs["row"].routed_experts

    def route(self, router: Any, inputs: Any, output: Any) -> Any:
        if self._routed_experts is None:
            return output
        logits, own_weights, _ = output
        chosen = self._routed_experts[:, self._info.routed_layer].long()
        if self._info.scoring == "sigmoid":
            scores = logits.float().sigmoid()
        elif self._info.scoring == "probabilities":
            scores = logits.float()
        else:
            scores = logits.float().softmax(-1)
        weights = scores.gather(1, chosen)
        if getattr(router, "norm_topk_prob", True):
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        weights = weights * getattr(router, "routed_scaling_factor", 1.0)
        if (by_expert := getattr(router, "per_expert_scale", None)) is not None:
            weights = weights * by_expert.float()[chosen]
        return logits, weights.to(own_weights.dtype), chosen
