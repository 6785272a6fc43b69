"""Router replay: each token goes to the experts that the generator chose for it.

The weights that mix them are still the router's own, so it learns as before.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nemo_rl.batch.packing import PackedRow
from nemo_rl.kernels.compiling import graph_break
from nemo_rl.parallel.collectives import Axis


class RouterReplay:
    def __init__(self, routers: Mapping[nn.Module, str], axis: Axis) -> None:
        """`axis` is the ranks that divide a row's tokens. Make it before the first pass."""
        self._axis = axis
        self._chosen: Tensor | None = None
        for layer, (router, scoring) in enumerate(routers.items()):
            router.register_forward_hook(
                graph_break(partial(self._route, layer, scoring)), prepend=True
            )

    def follow(self, experts: Tensor | None, lengths: Sequence[int], row: PackedRow) -> None:
        """Until the next call, so that a backward pass that reruns a block routes as it did.

        `experts` [tokens, routers, top_k] are of samples of `lengths`, which share no prompt in
        `row`. With None, the routers choose.
        """
        if experts is None:
            self._chosen = None
            return
        assert row.segments.query_lengths == row.segments.key_lengths
        inputs = [sample[:-1] for sample in experts.split(list(lengths))] if lengths else []
        padding = len(row.tokens) - sum(map(len, inputs))
        filler = torch.arange(experts.shape[2]).to(experts).expand(padding, *experts.shape[1:])
        own = self._axis.local_chunk(torch.cat([*inputs, filler]))
        self._chosen = own.to(row.tokens.device, non_blocking=True)

    def _route(self, layer: int, scoring: str, router: nn.Module, inputs: Any, output: Any) -> Any:
        if self._chosen is None:
            return output
        (logits, own_weights, _), chosen = output, self._chosen[:, layer].long()
        scores = logits.float().sigmoid() if scoring == "sigmoid" else logits.float().softmax(-1)
        weights = scores.gather(1, chosen)
        if getattr(router, "norm_topk_prob", True):
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        weights = weights * getattr(router, "routed_scaling_factor", 1.0)
        return logits, weights.to(own_weights.dtype), chosen
