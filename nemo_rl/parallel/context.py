"""Context parallelism (CP) cuts a packed row into consecutive slices, one for each CP rank.

Attention gets the other slices' tokens by an all-to-all, as in DeepSpeed Ulysses. Convolutions and
recurrences also depend on other slices, and are in recurrences.py.
"""

import math
from collections.abc import Callable

from torch import Tensor

from nemo_rl.parallel.collectives import Axis


def ulysses_attention(
    attend: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cp: Axis,
    *per_head: Tensor,
) -> Tensor:
    """Attend over the whole packed row, as DeepSpeed Ulysses does.

    `query`, `key`, `value` and the result are [this rank's tokens, heads, head_dim]. After those
    three, `attend` gets its heads' part of each of `per_head` [heads], such as attention sinks.

    A rank starts with all heads for its slice of the tokens. After an all-to-all it has some of the
    heads for all tokens, and runs `attend` on those. A second all-to-all turns the output back into
    slices. Key-value heads are first repeated until their number is a multiple of `cp.size`.
    """
    repeats = cp.size // math.gcd(cp.size, key.shape[1])
    key, value = (states.repeat_interleave(repeats, dim=1) for states in (key, value))

    def to_whole_row(states: Tensor) -> Tensor:
        return cp.all_to_all(states.unflatten(1, (cp.size, -1)).transpose(0, 1)).flatten(0, 1)

    output = attend(*map(to_whole_row, (query, key, value)), *map(cp.local_chunk, per_head))
    return cp.all_to_all(output.unflatten(0, (cp.size, -1))).transpose(0, 1).flatten(1, 2)
