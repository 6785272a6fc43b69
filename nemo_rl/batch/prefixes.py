"""This module finds the leading tokens that a sample can take from an earlier sample.

A sample's *shareable* tokens are those before its first target, less the last of them. That token
predicts the target, so each sample computes it for itself. For example, a prompt of 10 tokens has
9 that are shareable.
"""

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from nemo_rl.batch.images import Image, Images

BLOCK = 64
"""Part of a prompt is shared in blocks of this many tokens, which keeps forks few."""

_ROOT = -1


class SharedPrefix(NamedTuple):
    """This says that a sample takes its first `length` tokens from the earlier sample `source`."""

    source: int | None = None
    length: int = 0
    is_whole: bool = False
    """It is true if the two samples have the same shareable tokens, and all of them are shared."""


class PrefixTrie:
    """This indexes the prefixes of some samples, to say what any selection of them can share.

    A sample takes all its shareable tokens from a sample that has just the same ones. Otherwise it
    takes the whole blocks that it has in common with any sample's inputs, such as a system prompt
    or an agent's earlier turns. It takes nothing if that is under `shortest` tokens, or if
    `shortest` is None.

    Two prefixes are equal only if their `images` are, as the ids of image tokens do not tell
    pictures apart, and so are any `routed_experts`, which are [tokens, routed layers, top_k] for
    each sample. A prefix never ends inside an image.
    """

    def __init__(
        self,
        samples: Sequence[Tensor],
        loss_masks: Sequence[Tensor],
        shortest: int | None = 1,
        images: Images | None = None,
        routed_experts: Sequence[Tensor] | None = None,
    ) -> None:
        self._nodes: dict[tuple[int, Hashable], int] = {}
        """Each node stands for one prefix. Its key is its parent, and what follows that."""
        self._paths = [_Path([], _ROOT, [])] * len(samples)
        if shortest is None:
            return
        contents = [
            _Content(
                [tokens, routed_experts[number]] if routed_experts else [tokens],
                images[number] if images else (),
            )
            for number, tokens in enumerate(samples)
        ]
        before: Hashable = None
        for number, (content, mask) in enumerate(zip(contents, loss_masks, strict=True)):
            shareable = max(int(mask.numpy().argmax()) - 1, 0)
            whole = content.between(0, shareable)
            self._paths[number] = (
                self._paths[number - 1]
                if whole == before
                else self._insert(content, shareable, shortest)
            )
            before = whole
        self._paths = [*map(self._extended, self._paths, contents)]

    def shared_among(self, samples: Iterable[int]) -> list[SharedPrefix]:
        """Return the longest prefix that each of `samples` can take from an earlier one of them.

        Its source is the place in `samples` of the latest one that has the prefix.
        """
        latest: dict[int, int] = {}
        prefixes = []
        for place, sample in enumerate(samples):
            blocks, whole, choices = self._paths[sample]
            found = (
                SharedPrefix(latest[node], length, node == whole)
                for node, length in choices
                if node in latest
            )
            prefixes.append(next(found, SharedPrefix()))
            latest.update(dict.fromkeys([*blocks, whole], place))
        return prefixes

    def _insert(self, content: "_Content", shareable: int, shortest: int) -> "_Path":
        """Add a node for each block of a sample's shareable tokens, and one for the rest."""
        nodes, ends = [_ROOT], [*range(BLOCK, shareable + 1, BLOCK), shareable]
        for block, end in enumerate(ends):
            key = nodes[-1], content.between(block * BLOCK, end)
            nodes.append(self._nodes.setdefault(key, len(self._nodes)))
        choices = [
            (node, end)
            for node, end in zip(nodes[1:], ends, strict=True)
            if end >= shortest and not content.has_image_across(end)
        ]
        return _Path(nodes[1:-1], nodes[-1], choices[::-1])

    def _extended(self, path: "_Path", content: "_Content") -> "_Path":
        """Follow a sample's other inputs for as long as some sample could take them."""
        blocks = [*path.blocks]
        for end in range((len(blocks) + 1) * BLOCK, content.length, BLOCK):
            key = blocks[-1] if blocks else _ROOT, content.between(end - BLOCK, end)
            if key not in self._nodes:
                break
            blocks.append(self._nodes[key])
        return path._replace(blocks=blocks)


class _Path(NamedTuple):
    """These are the nodes of one sample."""

    blocks: list[int]
    """The sample has these prefixes of whole blocks."""
    whole: int
    """This stands for all of its shareable tokens."""
    choices: list[tuple[int, int]]
    """These are the nodes that it may take, with their lengths, the longest first."""


class _Content:
    """This holds all that decides the hidden states of one sample's tokens."""

    def __init__(self, per_token: Sequence[Tensor], images: Sequence[Image]) -> None:
        self._per_token = [tensor.numpy() for tensor in per_token]
        self._images = images
        self.length = len(self._per_token[0])

    def between(self, start: int, stop: int) -> Hashable:
        images = [image for image in self._images if start <= image.start < stop]
        return stop - start, *(values[start:stop].tobytes() for values in self._per_token), *images

    def has_image_across(self, position: int) -> bool:
        return any(image.start < position < image.stop for image in self._images)
