"""A layout gives the sizes of the parallel axes. This module checks that one can work."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from nemo_rl.errors import UserError

_REPLICAS = "dp_replicate_size"
_TP = "tensor_parallel_size"
_CP = "context_parallel_size"
_EP = "expert_parallel_size"
_PP = "pipeline_parallel_size"
_VIRTUAL = "virtual_pipeline_parallel_size"
_SIZES = (_REPLICAS, _TP, _CP, _EP, _PP, _VIRTUAL)


@dataclass(frozen=True, kw_only=True)
class Layout:
    """A layout says how to parallelize a model.

    `precision` is `policy.precision`, the dispatcher's fields are as in `policy.backend`, and the
    others are named as in `policy.dtensor_cfg`.
    The data-parallel size is not a field, but the number of ranks divided by PP x TP x CP. For
    example, 8 ranks with a TP of 2 form 4 data-parallel groups, which get different samples.
    """

    dp_replicate_size: int = 1
    tensor_parallel_size: int = 1
    sequence_parallel: bool = False
    async_tensor_parallel: bool = False
    context_parallel_size: int = 1
    expert_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    virtual_pipeline_parallel_size: int = 1
    activation_checkpointing: bool = False
    cpu_offload: bool = False
    precision: str = "bfloat16"
    dispatcher: str = "all_to_all"
    dispatcher_num_sms: int = 20
    max_length: int = 4096
    """Samples have at most this many tokens. It only serves to balance pipeline stages."""

    @property
    def cp_tp_size(self) -> int:
        """This many consecutive ranks work on the same samples."""
        return self.tensor_parallel_size * self.context_parallel_size

    @property
    def fuses_dispatch(self) -> bool:
        """It is true if the fused dispatcher runs. With no EP, no token travels."""
        return self.dispatcher == "fused" and self.expert_parallel_size > 1

    @property
    def overlaps_tp(self) -> bool:
        """It is true if async TP runs. With no TP, there is no collective to overlap."""
        return self.async_tensor_parallel and self.tensor_parallel_size > 1

    @property
    def saves_memory(self) -> bool:
        """It is true under activation checkpointing or CPU offload, which ask to save memory.

        If it is false, some code uses a little more memory in order to run faster.
        """
        return self.activation_checkpointing or self.cpu_offload


@dataclass(frozen=True)
class Dimensions:
    """These are the sizes of a model that decide which layouts can split it."""

    name: str
    splittable: bool
    """It is true if the model's family declares splits. If not, only FSDP can be used."""
    query_heads: int
    kv_heads: int
    mlp_widths: frozenset[int]
    experts: int
    blocks: int
    first_blocks: int = 1
    """This many blocks take features from the vision tower, and must stay in the part with it."""
    fewer_kv_heads: tuple[int, ...] = ()
    """Some layers may have one of these numbers of key-value heads, in place of `kv_heads`."""

    @property
    def all_kv_heads(self) -> tuple[int, ...]:
        return self.kv_heads, *self.fewer_kv_heads

    @property
    def most_parts(self) -> int:
        """A pipeline can cut the model into at most this many parts."""
        return self.blocks - self.first_blocks + 1


def check_layout(layout: Layout, ranks: int, model: Dimensions | None = None) -> None:
    """Refuse a layout that does not fit `ranks` or `model`, and name the nearest that do.

    A size below 1, an unknown dispatcher and async TP without SP are always refused. With no
    `model`, the only other check is that the sizes divide the number of ranks.
    """
    if small := [name for name in _SIZES if getattr(layout, name) < 1]:
        raise UserError(f"{_as_settings(layout, small)} must be at least 1")
    if layout.dispatcher not in ("all_to_all", "fused"):
        raise UserError(f"dispatcher={layout.dispatcher} must be all_to_all or fused")
    if layout.overlaps_tp and not layout.sequence_parallel:
        raise UserError(
            "async_tensor_parallel=true overlaps only the collectives of sequence parallelism; set "
            "sequence_parallel=true, or async_tensor_parallel=false"
        )
    reasons = list(clashes(layout, ranks, model))
    if not reasons:
        return
    divisors = [size for size in range(1, ranks + 1) if ranks % size == 0]
    stages, virtual = layout.pipeline_parallel_size, layout.virtual_pipeline_parallel_size
    near_stages = [size for size in divisors if size == 1 or stages / 2 <= size <= 2 * stages - 2]
    most_parts = (model.most_parts // size if model else virtual for size in near_stages)
    near_virtual = sorted({1, *(min(virtual, most) for most in most_parts if most)})
    options_by_size = (*[divisors] * 4, near_stages, near_virtual)
    candidates = (
        replace(layout, **dict(zip(_SIZES, sizes, strict=True)))  # type: ignore[arg-type]
        for sizes in product(*options_by_size)
        if ranks % math.prod(sizes[:3]) == 0
    )
    working = [other for other in candidates if not any(clashes(other, ranks, model))]
    nearest = sorted(working, key=lambda other: _distance(layout, other))[:3]
    options = "".join(f"\n  {_as_settings(other, _differing(layout, other))}" for other in nearest)
    raise UserError(
        f"{'; '.join(reasons)}. The nearest layouts that work on {ranks} rank(s) change "
        f"policy.dtensor_cfg to:{options}"
    )


def clashes(layout: Layout, ranks: int, model: Dimensions | None) -> Iterator[str]:
    """Yield a sentence for each reason why `layout` cannot work."""
    replicas, tp, cp, ep, pp, virtual = (getattr(layout, name) for name in _SIZES)

    def product_of(*names: str) -> str:
        return _as_settings(layout, [name for name in names if getattr(layout, name) > 1], " x ")

    if ranks % (pp * replicas * tp * cp):
        yield f"{product_of(_PP, _REPLICAS, _TP, _CP)} does not divide the {ranks} policy workers"
    if ep > 1 and ranks % (pp * replicas * ep):
        yield f"{product_of(_PP, _REPLICAS, _EP)} does not divide the {ranks} policy workers"
    if virtual > 1 and pp == 1:
        yield f"{product_of(_VIRTUAL)} interleaves stages, and there is only one"
    if model is None:
        return
    if not model.splittable and tp * cp * ep * pp > 1:
        yield f"{model.name} trains under FSDP alone, not {product_of(_PP, _TP, _CP, _EP)}"
        return
    if pp * virtual > model.blocks:
        yield f"{product_of(_PP, _VIRTUAL)} is more than the {model.blocks} blocks of {model.name}"
    elif pp * virtual > model.most_parts:
        yield (
            f"{product_of(_PP, _VIRTUAL)} would part the first {model.first_blocks} of the "
            f"{model.blocks} blocks of {model.name}, which take features from its vision tower"
        )
    if model.query_heads % (tp * cp):
        heads = f"{model.query_heads} attention heads of {model.name}"
        yield f"{product_of(_TP, _CP)} does not divide the {heads}"
    for kv_heads in model.all_kv_heads:
        if kv_heads % tp and tp % kv_heads:
            heads = f"{kv_heads} key-value heads of {model.name}"
            yield f"tensor_parallel_size={tp} is neither a divisor nor a multiple of the {heads}"
    for width in model.mlp_widths:
        if width % tp:
            yield f"tensor_parallel_size={tp} does not divide the MLP width {width} of {model.name}"
    if ep > 1 and not model.experts:
        yield f"expert_parallel_size={ep} needs experts, and {model.name} has none"
    if model.experts % ep:
        experts = f"{model.experts} experts of {model.name}"
        yield f"expert_parallel_size={ep} does not divide the {experts}"


def _differing(layout: Layout, other: Layout) -> list[str]:
    return [name for name in _SIZES if getattr(layout, name) != getattr(other, name)]


def _distance(layout: Layout, other: Layout) -> float:
    """Return how far `other` is from `layout`, to rank the layouts that an error suggests.

    Each size that differs adds |log(new / old)|, and 0.1 more so that fewer changes are preferred.
    """
    ratios = (getattr(other, name) / getattr(layout, name) for name in _differing(layout, other))
    return sum(0.1 + abs(math.log(ratio)) for ratio in ratios)


def _as_settings(layout: Layout, names: list[str], between: str = " ") -> str:
    return between.join(f"{name}={getattr(layout, name)}" for name in names)
