"""An exchange moves tokens to their expert rows and back, on a CUDA stream of its own.

Within a node, a rank reads each token that it needs from its owner's window, once, and copies it
to all of that token's rows. On the way back it adds up a token's rows, and writes one sum. Between
nodes, a token goes once to every other node, by an all-gather, and comes back by a reduce-scatter.
"""

import math
from collections.abc import Callable
from functools import cache
from itertools import groupby
from socket import gethostname

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl.kernels.expert_rows import collect, spread
from nemo_rl.parallel.dispatch.route import Route
from nemo_rl.parallel.dispatch.window import window_of
from nemo_rl.parallel.mesh import Mesh, axis


class Transfer:
    """This runs `work`, which fills `result`, beside whatever the current stream does next.

    It keeps `work`, and so the tensors that it reads, until the current stream has waited for it.
    """

    def __init__(self, result: Tensor, work: Callable[[], None]) -> None:
        self._result = result
        self._work = work
        self._done: torch.cuda.Event | None = None
        with torch.no_grad():
            if not result.is_cuda:
                work()
                return
            stream = _side_stream(result.device)
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                work()
                self._done = stream.record_event()

    def wait(self) -> Tensor:
        """Make the current stream wait for the transfer, and return its result."""
        if self._done:
            self._done.wait()
            self._done = None
        return self._result

    def __del__(self) -> None:
        self.wait()  # A recomputation may stop early, and this memory must not be reused before.


class Exchange:
    """`dispatch` and `combine` are linear maps, and each is the adjoint of the other.

    Every rank of the model must create it together. Its own kernels use at most `sms` SMs.
    """

    def __init__(self, mesh: Mesh, device: torch.device, sms: int) -> None:
        assert mesh.stage.group is not None
        size = _ranks_on_one_node(mesh)
        self.node = mesh.neighbors(size)
        self.across = axis(mesh.stage.group, mesh.device_type, mesh.ep.size // size, stride=size)
        self._window = window_of(self.node, device)
        self._sms = sms
        # Each rank starts with itself, so that no two ask the same peer at once.
        self._peers = [(self.node.rank + step) % size for step in range(size)]

    def dispatch(self, tokens: Tensor, route: Route, row_count: int) -> Transfer:
        """Begin to turn every rank's `tokens` [tokens, width] into this rank's expert rows.

        The result is [row_count, width], which must have room for the rows of `route`.
        """
        window, width = self._window, tokens.shape[1]
        rows = tokens.new_empty(row_count, width)

        def work() -> None:
            rows.index_fill_(0, route.fillers, 0)
            padding = route.slots.shape[1] // self.across.size - len(tokens)
            pool = self.across.all_gather(F.pad(tokens, (0, 0, 0, padding)))
            step = window.bytes // (width * tokens.itemsize)
            for piece, slots in zip(pool.split(step), route.slots.split(step, 1), strict=True):
                window.view(self.node.rank, piece.dtype, *piece.shape).copy_(piece)
                window.barrier()
                for peer in self._peers:
                    offered = window.view(peer, piece.dtype, *piece.shape)
                    spread(offered, slots[peer], rows, self._sms)
                window.barrier()

        return Transfer(rows, work)

    def combine(self, rows: Tensor, route: Route, token_count: int) -> Transfer:
        """Begin to add up every rank's expert `rows` [rows, width] for this rank's tokens."""
        window, node, width = self._window, self.node, rows.shape[1]
        tokens = rows.new_empty(token_count, width)

        def work() -> None:
            pool = rows.new_zeros(route.slots.shape[1], width)
            step = window.bytes // (node.size * width * rows.itemsize)
            pieces = pool.split(step), route.slots.split(step, 1), route.is_served.split(step)
            for piece, slots, is_served in zip(*pieces, strict=True):
                shape = node.size, *piece.shape  # A window has a part for each sender.
                for peer in self._peers:
                    inbox = window.view(peer, rows.dtype, *shape)
                    collect(rows, slots[peer], inbox[node.rank], self._sms)
                window.barrier()
                inbox = window.view(node.rank, rows.dtype, *shape).flatten(0, 1)
                places = torch.arange(len(inbox), device=rows.device).view(node.size, -1).T
                collect(inbox, places.where(is_served, -1).contiguous(), piece, self._sms)
                window.barrier()
            tokens.copy_(self.across.reduce_scatter(pool)[:token_count])

        return Transfer(tokens, work)


def _ranks_on_one_node(mesh: Mesh) -> int:
    """Return the most ranks into which each EP group divides, so that each part is on one node."""
    hosts = mesh.all_stages.gather_objects(gethostname())
    return math.gcd(mesh.ep.size, *(len(list(run)) for _, run in groupby(hosts)))


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)
