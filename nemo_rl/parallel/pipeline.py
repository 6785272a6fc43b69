"""This module runs one stage's share of a pipeline's schedule.

torch 2.14's own pipelining is not used, because it fixes the shape and the number of micro-batches.
Here every stage has the same packed rows, and so knows the shape of each message without asking.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.profiler import record_function

from nemo_rl.parallel.collectives import Axis
from nemo_rl.parallel.fsdp import reshard
from nemo_rl.parallel.parallelize import Parallelizable
from nemo_rl.parallel.schedule import Message, Pass, schedule
from nemo_rl.parallel.shards import local
from nemo_rl.parallel.stages import Part

PartOutput = tuple[Tensor | None, Tensor | None]
"""A part's forward pass gives the hidden states for the next part, and its own loss."""


class Passes(Protocol):
    """This is what the pipeline needs to know of the micro-batches."""

    def __len__(self) -> int: ...

    def empty_hidden(self, micro_batch: int) -> Tensor:
        """Return a new tensor like this rank's hidden states between two blocks."""

    def forward(self, micro_batch: int, part: Part, hidden: Tensor | None) -> PartOutput:
        """Run one part on one micro-batch.

        The first part gets no `hidden`, and the last returns none. A part may have no loss.
        """


class _Graph(NamedTuple):
    """These are the ends of a forward pass that waits for its backward pass."""

    received: Tensor | None
    hidden: Tensor | None
    loss: Tensor | None


def run_pipeline(model: Parallelizable, passes: Passes, with_backward: bool) -> None:
    """Run every micro-batch through this stage's parts of `model`. All stages must call this.

    With one stage, that is a plain loop of a forward and a backward pass for each micro-batch.
    """
    pp = model.mesh.pp
    parts = {part.number: part for part in model.parts}
    mailbox = _Mailbox(pp, passes)
    graphs: dict[Pass, _Graph] = {}

    def forward(run: Pass) -> None:
        received = mailbox.take(run)
        if received is not None:
            received.requires_grad_(torch.is_grad_enabled())
        hidden, loss = passes.forward(run.micro_batch, parts[run.part], received)
        mailbox.put(run, hidden)
        if with_backward:
            graphs[run] = _Graph(received, hidden, loss)

    def backward(run: Pass) -> None:
        graph = graphs.pop(run._replace(is_backward=False))
        ends = [(graph.hidden, mailbox.take(run)), (graph.loss, None)]
        live = [(end, grad) for end, grad in ends if end is not None]
        if parts[run.part].is_first and graph.hidden is not None:
            # Under LoRA, a first part with no adapter has nothing that needs a gradient.
            live = [(end, grad) for end, grad in live if end.requires_grad]
        with record_function("backward"):
            torch.autograd.backward([end for end, _ in live], [grad for _, grad in live])
        mailbox.put(run, None if graph.received is None else graph.received.grad)

    for messages, run in schedule(len(passes), pp.size, len(parts), with_backward)[pp.rank]:
        mailbox.start(messages)
        if run:
            (backward if run.is_backward else forward)(run)
    mailbox.wait()


class _Mailbox:
    """This holds the tensors that a stage has yet to send, and those that it has received."""

    def __init__(self, pp: Axis, passes: Passes) -> None:
        self._pp = pp
        self._passes = passes
        self._outgoing: dict[Pass, Tensor] = {}
        self._incoming: dict[Pass, Tensor] = {}
        self._arriving: set[Pass] = set()
        self._leaving: list[tuple[Tensor, int]] = []
        self._transfers: list[dist.Work] = []

    def put(self, source: Pass, tensor: Tensor | None) -> None:
        if tensor is not None:
            self._outgoing[source] = tensor.detach().contiguous()

    def take(self, target: Pass) -> Tensor | None:
        """Return what `target` has been sent, or None if it is at an end of the pipeline."""
        if target in self._arriving:
            self.wait()
        return self._incoming.pop(target, None)

    def start(self, messages: Sequence[Message]) -> None:
        """Start these transfers together, once the earlier ones have ended."""
        if not messages:
            return
        self.wait()
        pp, received = self._pp, []
        for source, target in messages:
            sender, receiver = source.part % pp.size, target.part % pp.size
            if sender == pp.rank:
                self._leaving.append((self._outgoing.pop(source), receiver))
            else:
                tensor = self._incoming[target] = self._passes.empty_hidden(target.micro_batch)
                received.append((tensor, sender))
                self._arriving.add(target)
        self._transfers = pp.start_transfers(self._leaving, received)

    def wait(self) -> None:
        if self._transfers:
            with record_function("pipeline_wait"):
                while self._transfers:
                    self._transfers.pop().wait()
        self._arriving.clear()
        self._leaving.clear()


@contextmanager
def summing_tied_gradients(model: Parallelizable) -> Iterator[None]:
    """Give both copies of a tied embedding the sum of what the passes in the `with` give either.

    The first and the last stage each hold a copy. They get equal gradients, and so stay equal.
    """
    if model.tied_weight is None:
        yield
        return
    reshard(model)
    weight = model.get_parameter(model.tied_weight)
    earlier, weight.grad = weight.grad, None
    yield
    if weight.grad is not None:
        pp, own = model.mesh.pp, local(weight.grad)
        own += pp.swap(own, [pp.size - 1 - pp.rank])[0]
    if earlier is not None:
        weight.grad = earlier if weight.grad is None else weight.grad + earlier
