"""These are the Triton kernels of the Mamba2 scan, which `mamba2_chunked` launches.

A document is cut into chunks. Only `pass_states` goes from chunk to chunk, and the other kernels
work on all chunks at once. Within a chunk, token t reads what token s <= t wrote:

    output[t] = sum over s of (query[t] @ key[s]) * decay(s to t) * step[s] * value[s]
              + decay(the chunk's start to t) * query[t] @ (the state at the chunk's start)

`spans` is `Chunks.spans`. `sums` and `steps` are [chunks, heads, chunk], and states are [chunks or
documents, heads, key_dim, value_dim]. A `block` is a dimension rounded up to a power of two.
"""

import triton
import triton.language as tl


@triton.jit
def sum_decays(
    log_decay: tl.tensor,
    step: tl.tensor,
    spans: tl.tensor,
    sums: tl.tensor,
    steps: tl.tensor,
    heads: tl.constexpr,
    head_block: tl.constexpr,
    chunk: tl.constexpr,
) -> None:
    """Write each chunk's running `sums` of `log_decay`, and its `steps`, with 0 for padding."""
    number, token, inside = _chunk_of(spans, chunk)
    head = tl.arange(0, head_block)
    target = (number * heads + head[None, :]) * chunk + tl.arange(0, chunk)[:, None]
    decays = _load(log_decay, token * heads, inside, head, heads)
    tl.store(sums + target, tl.cumsum(decays, 0), head[None, :] < heads)
    tl.store(steps + target, _load(step, token * heads, inside, head, heads), head[None, :] < heads)


@triton.jit
def pass_states(
    key: tl.tensor,
    value: tl.tensor,
    sums: tl.tensor,
    steps: tl.tensor,
    bounds: tl.tensor,
    first_chunks: tl.tensor,
    initial: tl.tensor,
    states: tl.tensor,
    final: tl.tensor,
    key_stride: tl.tensor,
    value_stride: tl.tensor,
    groups: tl.constexpr,
    heads: tl.constexpr,
    key_dim: tl.constexpr,
    value_dim: tl.constexpr,
    key_block: tl.constexpr,
    value_block: tl.constexpr,
    chunk: tl.constexpr,
    backward: tl.constexpr,
) -> None:
    """Take `key_block` rows of one head's state through one document, and note it at each chunk.

    The gradient of a state follows the same recurrence `backward`. Then the queries are the keys,
    the outputs' gradients are the values, and `states` gets the gradient at each chunk's end.
    `initial` and `final` may be None.
    """
    document, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row, column = tl.program_id(2) * key_block + tl.arange(0, key_block), tl.arange(0, value_block)
    cell = (head * key_dim + row[:, None]) * value_dim + column[None, :]
    in_state = (row[:, None] < key_dim) & (column[None, :] < value_dim)
    size = heads * key_dim * value_dim
    key += head // (heads // groups) * key_dim
    value += head * value_dim

    state = tl.zeros((key_block, value_block), tl.float32)
    if initial is not None:
        state = tl.load(initial + document * size + cell, in_state, 0)
    start, stop = tl.load(bounds + document), tl.load(bounds + document + 1)
    first_chunk, count = tl.load(first_chunks + document), tl.cdiv(stop - start, chunk)
    for turn in range(count):
        index = count - 1 - turn if backward else turn
        tl.store(states + (first_chunk + index) * size + cell, state, in_state)
        token = start + index * chunk + tl.arange(0, chunk)
        running, total, step = _gates(sums, steps, (first_chunk + index) * heads + head, chunk)
        weight = tl.exp(running) if backward else tl.exp(total - running) * step
        keys = _load(key, token * key_stride, token < stop, row, key_dim)
        values = _load(value, token * value_stride, token < stop, column, value_dim)
        state = tl.dot(tl.trans(keys), _scaled(values, weight), state * tl.exp(total))
    if final is not None:
        tl.store(final + document * size + cell, state, in_state)


@triton.jit
def outputs(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    sums: tl.tensor,
    steps: tl.tensor,
    spans: tl.tensor,
    states: tl.tensor,
    output: tl.tensor,
    query_stride: tl.tensor,
    key_stride: tl.tensor,
    value_stride: tl.tensor,
    groups: tl.constexpr,
    heads: tl.constexpr,
    key_dim: tl.constexpr,
    value_dim: tl.constexpr,
    key_block: tl.constexpr,
    value_block: tl.constexpr,
    chunk: tl.constexpr,
) -> None:
    """Write one chunk's outputs for the heads of one group, which share their scores."""
    number, token, inside = _chunk_of(spans, chunk)
    group, place = tl.program_id(1), tl.arange(0, chunk)
    row, column = tl.arange(0, key_block), tl.arange(0, value_block)
    queries = _load(query + group * key_dim, token * query_stride, inside, row, key_dim)
    keys = _load(key + group * key_dim, token * key_stride, inside, row, key_dim)
    scores = tl.dot(queries, tl.trans(keys))
    for member in range(heads // groups):
        head = group * (heads // groups) + member
        running, _, step = _gates(sums, steps, number * heads + head, chunk)
        values = _load(value + head * value_dim, token * value_stride, inside, column, value_dim)
        state = _state(states, number * heads + head, row, column, key_dim, value_dim)
        decay = _decay(running[None, :], running[:, None], place[None, :] <= place[:, None])
        from_state = tl.dot(queries, state) * tl.exp(running)[:, None]
        result = tl.dot((scores * decay * step[None, :]).to(values.dtype), values, from_state)
        _store(output, (token * heads + head) * value_dim, inside, column, value_dim, result)


@triton.jit
def head_gradients(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    sums: tl.tensor,
    steps: tl.tensor,
    spans: tl.tensor,
    states: tl.tensor,
    grad_states: tl.tensor,
    grad_output: tl.tensor,
    grad_value: tl.tensor,
    grad_log_decay: tl.tensor,
    grad_step: tl.tensor,
    query_stride: tl.tensor,
    key_stride: tl.tensor,
    value_stride: tl.tensor,
    groups: tl.constexpr,
    heads: tl.constexpr,
    key_dim: tl.constexpr,
    value_dim: tl.constexpr,
    key_block: tl.constexpr,
    value_block: tl.constexpr,
    chunk: tl.constexpr,
) -> None:
    """Write one chunk's gradients of the inputs that belong to a head, for the heads of one group.

    A square matrix has the writing token s in its rows, and the reading token t in its columns.
    """
    number, token, inside = _chunk_of(spans, chunk)
    group, place = tl.program_id(1), tl.arange(0, chunk)
    row, column = tl.arange(0, key_block), tl.arange(0, value_block)
    queries = _load(query + group * key_dim, token * query_stride, inside, row, key_dim)
    keys = _load(key + group * key_dim, token * key_stride, inside, row, key_dim)
    scores = tl.dot(keys, tl.trans(queries))
    for member in range(heads // groups):
        head = group * (heads // groups) + member
        running, total, step = _gates(sums, steps, number * heads + head, chunk)
        own = token * heads + head
        values = _load(value + head * value_dim, token * value_stride, inside, column, value_dim)
        grads = _load(grad_output, own * value_dim, inside, column, value_dim)
        state = _state(states, number * heads + head, row, column, key_dim, value_dim)
        grad_state = _state(grad_states, number * heads + head, row, column, key_dim, value_dim)
        decay = _decay(running[:, None], running[None, :], place[:, None] <= place[None, :])

        through_state = tl.dot(keys, grad_state) * tl.exp(total - running)[:, None]
        left_behind = tl.sum(through_state * values, 1) * step
        grad_written = tl.dot((scores * decay).to(grads.dtype), grads, through_state)
        tl.store(grad_step + own, tl.sum(grad_written * values, 1), inside)
        _store(grad_value, own * value_dim, inside, column, value_dim, grad_written * step[:, None])

        # A token's decay weakens every path from a write before it to a read at it or after it.
        # A path starts in this chunk or an earlier one, and ends in this chunk or a later one.
        paths = tl.dot(values, tl.trans(grads)) * scores * decay * step[:, None]
        paths = tl.where(place[:, None] < place[None, :], paths, 0)
        from_earlier = tl.sum(tl.dot(queries, state) * grads, 1) * tl.exp(running)
        ending = tl.cumsum(from_earlier + tl.sum(paths, 0) - tl.sum(paths, 1), 0, reverse=True)
        leaving = tl.cumsum(left_behind, 0) - left_behind
        crossing = tl.exp(total) * tl.sum(state.to(tl.float32) * grad_state)
        tl.store(grad_log_decay + own, ending + leaving + crossing, inside)


@triton.jit
def group_gradients(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    sums: tl.tensor,
    steps: tl.tensor,
    spans: tl.tensor,
    states: tl.tensor,
    grad_states: tl.tensor,
    grad_output: tl.tensor,
    grad_query: tl.tensor,
    grad_key: tl.tensor,
    query_stride: tl.tensor,
    key_stride: tl.tensor,
    value_stride: tl.tensor,
    groups: tl.constexpr,
    heads: tl.constexpr,
    key_dim: tl.constexpr,
    value_dim: tl.constexpr,
    key_block: tl.constexpr,
    value_block: tl.constexpr,
    chunk: tl.constexpr,
) -> None:
    """Write `key_block` columns of the gradients of one chunk's queries and keys, in one group."""
    number, token, inside = _chunk_of(spans, chunk)
    group, place = tl.program_id(1), tl.arange(0, chunk)
    row, column = tl.program_id(2) * key_block + tl.arange(0, key_block), tl.arange(0, value_block)
    grad_scores = tl.zeros((chunk, chunk), tl.float32)
    grad_queries = tl.zeros((chunk, key_block), tl.float32)
    grad_keys = tl.zeros((chunk, key_block), tl.float32)
    for member in range(heads // groups):
        head = group * (heads // groups) + member
        running, total, step = _gates(sums, steps, number * heads + head, chunk)
        values = _load(value + head * value_dim, token * value_stride, inside, column, value_dim)
        grads = _load(grad_output, (token * heads + head) * value_dim, inside, column, value_dim)
        state = _state(states, number * heads + head, row, column, key_dim, value_dim)
        grad_state = _state(grad_states, number * heads + head, row, column, key_dim, value_dim)
        decay = _decay(running[None, :], running[:, None], place[None, :] <= place[:, None])
        grad_scores += tl.dot(grads, tl.trans(values)) * decay * step[None, :]
        grad_queries = tl.dot(_scaled(grads, tl.exp(running)), tl.trans(state), grad_queries)
        written = _scaled(values, tl.exp(total - running) * step)
        grad_keys = tl.dot(written, tl.trans(grad_state), grad_keys)

    queries = _load(query + group * key_dim, token * query_stride, inside, row, key_dim)
    keys = _load(key + group * key_dim, token * key_stride, inside, row, key_dim)
    rounded, own = grad_scores.to(keys.dtype), (token * groups + group) * key_dim
    _store(grad_query, own, inside, row, key_dim, tl.dot(rounded, keys, grad_queries))
    _store(grad_key, own, inside, row, key_dim, tl.dot(tl.trans(rounded), queries, grad_keys))


@triton.jit
def _chunk_of(spans: tl.tensor, chunk: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the number of this program's chunk, its tokens, and which of them are no padding."""
    number = tl.program_id(0).to(tl.int64)
    token = tl.load(spans + 3 * number) + tl.arange(0, chunk)
    return number, token, token < tl.load(spans + 3 * number + 2)


@triton.jit
def _gates(
    sums: tl.tensor, steps: tl.tensor, index: tl.tensor, chunk: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return one head's running sums of `log_decay` in a chunk, the last of them, and its steps."""
    at = index * chunk + tl.arange(0, chunk)
    return tl.load(sums + at), tl.load(sums + index * chunk + chunk - 1), tl.load(steps + at)


@triton.jit
def _decay(at_write: tl.tensor, at_read: tl.tensor, is_in_order: tl.tensor) -> tl.tensor:
    """Return the decay between two running sums, or 0 if the read comes before the write."""
    return tl.exp(tl.where(is_in_order, at_read - at_write, float("-inf")))


@triton.jit
def _scaled(rows: tl.tensor, factors: tl.tensor) -> tl.tensor:
    return (rows * factors[:, None]).to(rows.dtype)


@triton.jit
def _state(
    states: tl.tensor,
    index: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    key_dim: tl.constexpr,
    value_dim: tl.constexpr,
) -> tl.tensor:
    state = states + index * (key_dim * value_dim)
    return _load(state, row * value_dim, row < key_dim, column, value_dim)


@triton.jit
def _load(
    matrix: tl.tensor, starts: tl.tensor, inside: tl.tensor, column: tl.tensor, width: tl.constexpr
) -> tl.tensor:
    """Return the rows that begin at `starts`, with 0 outside the matrix."""
    mask = inside[:, None] & (column[None, :] < width)
    return tl.load(matrix + starts[:, None] + column[None, :], mask, 0)


@triton.jit
def _store(
    matrix: tl.tensor,
    starts: tl.tensor,
    inside: tl.tensor,
    column: tl.tensor,
    width: tl.constexpr,
    rows: tl.tensor,
) -> None:
    mask = inside[:, None] & (column[None, :] < width)
    tl.store(matrix + starts[:, None] + column[None, :], rows, mask)
