"""This module registers packed attention with transformers, whose models then call it."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from nemo_rl.errors import UserError
from nemo_rl.kernels.attention import packed_attention
from nemo_rl.kernels.attention_chunked import chunked_attention
from nemo_rl.kernels.compiling import graph_break
from nemo_rl.models.layers.packed_metadata import PackedMetadata
from nemo_rl.parallel.context import ulysses_attention

PACKED_ATTENTION = "nemo_rl_packed"
IGNORED_KEYWORDS = (
    "dropout",  # Models are trained without dropout.
    # transformers 5.27 hands attention every keyword of the model's call, and any of the vision
    # keys that its config has. None of these changes what attention computes.
    "position_ids",
    "use_cache",
    "logits_to_keep",
    "vision_aspect_ratio",
    "vision_feature_layer",
    "vision_feature_select_strategy",
)


def kernel_of(module: nn.Module) -> Callable[..., Tensor]:
    """Return `packed_attention`, or the kernel that the attention `module` has in its place."""
    return getattr(module, "attention_kernel", packed_attention)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    row: PackedMetadata,
    scaling: float,
    sliding_window: int | None = None,
    s_aux: Tensor | None = None,
    softcap: float | None = None,
    **options: Any,
) -> tuple[Tensor, tuple[Any, ...] | None]:
    """Attend within each sample of a packed row. Return the output, and None for the weights.

    `query`, `key` and `value` are [1, heads, tokens, head_dim], and the output is [1, tokens,
    heads, head_dim]. Under CP the tokens are this rank's slice. `s_aux` [heads] has any attention
    sinks, and `softcap` bounds the scores. Any of the `options` that is turned on is refused,
    unless it is in `IGNORED_KEYWORDS`.

    If `row.defers_attention`, the output is all ones. The place of the weights, which the module
    returns to its caller, then has the scale, the window, the query, key and value, and any sinks.
    """
    for name, setting in options.items():
        if name not in IGNORED_KEYWORDS and not _is_off(name, setting):
            raise UserError(
                f"{type(module).__name__} gives its attention `{name}`, which packed attention "
                "does not implement; training would compute another model, so choose a model or "
                "a config without it"
            )
    query, key, value = [states.squeeze(0).transpose(0, 1) for states in (query, key, value)]
    kernel = partial(chunked_attention, cap=softcap) if softcap else kernel_of(module)
    attend = partial(_attend_whole_row, kernel, row, scaling, sliding_window)
    sinks = () if s_aux is None else (s_aux,)
    if row.is_whole:
        return attend(query, key, value, *sinks)[None], None
    if row.defers_attention:
        ones = query.new_ones(1, *query.shape[:2], value.shape[2])
        return ones, (scaling, sliding_window, query, key, value, *(it.clone() for it in sinks))
    return _attend_with_ulysses(attend, row, query, key, value, *sinks)[None], None


def _is_off(name: str, value: Any) -> bool:
    """Return whether a keyword has the value that leaves attention plain and causal."""
    if name == "is_causal":
        return value is None or value is True
    return value is None or value is False


def _attend_whole_row(
    kernel: Callable[..., Tensor],
    row: PackedMetadata,
    scale: float,
    window: int | None,
    *states: Tensor,
) -> Tensor:
    """Run `kernel` on the query, key and value [tokens, heads, head_dim] of a whole row.

    Any sinks follow those three in `states`.
    """
    query, key, value, *sinks = states
    output = kernel(query, key, value, row.segments, scale, window, *sinks)
    if row.bidirectional is None:
        return output
    # Image tokens attend again, now to their whole image, and that result replaces the causal one.
    image_positions = row.bidirectional.queries
    segments = row.bidirectional.segments
    query = query.index_select(0, image_positions)
    in_images = kernel(query, key, value, segments, scale, window, *sinks)
    return output.index_copy(0, image_positions, in_images)


@graph_break
def _attend_with_ulysses(
    attend: Callable[..., Tensor], row: PackedMetadata, *states: Tensor
) -> Tensor:
    query, key, value, *sinks = states
    return ulysses_attention(attend, query, key, value, row.mesh.cp, *sinks)


AttentionInterface.register(PACKED_ATTENTION, _attend)
