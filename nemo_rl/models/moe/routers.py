"""This module finds a model's routers, and records what they decide."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from nemo_rl.kernels.compiling import graph_break


class RouterInfo(NamedTuple):
    """This says where a router is in its model, and how it scores the experts."""

    routed_layer: int
    """This is the router's index among the model's routers. Blocks with no router do not count."""
    scoring: str
    """This says how its logits become scores, as in `Family.routers`."""


def find_routers(model: nn.Module, scorings: Mapping[str, str]) -> dict[nn.Module, RouterInfo]:
    """Return each router of a whole `model` with its index and scoring, in the model's order.

    `scorings` is `Family.routers`. The result is empty for a model with no experts.
    """
    routers = [module for module in model.modules() if type(module).__name__ in scorings]
    return {
        router: RouterInfo(routed_layer, scorings[type(router).__name__])
        for routed_layer, router in enumerate(routers)
    }


def selection_bias(router: nn.Module) -> Tensor | None:
    """Return any buffer [experts] that `router` adds to its scores only to choose the experts."""
    return dict(router.named_buffers()).get("e_score_correction_bias")


class Routing(NamedTuple):
    """This is what one router decided for this rank's tokens."""

    routed_layer: int
    scoring: str
    logits: Tensor
    """[tokens, experts] These are the router's outputs before scoring."""
    chosen: Tensor
    """[tokens, top_k] These are the experts that each token goes to."""


Record = Callable[[Routing], None]
_WITHHELD = ContextVar[list[tuple[Record, Routing]] | None]("withheld", default=None)


@contextmanager
def withholding_routings() -> Iterator[list[tuple[Record, Routing]]]:
    """Yield a list of what the recorders are to get inside the `with`, and give them nothing.

    A CUDA graph runs no hook when it is replayed. So it returns these routings, and its caller
    passes each one to its `Record`.
    """
    withheld: list[tuple[Record, Routing]] = []
    outside = _WITHHELD.set(withheld)
    try:
        yield withheld
    finally:
        _WITHHELD.reset(outside)


class RoutingRecorder:
    """A recorder collects the routers' decisions during a forward pass.

    Its hooks are never removed from the routers, since compiled code does not notice when a hook is
    added or removed. They record only inside `recording`.
    """

    def __init__(self, routers: Mapping[nn.Module, RouterInfo]) -> None:
        self._routings: list[Routing] | None = None
        for router, info in routers.items():
            router.register_forward_hook(graph_break(partial(self._on_output, info)))

    @contextmanager
    def recording(self) -> Iterator[list[Routing]]:
        """Yield a list that collects the routers' decisions inside the `with`.

        A forward pass that activation checkpointing repeats later is therefore not recorded.
        """
        self._routings = []
        try:
            yield self._routings
        finally:
            self._routings = None

    def _on_output(self, info: RouterInfo, router: nn.Module, inputs: Any, output: Any) -> Any:
        routing = Routing(*info, logits=output[0], chosen=output[2])
        if (withheld := _WITHHELD.get()) is None:
            self._record(routing)
        else:
            withheld.append((self._record, routing))
        return output

    def _record(self, routing: Routing) -> None:
        if self._routings is not None:
            self._routings.append(routing)
