"""This module finds the leading tokens that a sample can take from an earlier sample.

A sample's *context* is the tokens before its first target, less the last of them. That token
predicts the target, so each sample computes it for itself. For example, a prompt of 10 tokens is a
context of 9. Only a context, or the start of one, is ever taken from another sample.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from torch import Tensor

from nemo_rl.batch.images import Image, Images

BLOCK = 64
"""Less than a whole context is shared in blocks of this many tokens, which keeps forks few."""


class SharedPrefix(NamedTuple):
    """This says that a sample takes its first `length` tokens from the earlier sample `source`."""

    source: int | None = None
    length: int = 0
    is_whole: bool = False
    """It is true if the two samples have the same context, and all of it is shared."""


def shared_prefixes(
    samples: Sequence[Tensor],
    loss_masks: Sequence[Tensor],
    shortest: int | None = 1,
    images: Images | None = None,
    routed_experts: Sequence[Tensor] | None = None,
) -> list[SharedPrefix]:
    """Return the longest prefix that each sample can take, from the latest sample that has it.

    A sample takes its whole context from a sample with an equal one. Otherwise it takes the whole
    blocks that it has in common with any sample's inputs, such as a system prompt or the earlier
    turns of an agent. It takes nothing if that is under `shortest` tokens, or `shortest` is None.

    Two prefixes are equal only if their `images` are, as the ids of image tokens do not tell
    pictures apart, and so are any `routed_experts`, which are [tokens, routed layers, top_k] for
    each sample. A prefix never ends inside an image.
    """
    if shortest is None:
        return [SharedPrefix()] * len(samples)
    contexts = [max(int(mask.numpy().argmax()) - 1, 0) for mask in loss_masks]
    longest = max(contexts, default=0)
    trie = _Trie()
    prefixes = []
    for number, (tokens, context) in enumerate(zip(samples, contexts, strict=True)):
        per_token = [tokens, routed_experts[number]] if routed_experts else [tokens]
        content = _Content(per_token, images[number] if images else ())
        found = []
        nodes = [_Trie.ROOT]
        for stop in range(BLOCK, min(len(tokens) - 1, longest) + 1, BLOCK):
            node, source = trie.visit(nodes[-1], content.between(stop - BLOCK, stop), number)
            nodes.append(node)
            found.append(SharedPrefix(source, stop))
        blocks, rest = divmod(context, BLOCK)
        _, source = trie.visit(nodes[blocks], content.between(context - rest, context), number)
        found.append(SharedPrefix(source, context, is_whole=True))
        usable = (
            prefix
            for prefix in reversed(found)
            if prefix.source is not None
            and shortest <= prefix.length <= context
            and not content.has_image_across(prefix.length)
        )
        prefixes.append(next(usable, SharedPrefix()))
    return prefixes


class _Content:
    """This holds all that decides the hidden states of one sample's tokens."""

    def __init__(self, per_token: Sequence[Tensor], images: Sequence[Image]) -> None:
        self._per_token = [tensor.numpy() for tensor in per_token]
        self._images = images

    def between(self, start: int, stop: int) -> Hashable:
        images = [image for image in self._images if start <= image.start < stop]
        return stop - start, *(values[start:stop].tobytes() for values in self._per_token), *images

    def has_image_across(self, position: int) -> bool:
        return any(image.start < position < image.stop for image in self._images)


class _Trie:
    """Each node stands for one prefix, and remembers the latest sample that had it."""

    ROOT = -1

    def __init__(self) -> None:
        self._children: dict[tuple[int, Hashable], int] = {}
        self._latest: dict[int, int] = {}

    def visit(self, parent: int, content: Hashable, sample: int) -> tuple[int, int | None]:
        """Return the node for `content` after `parent`, and any sample that was there before."""
        node = self._children.setdefault((parent, content), len(self._children))
        earlier, self._latest[node] = self._latest.get(node), sample
        return node, earlier
